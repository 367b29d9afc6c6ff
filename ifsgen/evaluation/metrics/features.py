"""The Fréchet distance on the features of a pretrained image network."""

import math
import re
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ifsgen.errors import IfsgenError
from ifsgen.latent.autoencoder.hub import translate_hub_errors
from ifsgen.runtime.devices import get_chunk_size

# The input values of one forward pass on a CPU. A network's activations are about 20 times as many.
ELEMENTS_PER_CHUNK = 2**20
EXAMPLE_MODEL = "timm/resnet18.a1_in1k"


def compute_frechet_distance(first: Tensor, second: Tensor) -> float:
    """Return `‖m₁ − m₂‖² + tr(C₁ + C₂ − 2 (C₁ C₂)^½)`, the squared `W₂` between Gaussians fitted to two sets of rows.

    Args:
        first: Rows with the mean `m₁` and the covariance `C₁`, of shape `(first_count, dim)`.
        second: Rows with the mean `m₂` and the covariance `C₂`, of shape `(second_count, dim)`.
    """
    first = first.double()
    second = second.double()
    first_factor = _factorize_covariance(first)
    second_factor = _factorize_covariance(second)

    # With C = RᵀR, the trace of (C₁ C₂)^½ is the nuclear norm of R₁ R₂ᵀ.
    cross_trace = torch.linalg.svdvals(first_factor @ second_factor.T).sum()
    covariance_term = first_factor.square().sum() + second_factor.square().sum() - 2 * cross_trace
    return float((first.mean(0) - second.mean(0)).square().sum() + covariance_term)


class PretrainedFeatures:
    """Computes the pooled features of a timm model on Hugging Face, such as `timm/resnet18.a1_in1k`.

    Raises:
        IfsgenError: If `name` is not of the form `owner/model`, or the model cannot be loaded.
    """

    def __init__(self, name: str, device: torch.device) -> None:
        if not re.fullmatch(r"[\w.-]+/[\w.-]+", name):
            raise IfsgenError(
                f"report.features={name!r} is not of the form owner/model; name a timm model, such as {EXAMPLE_MODEL}."
            )
        import timm  # It is slow to import, and most runs do not use it.

        remedy = f"check the network connection, and that report.features names a timm model, such as {EXAMPLE_MODEL}"
        with translate_hub_errors(f"{name} from Hugging Face", remedy), torch.random.fork_rng(devices=[]):
            self.network = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0).eval().to(device)

        data_config = timm.data.resolve_model_data_config(self.network)
        self.name = name
        self.device = device
        self.input_shape = data_config["input_size"]
        # The resizing, cropping and normalization that the model expects.
        self.transform = timm.data.create_transform(**data_config)

    @torch.no_grad()
    def __call__(self, images: np.ndarray) -> Tensor:
        """Return the features of uint8 `images` of shape `(count, height, width, channels)`, on the CPU."""
        channel_count = images.shape[3]
        if channel_count not in (1, 3):
            raise IfsgenError(
                f"report.features needs images with 1 or 3 channels, got {channel_count}; remove report.features."
            )
        if channel_count == 1:
            images = images[..., 0]
        mode = "L" if self.input_shape[0] == 1 else "RGB"
        chunk_size = max(1, get_chunk_size(ELEMENTS_PER_CHUNK, self.device) // math.prod(self.input_shape))

        features = []
        for start in range(0, len(images), chunk_size):
            chunk = images[start : start + chunk_size]
            inputs = torch.stack([self.transform(Image.fromarray(image).convert(mode)) for image in chunk])
            features.append(self.network(inputs.to(self.device)).cpu())
        return torch.cat(features)

    def compute_frechet_scores(
        self, images: np.ndarray, samples: np.ndarray, reconstructions: np.ndarray
    ) -> dict[str, Any]:
        """Return the Fréchet distances from `samples` and `reconstructions` to `images`, as stored in `bound.json`.

        Args:
            images: Held-out images, as uint8 of shape `(count, height, width, channels)`.
            samples: Decoded samples, in the same format.
            reconstructions: Reconstructed training images, in the same format. They show the autoencoder's error.
        """
        real_features = self(images)
        return {
            "features": self.name,
            "images": len(images),
            "samples": compute_frechet_distance(self(samples), real_features),
            "reconstructions": compute_frechet_distance(self(reconstructions), real_features),
        }


def _factorize_covariance(rows: Tensor) -> Tensor:
    """Return an upper triangular `R` such that `RᵀR` is the covariance of `rows`."""
    return torch.linalg.qr(rows - rows.mean(0), mode="r").R / (len(rows) - 1) ** 0.5
