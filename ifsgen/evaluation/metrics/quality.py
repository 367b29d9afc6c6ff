"""Estimates of the fidelity, diversity and novelty of samples, in the latent space.

Precision and recall use nearest-neighbor balls: the ball of a point reaches its third nearest neighbor in its own set.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ifsgen.evaluation.duplicates import EQUALITY_TOLERANCE, drop_duplicates, find_independent_rows, group_equal_rows
from ifsgen.neighbors import find_nearest_neighbors

# The size of each set that precision and recall compare. Their cost is quadratic in it.
MAX_SCORED_POINTS = 2000
# The points of each set whose nearest training rows are searched for.
MAX_COPY_QUERIES = 500
BALL_NEIGHBOR_RANK = 3
# A point counts as a value of a discrete distribution within this fraction of the distance to the next value.
ATOM_RADIUS_FRACTION = 0.25
# The side of the grid cells whose occupancy measures diversity, in latent units.
CELL_SIZE = 0.05
# A model has collapsed if its recall or its cell count is below these fractions of the values for real data.
MIN_RELATIVE_RECALL = 0.2
MIN_RELATIVE_CELL_COUNT = 0.1
# The probability that an independent point is mistaken for a near copy.
FALSE_COPY_PROBABILITY = 0.01
# In high dimensions, a near copy is still at most this fraction as far from one training row as from the next.
MAX_COPY_DISTANCE_RATIO = 0.7
# The nearest training rows whose distances estimate the local dimension.
LOCAL_NEIGHBOR_COUNT = 8
# The nearest training rows that are searched for a jump in distance, and so the largest detectable set of near copies.
MAX_NEAR_COPY_COUNT = 256
# Ratios between the distances to consecutive neighbors that indicate near copies: the smallest among the local
# neighbors, and one that ordinary clusters do not reach among the rest.
MIN_LOCAL_JUMP_RATIO = 2
MIN_CLUSTER_JUMP_RATIO = 30
# If all local neighbors are closer than this, the data is a fine fractal, on which float32 rounding makes rows equal.
MIN_LOCAL_SCALE = 1e-3


@dataclass(frozen=True)
class Scores:
    """The scores of one set of points.

    Attributes:
        precision: The fraction of the points that lie in the ball of a held-out point.
        recall: The fraction of the held-out points that lie in the ball of one of the points.
        copies: The fraction of near copies: points that are much nearer to one training row than to the next.
        cells: The number of grid cells of side `CELL_SIZE` that the points occupy.
    """

    precision: float
    recall: float
    copies: float
    cells: int


@dataclass(frozen=True)
class Quality:
    """The scores of the samples, and those of real data for comparison.

    Attributes:
        samples: The scores of the samples.
        data: The scores of training rows, except for `copies`, which is that of held-out rows.
        points: The size of each scored set.
        collapsed: Whether the samples are far less diverse than real data.
        held_out_equal: The fraction of held-out rows that equal a training row.
        held_out_near: The fraction that do not, but are far nearer to one than independent rows would be.
    """

    samples: Scores
    data: Scores
    points: int
    collapsed: bool
    held_out_equal: float
    held_out_near: float


class ReferenceSet:
    """Real points of shape `(count, dim)` with their balls, against which other sets are scored."""

    def __init__(self, points: Tensor) -> None:
        self.points = points

        # The nearest neighbors of a repeated value (an atom) are its own repeats, so its ball has no radius. It gets
        # one that reaches part of the way to the next value. Samples get no such radius, because a collapsed model
        # would then have a high recall.
        groups = group_equal_rows(points)
        is_atom = groups.bincount()[groups] > 1
        self.atom_radii = points.new_zeros(len(points)).double()
        if is_atom.any():
            neighbors = find_nearest_neighbors(points[is_atom], drop_duplicates(points), 2)
            self.atom_radii[is_atom] = ATOM_RADIUS_FRACTION * neighbors.distances[:, -1]

        self.radii = torch.maximum(_compute_ball_radii(points), self.atom_radii)

    def compute_precision_and_recall(self, samples: Tensor) -> tuple[float, float]:
        """Return the precision and the recall of `samples`, of shape `(sample_count, dim)`."""
        distances = _compute_distances(samples, self.points)
        is_precise = (distances <= self.radii).any(1)
        is_in_sample_ball = (distances <= _compute_ball_radii(samples)[:, None]).any(0)
        is_matched_atom = distances.amin(0) <= self.atom_radii
        return _compute_fraction(is_precise), _compute_fraction(is_in_sample_ball | is_matched_atom)


def compute_quality(samples: Tensor, train: Tensor, held_out: Tensor) -> Quality:
    """Score `samples`, and equally many real points for comparison.

    All three arguments are latents in random order, of shape `(count, dim)`. Their counts may differ.
    """
    dim = train.shape[1]
    # Duplicates count once. Otherwise they would be each other's nearest neighbors, which would hide every near copy.
    unique_train = drop_duplicates(train)
    independent_train = train[find_independent_rows(train, held_out)]
    held_out = held_out[find_independent_rows(held_out, train)]

    count = min(MAX_SCORED_POINTS, len(samples), len(independent_train), len(held_out))
    reference = ReferenceSet(held_out[:count])
    sample_distances = find_nearest_neighbors(samples[:MAX_COPY_QUERIES], unique_train, 2).distances
    held_out_distances = find_nearest_neighbors(
        held_out[:MAX_COPY_QUERIES], unique_train, MAX_NEAR_COPY_COUNT
    ).distances

    sample_scores = _score_points(samples[:count], reference, sample_distances)
    data_scores = _score_points(independent_train[:count], reference, held_out_distances)
    has_low_recall = sample_scores.recall < MIN_RELATIVE_RECALL * data_scores.recall
    has_few_cells = sample_scores.cells < MIN_RELATIVE_CELL_COUNT * data_scores.cells
    equal_fraction, near_fraction = _estimate_leakage(held_out_distances, dim)

    return Quality(
        samples=sample_scores,
        data=data_scores,
        points=count,
        collapsed=has_low_recall or has_few_cells,
        held_out_equal=equal_fraction,
        held_out_near=near_fraction,
    )


def compute_coverage(points: Tensor, references: Tensor) -> float:
    """Return the fraction of `points` that lie in the ball of some point of `references`."""
    return _compute_fraction((_compute_distances(points, references) <= _compute_ball_radii(references)).any(1))


def _score_points(points: Tensor, reference: ReferenceSet, training_distances: Tensor) -> Scores:
    """Score `points`. Each row of `training_distances` holds sorted distances to the nearest training rows."""
    precision, recall = reference.compute_precision_and_recall(points)

    # For independent points in `dim` dimensions, P(nearest / second nearest < r) = r^dim.
    max_ratio = min(MAX_COPY_DISTANCE_RATIO, FALSE_COPY_PROBABILITY ** (1 / points.shape[1]))
    is_copy = training_distances[:, 0] < max_ratio * training_distances[:, :2].amax(1)

    cell_count = len((points / CELL_SIZE).round().unique(dim=0))
    return Scores(precision, recall, _compute_fraction(is_copy), cell_count)


def _estimate_leakage(distances: Tensor, dim: int) -> tuple[float, float]:
    """Return the fractions of held-out rows that equal a training row, and that nearly equal one.

    Args:
        distances: The sorted distances from each held-out row to its nearest training rows, of shape
            `(row_count, neighbor_count)`.
        dim: The dimension of the rows.
    """
    is_equal = distances[:, 0] <= EQUALITY_TOLERANCE * dim
    is_resolved = distances[:, :LOCAL_NEIGHBOR_COUNT].amax(1) > MIN_LOCAL_SCALE
    equal_fraction = _compute_fraction(is_equal & is_resolved)
    if is_equal.all() or distances.shape[1] < 3:
        return equal_fraction, 0.0

    # For independent points on a set of dimension m, the j-th jump in log distance times j·m is a standard
    # exponential variable, whose median is ln 2.
    log_jumps = distances[~is_equal].log().diff(dim=1)
    local_jumps = log_jumps[:, : LOCAL_NEIGHBOR_COUNT - 1]
    ranks = torch.arange(1, local_jumps.shape[1] + 1, device=distances.device)
    inverse_dimension = float((local_jumps * ranks).median()) / math.log(2)

    local_threshold = max(math.log(MIN_LOCAL_JUMP_RATIO), math.log(1 / FALSE_COPY_PROBABILITY) * inverse_dimension)
    cluster_threshold = max(local_threshold, math.log(MIN_CLUSTER_JUMP_RATIO))
    is_near = (local_jumps.amax(1) > local_threshold) | (log_jumps.amax(1) > cluster_threshold)
    return equal_fraction, int(is_near.sum()) / len(distances)


def _compute_ball_radii(points: Tensor) -> Tensor:
    """Return the distance from each point to its third nearest neighbor, plus an allowance for rounding."""
    neighbor_count = min(BALL_NEIGHBOR_RANK + 1, len(points))  # The nearest is the point itself.
    return _compute_distances(points, points).topk(neighbor_count, largest=False).values[:, -1] + 1e-6


def _compute_distances(points: Tensor, other_points: Tensor) -> Tensor:
    return torch.cdist(points.double(), other_points.double())


def _compute_fraction(mask: Tensor) -> float:
    return float(mask.double().mean())
