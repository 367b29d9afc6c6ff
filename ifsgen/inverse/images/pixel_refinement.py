"""Fit an attractor to the foreground to sub-pixel precision, by Levenberg–Marquardt steps on chaos-game samples.

There are two kinds of residual: the distance of each *outside* sample from the foreground, and the distance of each
*empty* foreground cell (one without a sample) from the nearest sample. Both vanish for the system that drew an exact
image. A sample depends on every map along its chain, and its derivatives include all of them. Maps and lengths are in
cell coordinates.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from ifsgen.inverse.budget import TimeBudget
from ifsgen.inverse.images.canvas import MAX_ADJACENT_DISTANCE, Canvas
from ifsgen.inverse.packing import FloatArray
from ifsgen.masks import compute_distance_to_foreground
from ifsgen.systems.affine import AffineMaps, run_chaos_game

CHAIN_COUNT = 2048
BURN_IN_STEPS = 32  # also the most steps that a derivative follows a chain backward
SAMPLES_PER_CELL = 6  # with uniform density, this leaves e⁻⁶ of the foreground cells empty by chance
MIN_SAMPLE_COUNT = 150_000
MAX_SAMPLE_COUNT = 400_000
MAX_COORDINATE = 1e6  # keeps the samples of a diverging trial system finite
SECONDS_PER_STATE = 2e-7  # nominal, for one step of one chain

MAX_RESIDUAL_COUNT = 4000  # of each kind
# The loss of a residual r is log(1 + r²), and constant beyond this distance. Larger residuals come from a missing map
# or from noise in the image, and must not contribute to the gradient.
MAX_RESIDUAL = 3
# In `compute_error`, a distance d counts as (d − 0.5) / ERROR_DISTANCE_UNIT, up to MAX_ERROR_PER_POINT.
ERROR_DISTANCE_UNIT = 2
MAX_ERROR_PER_POINT = 4

INITIAL_DAMPING = 0.01
DAMPING_DIVISOR_ON_ACCEPT = 3
DAMPING_FACTOR_ON_REJECT = 10
MIN_DAMPING_AFTER_REJECT = 0.1
STEP_SIZE = 1.5  # a residual has no gradient once it reaches 0, so the plain Gauss–Newton step is too short
IMPROVEMENT_RATIO = 0.98  # a step counts as progress only below this fraction of the best loss
MAX_STALLED_STEPS = 3
MIN_SENSITIVITY = 0.02  # a derivative stops following its chain once the earlier steps matter less than this


class Chains(NamedTuple):
    """The trajectories of the chaos game. `choices[t]` holds the maps that take `states[t]` to `states[t + 1]`."""

    states: FloatArray  # (step_count + 1, CHAIN_COUNT, 2)
    choices: np.ndarray  # (step_count, CHAIN_COUNT)

    @property
    def samples(self) -> FloatArray:
        """The states after the burn-in, of shape `(sample_count, 2)`."""
        return self.states[BURN_IN_STEPS + 1 :].reshape(-1, 2)


class Residuals(NamedTuple):
    """The loss, and a subsample of the residuals of both kinds."""

    loss: float
    sample_indices: np.ndarray  # into `Chains.samples`, of the sample that each residual depends on
    vectors: FloatArray  # (residual_count, 2), from where the sample should be to where it is
    weights: FloatArray  # for iteratively reweighted least squares


class RefinedMaps(NamedTuple):
    maps: AffineMaps
    loss: float


class PixelFit:
    """Measures and minimizes the distance between attractors and the foreground of `canvas`.

    All systems are sampled with the same random numbers, so that differences between their losses have little noise.

    Args:
        canvas: The foreground.
        dot_spacing: The gap between foreground cells that is due to sparse plotting. Samples may lie in such gaps.
        rng: The source of the random numbers, which are drawn here once.
        budget: Is charged for each sampling, and can end `refine_maps` early.
    """

    def __init__(self, canvas: Canvas, dot_spacing: float, rng: np.random.Generator, budget: TimeBudget) -> None:
        self._canvas = canvas
        self._outside_tolerance = max(0.0, dot_spacing - 1)
        self._budget = budget
        nearest_cells = ndimage.distance_transform_edt(~canvas.foreground, return_distances=False, return_indices=True)
        self._nearest_foreground_cells = nearest_cells.reshape(2, -1).T  # by flat index

        cell_count = len(canvas.foreground_indices)
        sample_count = int(np.clip(SAMPLES_PER_CELL * cell_count, MIN_SAMPLE_COUNT, MAX_SAMPLE_COUNT))
        self._uniform_noise = rng.random((BURN_IN_STEPS + sample_count // CHAIN_COUNT, CHAIN_COUNT))
        self._initial_states = rng.choice(canvas.foreground_points, CHAIN_COUNT)
        self._cell_order = rng.permutation(cell_count)
        self._sampling_seconds = SECONDS_PER_STATE * self._uniform_noise.size

    def sample_attractor(self, maps: AffineMaps) -> FloatArray:
        """Return samples of the attractor, of shape `(sample_count, 2)`."""
        return self._run_chains(maps).samples

    def compute_error(self, maps: AffineMaps) -> float:
        """Return the fraction of samples away from the foreground plus that of foreground cells away from the samples.

        Adjacent cells count as no error, and farther ones are weighted by their distance.
        """
        canvas = self._canvas
        x, y = self.sample_attractor(maps).T
        cell_indices = canvas.find_cell_indices(x, y)
        known_cell_indices = cell_indices[canvas.is_known.ravel()[cell_indices]]
        sample_distances = canvas.distance_to_foreground.ravel()[known_cell_indices]
        cell_distances = compute_distance_to_foreground(canvas.rasterize_points(x, y))[canvas.foreground]
        return _compute_mean_error(sample_distances) + _compute_mean_error(cell_distances)

    def refine_maps(self, maps: AffineMaps, max_step_count: int) -> RefinedMaps:
        """Return the best system within `max_step_count` steps from `maps`. The probabilities do not change."""
        best = RefinedMaps(maps, math.inf)
        damping = INITIAL_DAMPING
        damping_weights = np.repeat(maps.probabilities, 6)  # as in `points.descent`, so that rare maps do not stall
        stalled_steps = 0
        for _ in range(max_step_count + 1):
            chains = self._run_chains(maps)
            residuals = self._compute_residuals(chains.samples)
            stalled_steps = 0 if residuals.loss < IMPROVEMENT_RATIO * best.loss else stalled_steps + 1
            if residuals.loss < best.loss:
                best = RefinedMaps(maps, residuals.loss)
                damping /= DAMPING_DIVISOR_ON_ACCEPT
                hessian, gradient = self._build_normal_equations(maps, chains, residuals)
            else:
                damping = max(DAMPING_FACTOR_ON_REJECT * damping, MIN_DAMPING_AFTER_REJECT)

            has_converged = stalled_steps == MAX_STALLED_STEPS or best.loss == 0
            if has_converged or self._budget.remaining_seconds < self._sampling_seconds:
                break
            damped_hessian = hessian + np.diag(damping * (residuals.weights.sum() + 1e-9) * damping_weights)
            step = STEP_SIZE * np.linalg.solve(damped_hessian, gradient)
            maps = self._subtract_from_copy_matrices(best.maps, step.reshape(-1, 2, 3))
        return best

    def _run_chains(self, maps: AffineMaps) -> Chains:
        choices = np.cumsum(maps.probabilities)[:-1].searchsorted(self._uniform_noise)
        self._budget.charge(self._sampling_seconds)
        states = np.array([self._initial_states, *run_chaos_game(maps, self._initial_states, choices)])
        return Chains(states.clip(-MAX_COORDINATE, MAX_COORDINATE), choices)

    def _compute_residuals(self, samples: FloatArray) -> Residuals:
        canvas = self._canvas
        sample_cells = canvas.find_cell_indices(*samples.T)
        is_outside_cell = canvas.is_known & (canvas.distance_to_foreground > self._outside_tolerance)
        outside_samples = np.flatnonzero(is_outside_cell.ravel()[sample_cells])
        has_sample = canvas.rasterize_points(*samples.T).ravel()[canvas.foreground_indices[self._cell_order]]
        empty_centers = canvas.foreground_points[self._cell_order[~has_sample]]

        # Subsample both kinds. The total weight of each kind is the fraction of samples, or of cells, that it affects.
        kind_fractions = [len(outside_samples) / len(samples), len(empty_centers) / len(canvas.foreground_indices)]
        outside_samples = outside_samples[:: 1 + len(outside_samples) // MAX_RESIDUAL_COUNT]
        empty_centers = empty_centers[:MAX_RESIDUAL_COUNT]
        kind_counts = [len(outside_samples), len(empty_centers)]
        weights = np.repeat(np.divide(kind_fractions, np.maximum(kind_counts, 1)), kind_counts)

        # An outside sample should be in its nearest foreground cell, and an empty cell should hold its nearest sample.
        nearest_samples = self._find_nearest_samples(empty_centers, samples, sample_cells)
        sample_indices = np.concatenate([outside_samples, nearest_samples])
        targets = np.concatenate([self._nearest_foreground_cells[sample_cells[outside_samples]] + 0.5, empty_centers])
        vectors = samples[sample_indices] - targets
        # Measure from the border of the target cell, not from its center.
        half_widths = np.repeat([0.5 + self._outside_tolerance, 0.5], kind_counts)[:, None]
        vectors -= vectors.clip(-half_widths, half_widths)

        squared_lengths = np.square(vectors).sum(1).clip(max=MAX_RESIDUAL**2)
        robust_weights = weights / (1 + squared_lengths) * (squared_lengths < MAX_RESIDUAL**2)
        return Residuals(float(weights @ np.log1p(squared_lengths)), sample_indices, vectors, robust_weights)

    def _find_nearest_samples(self, points: FloatArray, samples: FloatArray, sample_cells: np.ndarray) -> np.ndarray:
        """Return the index of the nearest sample to each point. Beyond `MAX_RESIDUAL`, it need not be the nearest."""
        is_near_point = ndimage.maximum_filter(self._canvas.rasterize_points(*points.T), 2 * MAX_RESIDUAL + 1)
        # Sample 0 is added so that the tree is never empty.
        nearby_samples = np.append(np.flatnonzero(is_near_point.ravel()[sample_cells]), 0)
        # The tree serves a single query, so these options make it fast to build.
        tree = KDTree(samples[nearby_samples], leafsize=32, compact_nodes=False, balanced_tree=False)
        _, nearest = tree.query(points)
        return nearby_samples[nearest]

    def _build_normal_equations(
        self, maps: AffineMaps, chains: Chains, residuals: Residuals
    ) -> tuple[FloatArray, FloatArray]:
        """Return the Gauss–Newton Hessian and the gradient in the entries of all copy matrices."""
        lengths = np.linalg.norm(residuals.vectors, axis=1) + 1e-12
        jacobian = self._compute_jacobian(maps, chains, residuals.sample_indices, residuals.vectors / lengths[:, None])
        return (jacobian.T * residuals.weights) @ jacobian, (residuals.weights * lengths) @ jacobian

    def _compute_jacobian(
        self, maps: AffineMaps, chains: Chains, sample_indices: np.ndarray, directions: FloatArray
    ) -> FloatArray:
        """Differentiate each sample's position along its direction in the entries of all copy matrices.

        This is backpropagation along each sample's chain. The result has the shape `(len(sample_indices), 6 * J)` for
        `J` maps.
        """
        map_count = len(maps.offset)
        jacobian = np.zeros((len(sample_indices), map_count, 2, 3))
        active_rows = np.arange(len(sample_indices))
        step_indices = sample_indices + BURN_IN_STEPS * CHAIN_COUNT  # flat, of the step that produced each sample
        for _ in range(BURN_IN_STEPS):
            map_indices = chains.choices.ravel()[step_indices]
            inputs = self._canvas.whiten_points(chains.states.reshape(-1, 2)[step_indices]).T
            jacobian[active_rows, map_indices] += directions[:, :, None] * inputs[:, None]

            directions = np.einsum("ni,nij->nj", directions, maps.linear[map_indices])
            is_sensitive = np.abs(directions).sum(1) > MIN_SENSITIVITY
            active_rows = active_rows[is_sensitive]
            step_indices = step_indices[is_sensitive] - CHAIN_COUNT
            directions = directions[is_sensitive]
        return jacobian.reshape(len(sample_indices), 6 * map_count)

    def _subtract_from_copy_matrices(self, maps: AffineMaps, step: FloatArray) -> AffineMaps:
        """Return the maps whose copy matrices are those of `maps` minus `step`, without rounding them to float32."""
        linear_step = step[..., :2] @ self._canvas.whitening
        offset = maps.offset - step[..., 2] + linear_step @ self._canvas.centroid
        return maps._replace(linear=maps.linear - linear_step, offset=offset)


def _compute_mean_error(distances: np.ndarray) -> float:
    far_distances = distances[distances > MAX_ADJACENT_DISTANCE]
    errors = ((far_distances - 0.5) / ERROR_DISTANCE_UNIT).clip(max=MAX_ERROR_PER_POINT)
    return float(errors.sum()) / max(1, len(distances))
