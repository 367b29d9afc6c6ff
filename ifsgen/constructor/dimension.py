"""Fractal dimensions: the similarity dimension of a system, and the box-counting estimate for a point set."""

import numpy as np
from scipy.optimize import brentq

from ifsgen.constructor.affine import AffineSystem

MIN_SIMILARITY_RATIO = 0.99  # of a map's smallest to its largest singular value; fitted maps are never exact
MAX_BOX_COUNTING_POINTS = 100_000  # bounds the time of the sorts
MIN_POINTS_PER_BOX = 8  # on average; with fewer, the count reflects the sample size and not the set
MIN_SCALE_COUNT = 3  # for a meaningful regression


def similarity_dimension(system: AffineSystem) -> float | None:
    """Solve `Σ r_jˢ = 1` for `s`, where `r_j` is the contraction ratio of map `j`.

    The result is the dimension of the attractor under the open set condition, and an upper bound otherwise.
    It is None unless every map is a contracting similarity to within 1%.

    >>> round(similarity_dimension(AffineSystem([[[0.25]], [[0.25]]], [[0], [0.75]])), 6)  # log 2 / log 4
    0.5
    """
    ratios = system.norms
    is_similarity = system.singular_values[:, -1] > MIN_SIMILARITY_RATIO * ratios
    if ratios.max() >= 1 or not is_similarity.all():
        return None
    upper_bracket = np.log(system.map_count + 1) / -np.log(ratios.max())
    return float(brentq(lambda exponent: (ratios**exponent).sum() - 1, 0, upper_bracket))


def box_dimension(points: np.ndarray) -> float | None:
    """Estimate the box-counting dimension: the slope of `log(occupied boxes)` against `log(1 / side)`.

    The sides decrease from a quarter of the extent until a box contains fewer than `MIN_POINTS_PER_BOX` points on
    average.

    Args:
        points: An array of shape `(point_count, dimension)`.

    Returns:
        The slope, or None if there are too few points.

    >>> round(box_dimension(np.linspace([0, 0], [1, 1], 1000)), 2)  # a segment in the plane
    1.0
    """
    points = points[:MAX_BOX_COUNTING_POINTS]
    points = points - points.min(0)
    extent = points.max()
    if extent == 0:
        return 0.0

    resolutions = []
    box_counts = []
    for resolution in np.unique(np.round(2 ** np.arange(2, 16, 0.25))):
        boxes = np.minimum(points / extent * resolution, resolution - 1).astype(int)
        sorted_boxes = boxes[np.lexsort(boxes.T)]
        box_count = 1 + np.diff(sorted_boxes, axis=0).any(1).sum()
        if MIN_POINTS_PER_BOX * box_count > len(points):
            break
        resolutions.append(resolution)
        box_counts.append(box_count)

    if len(box_counts) < MIN_SCALE_COUNT:
        return None
    slope, _ = np.polyfit(np.log(resolutions), np.log(box_counts), 1)
    return float(slope)
