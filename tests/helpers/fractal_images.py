"""Helpers that place an affine system in pixel coordinates and plot its attractor as a mask."""

import numpy as np

from ifsgen.constructor import AffineSystem, resolve


def transform_system(system, scale, shift=(0, 0)):
    """Return the planar system whose attractor is `scale * x + shift`. `scale` is a number or one for each axis."""
    scale = np.ones(2) * scale
    shift = np.array(shift)
    linear = system.linear * scale[:, None] / scale
    return AffineSystem(linear, system.offset * scale + shift - linear @ shift, system.probabilities)


def fit_system_to_frame(name, side=256):
    """Return the catalog system `name`, scaled to fit a square of `side` pixels with a margin of 5%."""
    system = resolve(name)
    points = system.sample(2000)
    scale = 0.9 * side / np.ptp(points, axis=0).max()
    return transform_system(system, scale, 0.05 * side - scale * points.min(0))


def plot_attractor_mask(system, n=60_000, shape=(256, 256)):
    """Return a boolean mask of `shape`, top row first, of the pixels that contain one of `n` samples."""
    x, y = system.sample(n).T
    counts, _, _ = np.histogram2d(y, x, shape, [(0, side) for side in shape])
    return counts[::-1] > 0
