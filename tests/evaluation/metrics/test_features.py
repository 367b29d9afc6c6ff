"""Pretrained features use the preprocessing that their network was trained with."""

import numpy as np
import pytest
import torch
from PIL import Image

from ifsgen.evaluation.metrics.features import PretrainedFeatures


@pytest.mark.parametrize("channel_count", [1, 3])
def test_images_get_the_interpolation_crop_and_normalization_of_the_model(channel_count, monkeypatch):
    timm = pytest.importorskip("timm")
    network = torch.nn.Flatten()
    network.pretrained_cfg = {
        "input_size": (3, 16, 16),
        "interpolation": "bicubic",
        "crop_pct": 0.8,
        "mean": (0.5, 0.5, 0.5),
        "std": (0.25, 0.25, 0.25),
    }
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: network)
    images = np.random.default_rng(0).integers(256, size=(3, 8, 12, channel_count), dtype=np.uint8)
    features = PretrainedFeatures("timm/flat", torch.device("cpu"))(images)

    for image, image_features in zip(images, features, strict=True):
        resized = Image.fromarray(image.squeeze()).convert("RGB").resize((30, 20), Image.Resampling.BICUBIC)
        cropped = np.asarray(resized)[2:18, 7:23]
        expected = (cropped.transpose(2, 0, 1) / 255 - 0.5) / 0.25
        assert image_features.numpy() == pytest.approx(expected.ravel(), abs=1e-5)
