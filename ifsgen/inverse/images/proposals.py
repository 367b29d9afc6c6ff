"""Proposals for maps that the random proposals in `matching` would find slowly or not at all."""

import itertools

import numpy as np
from scipy import ndimage

from ifsgen.inverse.images.canvas import Canvas, compute_cell_centers
from ifsgen.systems.affine import AffineMaps

# Uncovered cells are grouped into regions by a dilation whose size in cells is drawn from this half-open range.
GROUPING_SIZE_RANGE = (2, 16)
MAX_REGION_COUNT = 4
PROPOSALS_PER_BOX = 80
# Other copies hide the ends of a region, so its box grows by a random factor, and by some cells along its long axis.
MAX_BOX_ENLARGEMENT = 1.05
LONG_AXIS_PADDING = 2


def propose_inverse_compositions(canvas: Canvas, matrices: np.ndarray) -> np.ndarray:
    """Return the copy matrices of `f ∘ g⁻¹` and `g⁻¹ ∘ f` for all pairs of maps `f` and `g` in `matrices`.

    Matching also finds compositions of true maps. If `f = h ∘ g` or `f = g ∘ h`, one of the results is the map `h`.
    """
    maps = canvas.to_maps(matrices, probabilities=None)
    homogeneous = np.tile(np.eye(3), (len(matrices), 1, 1))
    homogeneous[:, :2, :2] = maps.linear
    homogeneous[:, :2, 2] = maps.offset
    inverses = np.linalg.pinv(homogeneous)
    products = np.concatenate([homogeneous[:, None] @ inverses, inverses[:, None] @ homogeneous]).reshape(-1, 3, 3)
    return canvas.to_copy_matrices(AffineMaps(products[:, :2, :2], products[:, :2, 2], probabilities=None))


def propose_box_fits(canvas: Canvas, uncovered: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return copy matrices whose copies each fill the bounding box of one or two regions of the mask `uncovered`.

    This finds singular maps, such as a fern's stem, whose copies have no boundary to match. The result alternates
    between the boxes, so its first few rows include a proposal for each.
    """
    grouping_size = int(rng.integers(*GROUPING_SIZE_RANGE))
    labels, region_count = ndimage.label(ndimage.maximum_filter(uncovered, grouping_size))
    if region_count == 0:
        return np.empty((0, 2, 3), np.float32)
    cell_regions = labels[uncovered]
    largest_regions = np.argsort(-np.bincount(cell_regions))[: min(MAX_REGION_COUNT, region_count)]

    points = compute_cell_centers(uncovered)
    hull_points = canvas.whiten_points(canvas.hull_points)[:2]
    # Pairs are included, because another copy may cross the missing one and divide it into two regions.
    proposals_by_box = [
        _fit_copies_to_box(points[(cell_regions == first) | (cell_regions == second)], hull_points, rng)
        for first, second in itertools.combinations_with_replacement(largest_regions, 2)
    ]
    return np.stack(proposals_by_box, 1).reshape(-1, 2, 3).astype(np.float32)


def _fit_copies_to_box(points: np.ndarray, hull_points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return copy matrices that orient the foreground at random, and stretch it to the oriented box around `points`.

    Args:
        points: The centers of the cells to cover, of shape `(cell_count, 2)`.
        hull_points: The foreground's convex hull in whitened coordinates, of shape `(2, point_count)`.
        rng: The source of the orientations.
    """
    _, principal_axes = np.linalg.eigh(np.cov(points.T, bias=True))  # the short axis comes first
    projected = points @ principal_axes
    lower = np.tile(projected.min(0), (PROPOSALS_PER_BOX, 1))
    upper = np.tile(projected.max(0), (PROPOSALS_PER_BOX, 1))
    # Every second box is flattened to a line.
    short_axis_median = np.median(projected[:, 0])
    lower[::2, 0] = short_axis_median
    upper[::2, 0] = short_axis_median

    orthogonal, _ = np.linalg.qr(rng.normal(size=(PROPOSALS_PER_BOX, 2, 2)))
    orientations = orthogonal * rng.choice([-1, 1], (PROPOSALS_PER_BOX, 2, 1))
    oriented_hulls = orientations @ hull_points
    enlargements = rng.uniform(1, MAX_BOX_ENLARGEMENT, (PROPOSALS_PER_BOX, 1))
    box_sizes = (upper - lower) * enlargements + [0, LONG_AXIS_PADDING]

    stretches = box_sizes / (np.ptp(oriented_hulls, axis=2) + 1e-6)
    centroids = (lower + upper - stretches * (oriented_hulls.min(2) + oriented_hulls.max(2))) / 2
    return principal_axes @ np.concatenate([stretches[..., None] * orientations, centroids[..., None]], 2)
