"""Distances between finite point sets and attractors: the proved collage bound, and the estimates of `Attractor`."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import cKDTree
from scipy.spatial.distance import pdist

from ifsgen.constructor.affine import AffineSystem
from ifsgen.constructor.catalog import SystemLike, resolve
from ifsgen.constructor.contraction import compute_collage_factor, explain_missing_collage_factor
from ifsgen.constructor.validation import MAX_ARRAY_SIZE, validate_points
from ifsgen.errors import IfsgenError

DISTANCE_ROUNDING_MARGIN = 1e-13  # covers the float64 error of a distance, relative to the coordinates
MAX_COLLAGE_SIZE = MAX_ARRAY_SIZE // 10  # values; sorting and the k-d trees need several copies of them

REFERENCE_SAMPLE_COUNT = 50_000
REFERENCE_SEED = 2**40  # differs from the seeds that users choose, so the reference is independent of their samples
RELATIVE_PRECISION = 0.01  # of an estimated distance
MAX_REFINED_MAP_COUNT = 256  # with more maps, subdividing a cell is too expensive
MAX_CELLS_PER_POINT = 48  # the beam width of the search for a nearest point
MAX_SEARCH_DEPTH = 400  # ends a search among maps that contract very slowly
MAX_BATCH_VALUES = 2**21  # coordinates of the child cells of one batch of points; bounds the memory


def build_kd_tree(points: np.ndarray) -> cKDTree:
    """Build a k-d tree of the unique rows of `points`. The duplicates of a collapsed model would form one huge leaf."""
    sorted_points = points[np.lexsort(points.T[::-1])]  # much faster than np.unique on rows
    is_unique = np.r_[True, (sorted_points[1:] != sorted_points[:-1]).any(1)]
    return cKDTree(sorted_points[is_unique], balanced_tree=False)


def compute_directed_hausdorff(points: np.ndarray, targets: np.ndarray) -> float:
    """Compute `max_i min_j ‖points[i] − targets[j]‖` exactly."""
    tree = build_kd_tree(targets)
    subsample_distances, _ = tree.query(points[:: 1 + len(points) // 2000])
    lower_bound = subsample_distances.max()

    # An approximate query is fast and never underestimates, so only points beyond the lower bound need an exact one.
    approximate_distances, _ = tree.query(points, eps=2)
    exact_distances, _ = tree.query(points[approximate_distances > lower_bound])
    return float(exact_distances.max(initial=lower_bound))


def compute_collage_distance(system: AffineSystem, points: np.ndarray) -> float:
    """Compute the Hausdorff distance `d_H(K, H K)` for the finite set `K = points`, rounded up."""
    collage = system.hutchinson(points)
    distance = max(compute_directed_hausdorff(collage, points), compute_directed_hausdorff(points, collage))
    magnitude = distance + np.abs(points).max() * (1 + system.norms.max())
    return float(distance + DISTANCE_ROUNDING_MARGIN * magnitude)


def collage_bound(system: SystemLike, points: ArrayLike) -> float:
    """Compute the collage theorem's bound `d_H(K, attractor) ≤ d_H(K, H K) / (1 − c)` for a finite set K.

    `c` is the largest norm of a map. If it exceeds 0.95, words of several maps may give a smaller factor than
    `1 / (1 − c)`, or the only one.

    Args:
        system: An `AffineSystem`, or a name or path that `resolve` accepts.
        points: The set K, of shape `(point_count, dimension)`.

    Returns:
        A proved upper bound, in the units of `points`.

    Raises:
        IfsgenError: If the maps cannot be proved to contract.

    >>> round(collage_bound("cantor", [0, 1]), 6)  # (1/3) / (1 − 1/3)
    0.5
    """
    system = resolve(system)
    points = validate_points(points, system.dimension)
    factor = compute_collage_factor(system)
    if factor is None:
        raise IfsgenError(
            f"{explain_missing_collage_factor(system)}, so the collage theorem does not apply; scale the map down"
        )
    if points.size * system.map_count > MAX_COLLAGE_SIZE:
        raise IfsgenError(f"the collage would contain over {MAX_COLLAGE_SIZE:,} values; give fewer points")
    return factor * compute_collage_distance(system, points)


class _Cells(NamedTuple):
    """Images `f_w(A)` of the attractor A under words `w`, one in each row."""

    linear: np.ndarray  # the matrix of f_w
    centers: np.ndarray  # f_w(reference point), which lies on the attractor
    scales: np.ndarray  # an upper bound on ‖f_w‖, so that the cell lies within scale · radius of its center


def _select_beam(point_indices: np.ndarray, priorities: np.ndarray) -> np.ndarray:
    """Return the rows with the `MAX_CELLS_PER_POINT` lowest priority values of each point, sorted by point."""
    order = np.lexsort((priorities, point_indices))
    sorted_indices = point_indices[order]
    ranks = np.arange(len(order)) - np.searchsorted(sorted_indices, sorted_indices)
    return order[ranks < MAX_CELLS_PER_POINT]


def _estimate_diameter(points: np.ndarray, centered_points: np.ndarray) -> float:
    """Estimate the diameter from below, as that of the extreme points along random directions."""
    extreme_indices = []
    for direction in np.random.default_rng(0).standard_normal((128, points.shape[1])):
        projections = centered_points.dot(direction)
        extreme_indices += [projections.argmin(), projections.argmax()]
    return float(pdist(points[extreme_indices]).max())


class Attractor:
    """Estimates distances to and from an attractor by branch and bound over its cells.

    A fixed reference sample would add its own gaps to every distance, so the cells that could change a result are
    subdivided. Where that is not possible, only the sample is used.

    Attributes:
        system: The maps.
        refined: Whether cells are subdivided. It is false if a map has a norm of 1 or more, or if there are more than
            `MAX_REFINED_MAP_COUNT` maps.
        samples: Independent samples of the invariant measure, of shape `(REFERENCE_SAMPLE_COUNT, dimension)`.
        points: All known points of the attractor, starting with `samples`.
        diameter: An estimate of the attractor's diameter.
        reference_point: The known point that is nearest to the center of the bounding box.
    """

    def __init__(self, system: AffineSystem) -> None:
        self.system = system
        self.refined = bool(system.norms.max() < 1 and system.map_count <= MAX_REFINED_MAP_COUNT)
        self.samples = system.sample(REFERENCE_SAMPLE_COUNT, seed=REFERENCE_SEED)
        self.points = np.r_[self.samples, self._compute_tips()] if self.refined else self.samples
        self._tree = build_kd_tree(self.points)

        centered_points = self.points - (self.points.min(0) + self.points.max(0)) / 2
        self.diameter = _estimate_diameter(self.points, centered_points)
        self.reference_point = self.points[np.linalg.norm(centered_points, axis=1).argmin()]
        # The margin of 5% allows for parts of the attractor beyond the known points.
        self._radius = 1.05 * np.linalg.norm(self.points - self.reference_point, axis=1).max()
        self._child_offsets = system.hutchinson(self.reference_point[None]) - self.reference_point

    def _compute_tips(self) -> np.ndarray:
        """Return images of the fixed points. They include the tips of the attractor, which samples seldom reach."""
        tips = self.system.fixed_points()
        while self.system.map_count > 1 and len(tips) * self.system.map_count <= REFERENCE_SAMPLE_COUNT:
            tips = self.system.hutchinson(tips)
        return tips

    def _create_root_cells(self, count: int) -> _Cells:
        """Create `count` copies of the cell of the empty word, which is the whole attractor."""
        identity = np.eye(self.system.dimension)
        return _Cells(np.tile(identity, (count, 1, 1)), np.tile(self.reference_point, (count, 1)), np.ones(count))

    def _compute_child_balls(self, cells: _Cells) -> tuple[np.ndarray, np.ndarray]:
        """Return the centers `(cell_count, map_count, dimension)` and radii `(cell_count, map_count)` of children."""
        dimension = self.system.dimension
        offsets = cells.linear.reshape(-1, dimension) @ self._child_offsets.T
        centers = cells.centers[:, None] + offsets.reshape(-1, dimension, self.system.map_count).swapaxes(1, 2)
        return centers, cells.scales[:, None] * self.system.norms * self._radius

    def _select_children(
        self, cells: _Cells, child_centers: np.ndarray, parents: np.ndarray, map_indices: np.ndarray
    ) -> _Cells:
        """Return the child `map_indices[i]` of the cell `parents[i]`, for each `i`."""
        linear = cells.linear[parents] @ self.system.linear[map_indices]
        # The product of the norms and the Frobenius norm are both upper bounds on the spectral norm.
        scales = np.minimum(cells.scales[parents] * self.system.norms[map_indices], np.linalg.norm(linear, axis=(1, 2)))
        return _Cells(linear, child_centers[parents, map_indices], scales)

    def estimate_distances(self, points: np.ndarray, precision: float) -> np.ndarray:
        """Return the distance from each of `points` to its result of `find_nearest_points`: an estimate from above."""
        return np.linalg.norm(self.find_nearest_points(points, precision) - points, axis=1)

    def find_nearest_points(self, points: np.ndarray, precision: float, sufficient_distance: float = 0) -> np.ndarray:
        """Find an approximately nearest point of the attractor for each of `points`.

        Args:
            points: An array of shape `(point_count, dimension)`.
            precision: The absolute tolerance. A distance exceeds the true one by at most about this or 1%.
            sufficient_distance: The search for a point stops at any result within this distance.

        Returns:
            An array of the same shape as `points`.
        """
        distances, tree_indices = self._tree.query(points, eps=RELATIVE_PRECISION)
        nearest = self._tree.data[tree_indices]
        if not self.refined:
            return nearest

        unresolved_indices = np.flatnonzero(distances > max(precision, sufficient_distance))
        batch_size = max(1, MAX_BATCH_VALUES // (MAX_CELLS_PER_POINT * self.system.offset.size))
        for start in range(0, len(unresolved_indices), batch_size):
            batch = unresolved_indices[start : start + batch_size]
            nearest[batch] = self._refine_nearest_points(
                points[batch], nearest[batch], distances[batch], precision, sufficient_distance
            )
        return nearest

    def _refine_nearest_points(
        self,
        points: np.ndarray,
        nearest: np.ndarray,
        best_distances: np.ndarray,
        precision: float,
        sufficient_distance: float,
    ) -> np.ndarray:
        """Improve `nearest` and its `best_distances` in place by a beam search over cells, and return `nearest`."""
        point_indices = np.arange(len(points))  # for each cell, the point that it is searched for
        cells = self._create_root_cells(len(points))
        for _ in range(MAX_SEARCH_DEPTH):
            centers, radii = self._compute_child_balls(cells)
            offsets = centers - points[point_indices, None]
            distances = np.sqrt(np.einsum("cjd,cjd->cj", offsets, offsets))

            min_distances = distances.min(1)
            np.minimum.at(best_distances, point_indices, min_distances)
            best = best_distances[point_indices]
            best_cells = np.flatnonzero(min_distances == best)
            nearest[point_indices[best_cells]] = centers[best_cells, distances[best_cells].argmin(1)]

            # Keep the children that could contain a point that is nearer by more than the tolerance.
            thresholds = np.where(
                best > sufficient_distance, best - np.maximum(precision, RELATIVE_PRECISION * best), 0
            )
            parents, map_indices = np.nonzero(np.maximum(distances - radii, 0) < thresholds[:, None])
            if not len(parents):
                break
            if np.bincount(point_indices[parents]).max() > MAX_CELLS_PER_POINT:
                relative_distances = distances[parents, map_indices] / radii[parents, map_indices].clip(1e-300)
                beam = _select_beam(point_indices[parents], relative_distances)
                parents = parents[beam]
                map_indices = map_indices[beam]
            point_indices = point_indices[parents]
            cells = self._select_children(cells, centers, parents, map_indices)
        return nearest

    def find_farthest_point(self, points: np.ndarray, precision: float) -> tuple[float, np.ndarray]:
        """Find the point of the attractor that is farthest from the set `points`, to within `precision` or 1%.

        Returns:
            Its distance, which estimates the directed Hausdorff distance from the attractor, and the point.
        """
        tree = build_kd_tree(points)
        # A subsample is enough to initialize the search. Without subdivision, the known points are the whole search.
        candidates = self.points[::25] if self.refined else self.points
        distances, _ = tree.query(candidates, eps=RELATIVE_PRECISION)
        max_distance = distances.max()
        farthest = candidates[distances.argmax()]
        if not self.refined:
            return float(max_distance), farthest

        beam_width = REFERENCE_SAMPLE_COUNT // 4 // self.system.map_count
        cells = self._create_root_cells(1)
        for _ in range(MAX_SEARCH_DEPTH):
            centers, radii = self._compute_child_balls(cells)
            distances, _ = tree.query(centers, eps=RELATIVE_PRECISION)
            if distances.max() > max_distance:
                max_distance = distances.max()
                farthest = centers.reshape(-1, self.system.dimension)[distances.argmax()]

            upper_bounds = distances + radii
            tolerance = max(precision, RELATIVE_PRECISION * max_distance)
            parents, map_indices = np.nonzero(upper_bounds > max_distance + tolerance)
            if not len(parents):
                break
            beam = np.argsort(-upper_bounds[parents, map_indices])[:beam_width]
            cells = self._select_children(cells, centers, parents[beam], map_indices[beam])
        return float(max_distance), farthest

    def estimate_gap(self, points: np.ndarray, excluded_fraction: float) -> float:
        """Estimate the distance from `points` within which all but `excluded_fraction` of the invariant measure lies.

        At least 10 of the reference samples are excluded, since a more extreme quantile would be too noisy.
        """
        distances, _ = build_kd_tree(points).query(self.samples, eps=RELATIVE_PRECISION)
        return float(np.quantile(distances, 1 - max(excluded_fraction, 10 / REFERENCE_SAMPLE_COUNT)))

    def cover_with_points(self, box_side: float) -> np.ndarray:
        """Return one point of the attractor in each grid box of side `box_side` that iterating the maps reaches.

        Unlike samples, which concentrate where the probabilities are high, these cover the attractor uniformly.
        """
        # An attractor that contracts only on average is unbounded, so stay near the known points.
        low = self.points.min(0) - self.diameter
        high = self.points.max(0) + self.diameter
        hash_weights = np.random.default_rng(0).integers(2**63, size=len(low))

        visited_hashes = np.empty(0, np.int64)
        representatives = []
        candidates = self.samples
        for iteration in range(MAX_SEARCH_DEPTH):
            candidates = candidates[((low <= candidates) & (candidates <= high)).all(1)]
            boxes = ((candidates - low) / box_side).astype(np.int64)
            hashes, first_indices = np.unique(boxes @ hash_weights, return_index=True)
            is_new = ~np.isin(hashes, visited_hashes, assume_unique=True)
            if iteration > 0 and not is_new.any():
                break

            visited_hashes = np.r_[visited_hashes, hashes[is_new]]
            representatives.append(candidates[first_indices[is_new]])
            candidates = self.system.hutchinson(representatives[-1])
            if iteration == 0:
                candidates = np.r_[candidates, self.points]
        return np.concatenate(representatives)

    def add_reference_points(self, points: np.ndarray) -> None:
        """Add `points`, which must lie on the attractor, to those that distances are measured to."""
        self.points = np.r_[self.points, points]
        self._tree = build_kd_tree(self.points)
