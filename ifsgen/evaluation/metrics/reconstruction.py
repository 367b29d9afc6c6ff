"""The reconstruction error of an autoencoder."""

from typing import NamedTuple

import numpy as np


class ReconstructionError(NamedTuple):
    """The error of reconstructed images, with pixel values scaled to `[0, 1]`.

    Attributes:
        mean_squared_error: The mean over all images, pixels and channels.
        variance_fraction: That error divided by the mean variance of a pixel, or None if all images are equal.
    """

    mean_squared_error: float
    variance_fraction: float | None


def compute_reconstruction_error(images: np.ndarray, reconstructions: np.ndarray) -> ReconstructionError:
    """Compare `images` with their `reconstructions`. Both are uint8, of shape `(count, height, width, channels)`.

    >>> images = np.array([0, 255], np.uint8).reshape(2, 1, 1, 1)
    >>> compute_reconstruction_error(images, np.zeros_like(images))
    ReconstructionError(mean_squared_error=0.5, variance_fraction=2.0)
    """
    pixels = images / np.float32(255)
    mean_squared_error = float(np.mean(np.square(reconstructions / np.float32(255) - pixels)))
    variance = float(pixels.var(0).mean())
    return ReconstructionError(mean_squared_error, mean_squared_error / variance if variance else None)
