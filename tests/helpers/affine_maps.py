"""Affine systems with known maps, and samples of their invariant measures."""

from typing import NamedTuple

import numpy as np

from ifsgen.constructor import resolve
from ifsgen.inverse import AffineMaps, packing


class StandardizedSample(NamedTuple):
    """Standardized samples of a system, and that system in their coordinates."""

    points: np.ndarray
    maps: AffineMaps


def make_similarity_maps(scale, offsets):
    """Return the equally probable maps `x ↦ scale · x + offset`, one for each row of `offsets`."""
    map_count, dim = np.shape(offsets)
    linear = np.tile(scale * np.eye(dim), (map_count, 1, 1))
    return AffineMaps(linear, np.array(offsets, float), np.full(map_count, 1 / map_count))


def make_random_maps(map_count, dim, seed):
    """Return maps with singular values from 0.2 to 0.7, and probabilities in proportion to their determinants."""
    rng = np.random.default_rng(seed)
    left, right = np.linalg.qr(rng.normal(size=(2, map_count, dim, dim))).Q
    singular_values = rng.uniform(0.2, 0.7, (map_count, 1, dim))
    offset = rng.uniform(-0.5, 0.5, (map_count, dim))
    volumes = singular_values.prod((1, 2))
    return AffineMaps(left * singular_values @ right, offset, volumes / volumes.sum())


def sample_attractor(maps, sample_count, seed=0):
    """Sample the invariant measure of `maps`."""
    return packing.sample_attractor(packing.pack_maps(maps), sample_count, np.random.default_rng(seed))


def sample_standardized(maps, sample_count=12_000):
    """Sample the invariant measure, and standardize the samples as the point search requires."""
    points = sample_attractor(maps, sample_count)
    mean = points.mean(0)
    scale = points.var(0).mean() ** 0.5
    standardized_maps = maps._replace(offset=(maps.linear @ mean + maps.offset - mean) / scale)
    return StandardizedSample((points - mean) / scale, standardized_maps)


CANTOR = make_similarity_maps(1 / 3, [[0], [2 / 3]])
FERN = resolve("fern").arrays
