"""Measure how sharp a run's images are: `python benchmarks/sharpness.py RUN TEST.npy`.

The score is the Fréchet distance on Inception-v3 features at 96 pixels, projected onto the 256 leading principal axes
of the test images' features. It is not FID. No training uses this network.
"""

import argparse

import numpy as np
import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import ifsgen
from ifsgen.evaluation.metrics.features import compute_frechet_distance
from ifsgen.latent.autoencoder.network import images_to_tensor

IMAGE_COUNT = 4000
PRINCIPAL_AXIS_COUNT = 256
INPUT_SIDE = 96
BATCH_SIZE = 100


@torch.no_grad()
def extract_features(network: nn.Module, images: np.ndarray, device: torch.device) -> Tensor:
    """Return the features of the first `IMAGE_COUNT` uint8 images, as RGB in [−1, 1]."""
    pixels = 2 * images_to_tensor(images[:IMAGE_COUNT], device).expand(-1, 3, -1, -1) - 1
    return torch.cat([network(F.interpolate(batch, INPUT_SIDE, mode="bilinear")) for batch in pixels.split(BATCH_SIZE)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a finished run on images")
    parser.add_argument("test", help="an .npy file of uint8 test images, of shape N,H,W,C")
    options = parser.parse_args()

    model = ifsgen.load(options.run)
    network = timm.create_model("inception_v3.tv_in1k", pretrained=True, num_classes=0).eval().to(model.device)
    test_features = extract_features(network, np.load(options.test), model.device)
    centered_features = test_features - test_features.mean(0)
    principal_axes = torch.linalg.svd(centered_features, full_matrices=False).Vh[:PRINCIPAL_AXIS_COUNT].T

    image_sets = {
        "samples": model.sample(IMAGE_COUNT, seed=0),
        "reconstructions": model.decode(model.data.held_out[:IMAGE_COUNT]),
    }
    for name, images in image_sets.items():
        features = extract_features(network, images, model.device)
        print(f"{name}: {compute_frechet_distance(features @ principal_axes, test_features @ principal_axes):.1f}")


if __name__ == "__main__":
    main()
