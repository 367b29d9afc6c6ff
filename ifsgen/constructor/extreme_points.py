"""The extreme points of a planar point set: a cheap approximation of its convex hull that also works for flat sets."""

from typing import NamedTuple

import numpy as np


class ExtremePoints(NamedTuple):
    """The result of `find_extreme_points`. Both arrays have one entry for each direction `u`."""

    indices: np.ndarray  # argmax_i ⟨points[i], u⟩; the first index if several are tied
    support: np.ndarray  # max_i ⟨points[i], u⟩: the support function of the convex hull


def find_extreme_points(points: np.ndarray, angles: np.ndarray) -> ExtremePoints:
    """Find the farthest point in each direction `u = (cos θ, sin θ)`.

    Increasing angles give points in counterclockwise order around the convex hull, with repetitions.

    Args:
        points: A nonempty array of shape `(point_count, 2)`.
        angles: The angles θ in radians, of shape `(direction_count,)`.

    >>> extremes = find_extreme_points(np.array([[0, 0], [2, 0], [0, 1]]), np.radians([0, 90]))
    >>> extremes.indices.tolist(), extremes.support.tolist()
    ([1, 2], [2.0, 1.0])
    """
    projections = np.c_[np.cos(angles), np.sin(angles)] @ points.T
    indices = projections.argmax(1)
    return ExtremePoints(indices, projections[np.arange(len(indices)), indices])
