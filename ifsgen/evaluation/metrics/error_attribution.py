"""Estimate which stage of an image model has the larger error: the autoencoder or the IFS."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ifsgen.evaluation.bounds.kernel import GaussianKernel
from ifsgen.latent.autoencoder.network import images_to_tensor

# The size of each of the three compared sets.
MAX_COMPARED_IMAGES = 500
# Features are divided by their standard deviation, but by at least this fraction of the median one.
MIN_RELATIVE_STD = 0.1
# The difference between the two errors that counts as significant, in standard errors.
MIN_STANDARD_ERRORS = 2

EDGE_FILTER_COUNT = 16
DOWNSAMPLING_FACTORS = (1, 2, 4)
THUMBNAIL_SIZE = 8
PIXELS_PER_CHUNK = 2**17


@dataclass(frozen=True)
class ErrorAttribution:
    """Estimates of two kernel distances on the same image features.

    Attributes:
        autoencoder: The distance from real images to reconstructions of other real images.
        ifs: The distance from those reconstructions to samples.
        stage: "autoencoder" or "IFS", whichever has the larger distance, or None if sampling noise could explain it.
        images: The size of each compared set.
    """

    autoencoder: float
    ifs: float
    stage: str | None
    images: int


def attribute_image_error(
    images: np.ndarray,
    reconstructions: np.ndarray,
    sample_latents: Tensor,
    decode: Callable[[Tensor], np.ndarray],
    extract_features: Callable[[np.ndarray], Tensor] | None = None,
) -> ErrorAttribution:
    """Compare the errors of the two stages, using disjoint subsets of the images and of their reconstructions.

    Args:
        images: Held-out images, as uint8 of shape `(count, height, width, channels)`.
        reconstructions: The reconstructions of `images`, in the same order and format.
        sample_latents: Samples of the IFS. Only as many as are needed are decoded.
        decode: A function from latents to images.
        extract_features: A function from images to feature vectors. The default is `compute_texture_features`.
    """
    extract_features = extract_features or compute_texture_features
    count = min(len(images) // 2, MAX_COMPARED_IMAGES)
    return attribute_error(
        extract_features(images[:count]),
        extract_features(reconstructions[count : 2 * count]),
        extract_features(decode(sample_latents[:count])),
    )


def attribute_error(real: Tensor, reconstructed: Tensor, samples: Tensor) -> ErrorAttribution:
    """Compare the errors of the two stages, from the features of three independent sets of images.

    Each argument has the shape `(image_count, feature_count)`.
    """
    feature_std = real.std(0)
    feature_std = feature_std.clamp(min=max(1e-6, MIN_RELATIVE_STD * float(feature_std.median())))
    real = real / feature_std
    reconstructed = reconstructed / feature_std
    samples = samples / feature_std

    kernel = GaussianKernel(real)
    mean_within = kernel.compute_mean_within(reconstructed)
    autoencoder_error = kernel.estimate_distance(reconstructed, real, mean_within)
    ifs_error = kernel.estimate_distance(reconstructed, samples, mean_within)

    # The standard error of the difference of the squared distances, if all three distributions are equal.
    standard_error = 4 * kernel.root_mean_square / len(real)
    stage = None
    if abs(autoencoder_error**2 - ifs_error**2) > MIN_STANDARD_ERRORS * standard_error:
        stage = "autoencoder" if autoencoder_error > ifs_error else "IFS"
    return ErrorAttribution(autoencoder_error, ifs_error, stage, len(real))


def compute_texture_features(images: np.ndarray) -> Tensor:
    """Compute image features that need no pretrained network.

    They are a thumbnail, which captures the layout, and the mean response of each quadrant to random edge filters at
    three scales, which captures blur.

    Args:
        images: uint8 images of shape `(count, height, width, channels)`.
    """
    _, height, width, channel_count = images.shape
    filters = torch.randn(EDGE_FILTER_COUNT, channel_count, 3, 3, generator=torch.Generator().manual_seed(0))
    filters -= filters.mean((2, 3), keepdim=True)

    chunk_size = max(1, PIXELS_PER_CHUNK // (height * width))
    chunks = (images[start : start + chunk_size] for start in range(0, len(images), chunk_size))
    return torch.cat([_compute_chunk_features(chunk, filters) for chunk in chunks])


def _compute_chunk_features(images: np.ndarray, filters: Tensor) -> Tensor:
    pixels = images_to_tensor(images, filters.device)
    if pixels.shape[1] == 4:
        # Premultiply by the opacity, so that the color of transparent pixels has no effect.
        opacity = pixels[:, 3:]
        pixels = torch.cat([pixels[:, :3] * opacity, opacity], 1)

    feature_maps = [F.adaptive_avg_pool2d(pixels, THUMBNAIL_SIZE)]
    for factor in DOWNSAMPLING_FACTORS:
        downsampled = F.avg_pool2d(pixels, factor, ceil_mode=True)
        responses = F.conv2d(F.pad(downsampled, (1, 1, 1, 1), "replicate"), filters).abs()
        feature_maps.append(F.adaptive_avg_pool2d(responses, 2))
    return torch.cat([feature_map.flatten(1) for feature_map in feature_maps], 1)
