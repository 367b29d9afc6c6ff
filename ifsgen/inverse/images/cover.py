"""Select, from the maps found so far, a few whose copies cover the foreground and little else.

The cost of a selection is a penalty for each map, plus its weighted errors. An error is a *missed* cell (foreground
that no copy covers) or an *extra* cell (background that a copy covers). Errors are counted at three *tolerances*:

- `EXACT` counts every error.
- `NEAR` ignores a missed cell that touches a copy, and an extra cell that touches the foreground, even diagonally.
- `FAR` ignores them within three cells of a copy or of the foreground, respectively.

An error costs the sum of the weights of all tolerances that count it. Even the true maps have errors at the first two
tolerances, from rasterization and noise, so the more of those the current selection has, the lower their weight.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ifsgen.inverse.images.canvas import Canvas
from ifsgen.inverse.images.set_cover import SetCoverProblem, count_bits, pack_bitsets, unpack_bitset
from ifsgen.masks import dilate_mask
from ifsgen.systems.affine import AffineMaps

# The tolerances, as indices into arrays, and the distance in cells above which each counts an extra cell.
EXACT, NEAR, FAR = range(3)
TOLERANCE_DISTANCES = (0, 1.5, 3.5)
# At each tolerance, the weight of one error is chosen so that the current selection's errors together cost this many
# map penalties. It is then clipped to the limits below.
ERROR_COSTS_IN_MAPS = np.array([1, 4, np.inf])
MIN_ERROR_WEIGHTS = np.array([0, 0.25, 2])
MAX_ERROR_WEIGHTS = np.array([0.3, 1, 2])
EXTRA_CELL_WEIGHT = 1.5  # relative to a missed cell, because another map can repair only the latter

MAX_COLLAGE_ERROR = 0.05  # the true maps stay below this; see `Cover.compute_collage_error`
MIN_TRUSTED_SCORE = 0.1  # a copy with a lower boundary score may lie inside the foreground by chance

# The penalty of a map, in weighted errors. It grows with the square root of the foreground's area, like a boundary.
REFERENCE_MAP_PENALTY = 12.0
REFERENCE_CELL_COUNT = 20_000
MIN_RELATIVE_AREA = 0.5
# Terms that adjust a map's penalty; see `Cover._compute_costs`.
AREA_PENALTY = 2
NOISE_PENALTY_FRACTION = 0.06
UNIFORM_SCALING_DISCOUNT = 0.4
MAX_UNIFORM_SCALING_DISTANCE = 1  # in cells, between copy matrices
COLLAGE_FACTOR_WEIGHT = 0.25
MAX_COLLAGE_FACTOR_SCALE = 0.98

# A new map is rasterized only if few enough of a sample of its points are extra at the tolerance NEAR.
PRECHECK_POINT_COUNT = 500
MAX_PRECHECK_EXTRA_FRACTION = 0.25
MAX_STORED_MAP_COUNT = 160  # selected and reserve maps together
DUPLICATE_DISTANCE_PER_RADIUS = 0.02
MAX_EXTRAPOLATED_POINT_COUNT = 30_000
# A map's probability is proportional to its part of the foreground, plus this fraction of its copy's area.
AREA_WEIGHT_IN_PROBABILITY = 0.25


class CandidateMap(NamedTuple):
    """A map, with the comparison between its copy and the foreground."""

    matrix: np.ndarray  # the copy matrix
    covered_bitsets: np.ndarray  # for each tolerance, the foreground cells that the copy does not miss
    area: int  # of the copy, in cells
    extra_counts: np.ndarray  # for each tolerance, the number of the copy's extra cells
    boundary_score: float  # see `Matcher.compute_scores`

    @property
    def is_trusted(self) -> bool:
        """Whether the boundary shows that this is a real copy. An untrusted map is called a *filler*."""
        return self.boundary_score > MIN_TRUSTED_SCORE


def stack_matrices(candidates: Sequence[CandidateMap]) -> np.ndarray:
    """Return the copy matrices of `candidates`, of shape `(len(candidates), 2, 3)` even if there are none."""
    return np.array([candidate.matrix for candidate in candidates], np.float32).reshape(-1, 2, 3)


class Cover:
    """The best selection so far of at most `max_map_count` maps.

    Attributes:
        selected: The selection.
        reserve: The most promising of the other maps, which remain available to later selections.
    """

    def __init__(self, canvas: Canvas, max_map_count: int, rng: np.random.Generator) -> None:
        self._canvas = canvas
        self._max_map_count = max_map_count
        self._rng = rng
        self._cell_count = len(canvas.foreground_indices)
        # The points that the maps are applied to. They are shuffled, so that a leading slice is a fair sample.
        self._source_points = canvas.whiten_points(rng.permutation(canvas.foreground_points))
        # By flat index. A cell beyond a crop gets the distance 0, because it is never extra.
        self._distance_to_foreground = np.where(canvas.is_known, canvas.distance_to_foreground, 0).ravel()

        relative_area = max(MIN_RELATIVE_AREA, self._cell_count / REFERENCE_CELL_COUNT)
        self._map_penalty = REFERENCE_MAP_PENALTY * relative_area**0.5
        self.selected: list[CandidateMap] = []
        self.reserve: list[CandidateMap] = []

    @property
    def trusted(self) -> list[CandidateMap]:
        """The selected maps that are trusted."""
        return [candidate for candidate in self.selected if candidate.is_trusted]

    def add_maps(self, matrices: np.ndarray, boundary_scores: np.ndarray) -> bool:
        """Select again with these maps available, and return whether the cost fell by half a map's penalty."""
        x, y = (matrices @ self._source_points[:, :PRECHECK_POINT_COUNT]).swapaxes(0, 1)
        is_extra = self._distance_to_foreground[self._canvas.find_cell_indices(x, y)] > TOLERANCE_DISTANCES[NEAR]
        new_candidates = [
            self._create_candidate(matrices[index], boundary_scores[index])
            for index in np.flatnonzero(is_extra.mean(1) < MAX_PRECHECK_EXTRA_FRACTION)
        ]
        candidates = [*self.selected, *new_candidates, *self.reserve]
        if not candidates:
            return False

        weights = ERROR_COSTS_IN_MAPS * self._map_penalty / (self._count_errors() + 1)
        weights = np.clip(weights, MIN_ERROR_WEIGHTS, MAX_ERROR_WEIGHTS)
        bitsets = np.array([candidate.covered_bitsets for candidate in candidates])
        costs = self._compute_costs(candidates, weights)
        is_distinct = self._find_distinct_pairs(stack_matrices(candidates), bitsets)
        problem = SetCoverProblem(bitsets, weights, costs, is_distinct, self._max_map_count)

        old_selection = list(range(len(self.selected)))
        selection = problem.improve_selection(old_selection, self._rng)
        self.selected = [candidates[index] for index in selection]
        self.reserve = _choose_reserve(candidates, selection, problem)
        return problem.compute_value(selection) > problem.compute_value(old_selection) + self._map_penalty / 2

    def extrapolate_beyond_crop(self, attractor_samples: np.ndarray) -> None:
        """Use the samples beyond a crop as the missing part of the foreground, so that the copies are complete."""
        is_known = self._canvas.is_known.ravel()[self._canvas.find_cell_indices(*attractor_samples.T)]
        extrapolated = self._canvas.whiten_points(attractor_samples[~is_known][:MAX_EXTRAPOLATED_POINT_COUNT])
        self._source_points = np.hstack([self._source_points[:, : self._cell_count], extrapolated])
        self.selected = [self._create_candidate(old.matrix, old.boundary_score) for old in self.selected]
        self.reserve = [self._create_candidate(old.matrix, old.boundary_score) for old in self.reserve]

    def compute_covered_mask(self, candidates: Sequence[CandidateMap]) -> np.ndarray:
        """Return the mask of the foreground cells that lie in a copy of `candidates`."""
        mask = np.zeros_like(self._canvas.foreground)
        is_covered = unpack_bitset(self._compute_union(candidates)[EXACT], self._cell_count)
        mask.ravel()[self._canvas.foreground_indices] = is_covered
        return mask

    def compute_collage_error(self) -> float:
        """Return the selection's missed and extra cells at the tolerance `NEAR`, as a fraction of the foreground."""
        return self._count_errors()[NEAR] / self._cell_count

    def count_essential_maps(self) -> int:
        """Count the selected maps that a greedy cover keeps if only missed cells at the tolerance `FAR` are errors."""
        map_count = len(self.selected)
        if map_count == 0:
            return 0
        problem = SetCoverProblem(
            bitsets=np.array([candidate.covered_bitsets[[FAR]] for candidate in self.selected]),
            group_weights=np.ones(1),
            costs=np.full(map_count, self._map_penalty),
            is_compatible=~np.eye(map_count, dtype=bool),
            max_count=map_count,
        )
        return len(problem.complete_greedily([], rank_by_ratio=False))

    def to_maps(self, candidates: Sequence[CandidateMap]) -> AffineMaps:
        """Convert `candidates` to maps in cell coordinates, with probabilities that spread samples evenly.

        Each foreground cell gives an equal part of its weight to each copy that covers it.
        """
        is_covered = np.array(
            [unpack_bitset(candidate.covered_bitsets[EXACT], self._cell_count) for candidate in candidates]
        )
        areas = np.array([candidate.area for candidate in candidates])
        weights = is_covered @ (1 / np.maximum(is_covered.sum(0), 1)) + AREA_WEIGHT_IN_PROBABILITY * areas + 1
        return self._canvas.to_maps(stack_matrices(candidates), weights / weights.sum())

    def _create_candidate(self, matrix: np.ndarray, boundary_score: float) -> CandidateMap:
        canvas = self._canvas
        copy_mask = canvas.rasterize_points(*(matrix @ self._source_points)) & canvas.is_known
        near_mask = dilate_mask(copy_mask)
        far_mask = dilate_mask(dilate_mask(near_mask))
        is_covered = np.array([mask.ravel()[canvas.foreground_indices] for mask in (copy_mask, near_mask, far_mask)])

        distances = self._distance_to_foreground[np.flatnonzero(copy_mask)]
        extra_counts = np.array([(distances > tolerance).sum() for tolerance in TOLERANCE_DISTANCES])
        return CandidateMap(matrix, pack_bitsets(is_covered), len(distances), extra_counts, float(boundary_score))

    def _compute_union(self, candidates: Sequence[CandidateMap]) -> np.ndarray:
        """Return, for each tolerance, the bitset of the foreground cells that some candidate does not miss."""
        empty = pack_bitsets(np.zeros((len(TOLERANCE_DISTANCES), self._cell_count), bool))
        return np.bitwise_or.reduce([empty, *(candidate.covered_bitsets for candidate in candidates)])

    def _count_errors(self) -> np.ndarray:
        """Return the number of the selection's missed and extra cells at each tolerance."""
        missed_counts = self._cell_count - count_bits(self._compute_union(self.selected))
        return missed_counts + sum(candidate.extra_counts for candidate in self.selected)

    def _find_distinct_pairs(self, matrices: np.ndarray, bitsets: np.ndarray) -> np.ndarray:
        """Return the matrix of which pairs of maps are not duplicates.

        Duplicates must not be selected together, as the second would only repair the rasterization noise of the first.
        """
        max_distance = max(1, DUPLICATE_DISTANCE_PER_RADIUS * self._canvas.radius)
        is_distinct = np.linalg.norm(matrices[:, None] - matrices, axis=(2, 3)) > max_distance

        # A symmetric set has the same copy under different maps. So where the centroids coincide, compare the copies.
        centroids = matrices[..., 2]
        has_same_centroid = np.linalg.norm(centroids[:, None] - centroids, axis=2) < max_distance
        first, second = np.nonzero(is_distinct & has_same_centroid)
        only_first_counts = count_bits(bitsets[first, EXACT] & ~bitsets[second, FAR])
        only_second_counts = count_bits(bitsets[second, EXACT] & ~bitsets[first, FAR])
        is_distinct[first, second] = np.maximum(only_first_counts, only_second_counts) > self._map_penalty
        return is_distinct

    def _compute_costs(self, candidates: list[CandidateMap], error_weights: np.ndarray) -> np.ndarray:
        """Return the cost of selecting each candidate: its adjusted penalty plus its weighted extra cells."""
        canvas = self._canvas
        matrices = stack_matrices(candidates)
        areas = np.array([candidate.area for candidate in candidates])
        scores = np.array([candidate.boundary_score for candidate in candidates])

        # A map without a matching boundary pays up to twice the penalty, and a large copy pays more.
        trust = (scores / MIN_TRUSTED_SCORE).clip(0, 1)
        penalties = self._map_penalty * (2 - trust + AREA_PENALTY * areas / self._cell_count)

        # Any additional map can repair some of the noise that even the true maps leave, so it must gain more than that.
        noise_cost = min(self._count_errors() @ error_weights, MAX_COLLAGE_ERROR * self._cell_count / 2)
        penalties += NOISE_PENALTY_FRACTION * noise_cost

        # A symmetric set has many systems. Prefer the simplest, which neither rotates nor reflects.
        scaling_distances = np.linalg.norm(matrices - canvas.to_uniform_scalings(matrices), axis=(1, 2))
        penalties[scaling_distances < MAX_UNIFORM_SCALING_DISTANCE] -= UNIFORM_SCALING_DISCOUNT * self._map_penalty

        # As in the collage theorem, the error of a wrong map of scale s accumulates by the factor 1 / (1 − s). The
        # lower the boundary score, the likelier it is that the map is wrong.
        scales = canvas.compute_scales(matrices).clip(max=MAX_COLLAGE_FACTOR_SCALE)
        collage_factors = np.maximum(1, COLLAGE_FACTOR_WEIGHT * (1 - scores.clip(0, 1)) / (1 - scales))
        extra_costs = np.array([candidate.extra_counts for candidate in candidates]) * error_weights
        return penalties + extra_costs[:, EXACT] + collage_factors * EXTRA_CELL_WEIGHT * extra_costs[:, NEAR:].sum(1)


def _choose_reserve(
    candidates: list[CandidateMap], selection: list[int], problem: SetCoverProblem
) -> list[CandidateMap]:
    """Return the unselected candidates with the highest boundary score and lowest cost per cell, without duplicates."""
    ranking_keys = [
        cost / (candidate.area + 1) - candidate.boundary_score
        for cost, candidate in zip(problem.costs, candidates, strict=True)
    ]
    stored = list(selection)
    for index in np.argsort(ranking_keys):
        if len(stored) < MAX_STORED_MAP_COUNT and problem.is_compatible[index, stored].all():
            stored.append(index)
    return [candidates[index] for index in stored[len(selection) :]]
