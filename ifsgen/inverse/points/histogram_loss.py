"""The collage error between histograms.

The histograms use linear binning: each point divides its mass among the *nodes* at the corners of its grid cell, which
makes a histogram differentiable in the points. The loss is the squared Hellinger distance, `Σ (√a − √b)²` over the
nodes. In effect it weights each node by the inverse of its sampling variance, so the nearly empty nodes at the boundary
of the support constrain the maps the most. Unlike a nearest-neighbor distance it also measures density, which is needed
where copies overlap.
"""

import itertools

import numpy as np

from ifsgen.inverse.budget import TimeBudget
from ifsgen.inverse.packing import FloatArray, get_affine_matrices, get_probabilities, sample_attractor
from ifsgen.inverse.points.descent import QuadraticModel

# Nodes are looked up by a hash of their integer coordinates. At this table size, collisions are too rare to matter.
HASH_TABLE_SIZE = 1 << 22
HASH_MULTIPLIERS = np.array([1, 1_299_721, 2_750_159])
# In points per node. Added under the square root, to keep its derivative finite at empty nodes.
PSEUDOCOUNT = 0.3

COARSEST_SPACING = 0.3
MAX_GRID_COUNT = 10
# Finer grids are added until, on average, at most this many points contribute to a node. Beyond that, noise dominates.
MIN_POINTS_PER_NODE = 16
MIN_ATTRACTOR_SAMPLE_COUNT = 4096
# Nominal seconds: of adding one point's mass to one node, and of the burn-in of the chaos game.
SECONDS_PER_NODE_UPDATE = 1e-8
BURN_IN_SECONDS = 3e-3
BUILD_COST_RATIO = 3  # the time to build a grid over the time to bin as many points on it

MIN_POINTS_PER_MAP = 256  # in a collage, so that the derivatives of a rare map are not pure noise


class HistogramGrid:
    """The histogram of the data on a sparse grid, and distances from it to other histograms on that grid.

    Only the nodes that the data touch are stored, so the grid can be as fine as the data allow. Node 0 collects the
    mass that other histograms put on nodes that are not stored.

    Args:
        points: The data, of shape `(point_count, dim)`.
        spacing: The distance between neighboring nodes.
    """

    def __init__(self, points: FloatArray, spacing: float) -> None:
        self.spacing = spacing
        self.dim = points.shape[1]
        self._corner_offsets = np.array(list(itertools.product((0, 1), repeat=self.dim)))

        hashes, axis_weights = self._hash_corners(points.T)
        occupied_hashes = np.unique(hashes)
        self.node_count = len(occupied_hashes) + 1
        self._node_by_hash = np.zeros(HASH_TABLE_SIZE, np.int32)
        self._node_by_hash[occupied_hashes] = np.arange(1, self.node_count)

        corner_weights = _multiply_axis_weights(axis_weights)
        histogram = np.bincount(self._node_by_hash[hashes].ravel(), corner_weights.ravel(), self.node_count)
        self._pseudomass = PSEUDOCOUNT / len(points)
        self._sqrt_data_histogram = np.sqrt(histogram / len(points) + self._pseudomass)

    def find_nodes(self, coordinates: FloatArray) -> tuple[np.ndarray, list[FloatArray]]:
        """Find the nodes among which each point divides its mass.

        Args:
            coordinates: The points as columns, of shape `(dim, point_count)`.

        Returns:
            The node indices, flattened from the shape `(2**dim, point_count)`. Then, for each axis, the interpolation
            weights of the cell's lower and upper side, of shape `(2, point_count)`.
        """
        hashes, axis_weights = self._hash_corners(coordinates)
        return self._node_by_hash.take(hashes).ravel().astype(np.intp), axis_weights

    def compute_residuals(self, histogram: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return `√histogram − √data` at each node, and its derivative in that node's mass."""
        sqrt_histogram = np.sqrt(histogram + self._pseudomass)
        return sqrt_histogram - self._sqrt_data_histogram, 0.5 / sqrt_histogram

    def compute_distance(self, samples: FloatArray) -> float:
        """Return the squared Hellinger distance between the histograms of `samples` and of the data."""
        residuals, _ = self.compute_residuals(self._compute_histogram(samples))
        return float(residuals @ residuals)

    def compute_log_likelihood(self, samples: FloatArray) -> float:
        """Return the mean log-likelihood of the data under the histogram of `samples`."""
        data_histogram = self._sqrt_data_histogram**2 - self._pseudomass
        return float(data_histogram @ np.log(self._compute_histogram(samples) + self._pseudomass))

    def _compute_histogram(self, samples: FloatArray) -> FloatArray:
        nodes, axis_weights = self.find_nodes(samples.T)
        return np.bincount(nodes, _multiply_axis_weights(axis_weights).ravel(), self.node_count) / len(samples)

    def _hash_corners(self, coordinates: FloatArray) -> tuple[np.ndarray, list[FloatArray]]:
        """Like `find_nodes`, but return the nodes' hashes, of shape `(2**dim, point_count)`."""
        multipliers = HASH_MULTIPLIERS[: self.dim]
        positions = coordinates / self.spacing
        cells = np.floor(positions)
        cell_hashes = sum(factor * row for factor, row in zip(multipliers, cells.astype(np.int64), strict=True))
        hashes = (cell_hashes + (self._corner_offsets @ multipliers)[:, None]) & (HASH_TABLE_SIZE - 1)
        return hashes, [np.stack([1 - fractions, fractions]) for fractions in positions - cells]


class GridPyramid:
    """Histogram grids of the data from coarse to fine, each with half the spacing of the one before."""

    def __init__(self, points: FloatArray, rng: np.random.Generator, budget: TimeBudget) -> None:
        self._seed = rng.integers(2**32)
        self._budget = budget
        self._sample_count = max(len(points), MIN_ATTRACTOR_SAMPLE_COUNT)

        corner_count = 2 ** points.shape[1]
        max_node_count = len(points) * corner_count / MIN_POINTS_PER_NODE
        self.grids = [HistogramGrid(points, COARSEST_SPACING)]
        while len(self.grids) < MAX_GRID_COUNT:
            finest = self.grids[-1]
            if finest.node_count >= max_node_count or budget.remaining_seconds <= 0:
                break
            self.grids.append(HistogramGrid(points, finest.spacing / 2))

        self._binning_seconds = SECONDS_PER_NODE_UPDATE * self._sample_count * corner_count * len(self.grids)
        budget.charge(BUILD_COST_RATIO * self._binning_seconds)

    def compute_attractor_distance(self, system: FloatArray) -> float:
        """Return the squared Hellinger distance between the system's attractor and the data, summed over the grids.

        Every call uses the same random numbers, so that the distances of similar systems have correlated noise.
        """
        samples = sample_attractor(system, self._sample_count, np.random.default_rng(self._seed))
        self._budget.charge(BURN_IN_SECONDS + self._binning_seconds)
        return sum(grid.compute_distance(samples) for grid in self.grids)


class HistogramLoss:
    """The squared Hellinger distance between the data and its collage on one grid, for a batch of exactly one system.

    Args:
        grid: The histogram of `points`.
        points: The data in random order, of shape `(point_count, dim)`.
        probabilities: Each map is applied to a number of points in proportion to its entry here.
        collage_point_count: The approximate total number of mapped points.
    """

    def __init__(
        self, grid: HistogramGrid, points: FloatArray, probabilities: FloatArray, collage_point_count: int
    ) -> None:
        self._grid = grid
        homogeneous_points = np.vstack([points.T, np.ones(len(points))])
        self._inputs_by_map = [
            homogeneous_points[:, : int(collage_point_count * probability) + MIN_POINTS_PER_MAP]
            for probability in probabilities
        ]

    def evaluate(self, systems: FloatArray) -> QuadraticModel:
        """Return the loss of the one packed system in `systems`, with its derivatives."""
        (system,) = systems
        probabilities = get_probabilities(system)

        # The Jacobian is built in place. At first, the rows of the probabilities hold the histograms of the copies.
        jacobian = np.empty((*system.shape, self._grid.node_count), np.float32)
        for index, (matrix, inputs) in enumerate(zip(get_affine_matrices(system), self._inputs_by_map, strict=True)):
            jacobian[index] = self._compute_copy_histogram(matrix, inputs)
        collage_histogram = probabilities @ jacobian[:, -1]
        residuals, residual_derivatives = self._grid.compute_residuals(collage_histogram)

        # The collage's derivative in log p_j is p_j (copy_j − collage).
        jacobian[:, -1] -= collage_histogram
        jacobian *= (probabilities[:, None, None] * residual_derivatives).astype(np.float32)
        return QuadraticModel.from_residuals(residuals[None].astype(np.float32), jacobian.reshape(1, system.size, -1))

    def estimate_seconds(self, systems: FloatArray) -> float:
        """Return the nominal seconds of one descent step. The coefficients are empirical."""
        node_update_count = sum(inputs.shape[1] for inputs in self._inputs_by_map) * 2**self._grid.dim
        parameter_count = systems.size
        binning_cost = node_update_count * (20 + 2 * systems.shape[-1])
        hessian_cost = self._grid.node_count * parameter_count * (5 + parameter_count / 50)
        return 1e-9 * (binning_cost + hessian_cost)

    def _compute_copy_histogram(self, matrix: FloatArray, inputs: FloatArray) -> FloatArray:
        """Return the derivatives of the histogram of `matrix @ inputs` in each entry of `matrix`, then the histogram.

        The result has the shape `(matrix.size + 1, node_count)`.
        """
        grid = self._grid
        nodes, axis_weights = grid.find_nodes(matrix @ inputs)
        axis_weight_derivative = np.array([[-1.0], [1.0]]) / grid.spacing

        rows = []
        for axis in range(grid.dim):
            factors = [*axis_weights[:axis], axis_weight_derivative, *axis_weights[axis + 1 :]]
            corner_derivatives = _multiply_axis_weights(factors)
            rows += [corner_derivatives * input_coordinates for input_coordinates in inputs]
        rows.append(_multiply_axis_weights(axis_weights))
        return np.array([np.bincount(nodes, row.ravel(), grid.node_count) for row in rows]) / inputs.shape[1]


def _multiply_axis_weights(axis_weights: list[FloatArray]) -> FloatArray:
    """Return the weights of all corners, of shape `(2**dim, point_count)`, as outer products of those of the axes."""
    corner_weights = axis_weights[0]
    for weights in axis_weights[1:]:
        corner_weights = corner_weights[:, None] * weights
        corner_weights = corner_weights.reshape(-1, corner_weights.shape[-1])
    return corner_weights
