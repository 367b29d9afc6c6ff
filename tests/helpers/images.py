"""Synthetic images, and small substitutes for pretrained networks."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F


def make_textured_images(n, side=16, channels=3, seed=0):
    """Return `n` uint8 images of a smooth gradient, which few codes describe, plus pixel noise, which none can."""
    rng = np.random.default_rng(seed)
    corner_values = torch.tensor(rng.random((n, 1, 2, 2)))
    gradient = F.interpolate(corner_values, side, mode="bilinear").permute(0, 2, 3, 1).numpy()
    gray_levels = 70 + 100 * gradient + 25 * rng.normal(size=(n, side, side, 1))
    return gray_levels.clip(0, 255).repeat(channels, axis=3).astype(np.uint8)


class EdgeFeatures(nn.Module):
    """A substitute for the pretrained feature network that needs no download: pooled edges and pooled pixels."""

    def forward(self, pixels):
        horizontal_edges = pixels.diff(dim=3).abs()[:, :, 1:]
        return [F.avg_pool2d(torch.cat([horizontal_edges, pixels[:, :, 1:, 1:]], 1), 4)]


class PoolingAutoencoder:
    """A user's autoencoder, whose codes are the means of 4 × 4 patches times `gain`."""

    def __init__(self, gain=1.0):
        self.gain = gain

    def encode(self, pixels):
        return self.gain * F.avg_pool2d(pixels, 4)

    def decode(self, codes):
        return F.interpolate(codes / self.gain, scale_factor=4)
