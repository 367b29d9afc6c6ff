"""The kernel distance (MMD) between the data distribution and the model's. It converges like `1/√n` in any dimension.

The kernel is `exp(−‖x − y‖² / 2s²)`, with the feature map `φ`. Each held-out row `X_i` gets its own samples `Y_ij`, so
the differences `Z_i = φ(X_i) − mean_j φ(Y_ij)` are independent, and the distance is `‖E Z‖`. Both upper bounds are
computed from the Gram matrix `G` of the `Z_i`. `docs/bounds.md` derives them.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ifsgen.evaluation.bounds.confidence import compute_bernstein_margin, compute_convex_quantile
from ifsgen.runtime.devices import get_chunk_size

# The largest possible distance, and the largest possible norm of a `Z_i`.
MAX_DISTANCE = 2**0.5
# The rows of one Gram matrix. More rows are split into more groups, so the cost is linear in the row count.
MAX_GROUP_SIZE = 6000
# The training rows that determine the kernel's scale.
MAX_PILOT_ROWS = 1000
# Kernel values are clamped at 2 to this power, because arithmetic on denormal numbers is slow.
MIN_EXPONENT = -60.0
# Up to this squared norm, in units of the scale, float32 computes an exponent to within about 1e-5.
MAX_FLOAT32_SQUARED_NORM = 200.0
# The kernel values that are in memory at once on a CPU.
ELEMENTS_PER_CHUNK = 2**18
# For larger matrices, a block Krylov method is faster than a full eigendecomposition.
MAX_EXACT_EIGENVALUE_SIZE = 200
KRYLOV_BLOCK_SIZE = 16
KRYLOV_BLOCK_COUNT = 6


class MmdBounds(NamedTuple):
    """The kernel distance between two distributions, from samples of both.

    Attributes:
        estimate: The square root of the unbiased estimate of the squared distance.
        asymptotic: An upper bound whose confidence level is proved in the limit of many rows.
        finite_sample: An upper bound whose confidence level is proved for any number of rows.
        floor: The value of `asymptotic` for an estimate of 0, which is the best that this many rows can show.
    """

    estimate: float
    asymptotic: float
    finite_sample: float
    floor: float


class GramStatistics(NamedTuple):
    """The statistics of an `n × n` Gram matrix `G` that the bounds need.

    Attributes:
        mean_norm: The norm of the mean of the `Z_i`.
        eigenvalue_bound: An upper bound on `λ_max(G) / n`.
        off_diagonal_mean: The mean of `G` off its diagonal, which is unbiased for the squared distance.
        max_variance: The largest variance of the `Z_i` along any direction.
        centered_mean_square: The mean square of the centered `G` off its diagonal.
    """

    mean_norm: float
    eigenvalue_bound: float
    off_diagonal_mean: float
    max_variance: float
    centered_mean_square: float


class _Factors(NamedTuple):
    """Two representations of points such that `log₂ k(x, y) = left(x) · right(y)`."""

    left: Tensor
    right: Tensor


class GaussianKernel:
    """A Gaussian kernel fitted to the training rows `train`, of shape `(row_count, dim)`.

    Attributes:
        scale: The bandwidth `s`: a third of the median distance between distinct training rows.
        root_mean_square: The root mean square of the kernel over pairs of training rows.
        center: The coordinate-wise median, which is subtracted from all points to reduce rounding errors.
    """

    def __init__(self, train: Tensor) -> None:
        pilot_rows = train[:MAX_PILOT_ROWS].double()
        distances = torch.pdist(pilot_rows)
        self.center = pilot_rows.median(0).values
        self.scale = float(distances[distances > 0].median()) / 3 if distances.any() else 1.0
        self.root_mean_square = float((distances / self.scale).square().neg().exp().mean().sqrt())

    def compute_bounds(self, rows: Tensor, samples: Tensor, alpha: float) -> MmdBounds:
        """Bound the distance between the distributions of `rows` and `samples`.

        Args:
            rows: Independent held-out rows, of shape `(row_count, dim)`.
            samples: The samples of each row, of shape `(row_count, samples_per_row, dim)`. Samples of different rows
                must be independent.
            alpha: The significance level of each of the two bounds.
        """
        row_groups = _split_into_groups(rows)
        group_count, group_size = row_groups.shape[:2]
        row_count = group_count * group_size
        group_statistics = [
            compute_gram_statistics(self.compute_gram_matrix(group_rows, group_samples))
            for group_rows, group_samples in zip(row_groups, _split_into_groups(samples), strict=True)
        ]
        statistics = GramStatistics(*np.mean(group_statistics, axis=0).tolist())

        prior_eigenvalue = self.root_mean_square + 1 / group_size
        margin = compute_bernstein_margin(statistics.eigenvalue_bound, prior_eigenvalue, MAX_DISTANCE, row_count, alpha)
        squared_estimate = max(0.0, statistics.off_diagonal_mean)
        return MmdBounds(
            estimate=squared_estimate**0.5,
            asymptotic=_compute_asymptotic_bound(squared_estimate, statistics, row_count, group_size, alpha),
            finite_sample=min(MAX_DISTANCE, statistics.mean_norm + margin),
            floor=_compute_asymptotic_bound(0, statistics, row_count, group_size, alpha),
        )

    def compute_gram_matrix(self, rows: Tensor, samples: Tensor) -> Tensor:
        """Return `G`, of shape `(row_count, row_count)`. The arguments are those of `compute_bounds`."""
        # Each `Z_i` is a weighted sum over `term_count` points: the row, followed by its samples.
        [factors] = self._factorize(torch.cat([rows[:, None], samples], 1))
        row_count, term_count = factors.left.shape[:2]
        weights = factors.left.new_full((term_count,), -1 / (term_count - 1))
        weights[0] = 1

        tile_size = max(1, math.isqrt(get_chunk_size(ELEMENTS_PER_CHUNK, rows.device)) // term_count)
        slices = [slice(start, start + tile_size) for start in range(0, row_count, tile_size)]
        # Within a tile, points are ordered by their term, so that both weighted sums read contiguous memory.
        left_tiles = [factors.left[indices].transpose(0, 1).flatten(0, 1) for indices in slices]
        right_tiles = [factors.right[indices].transpose(0, 1).flatten(0, 1) for indices in slices]

        gram = factors.left.new_empty(row_count, row_count)
        for tile_index, (row_slice, left) in enumerate(zip(slices, left_tiles, strict=True)):
            for column_slice, right in zip(slices[tile_index:], right_tiles[tile_index:], strict=True):
                summed_over_left = weights @ _evaluate_kernel(left, right).view(term_count, -1)
                tile = weights @ summed_over_left.view(-1, term_count, len(right) // term_count)
                gram[row_slice, column_slice] = tile
                gram[column_slice, row_slice] = tile.T
        return gram

    def compute_mean_within(self, rows: Tensor) -> float:
        """Return the mean of the kernel over pairs of different `rows` that are in the same group."""
        row_count = len(rows)
        if row_count > MAX_GROUP_SIZE:
            return float(np.mean([self.compute_mean_within(group) for group in _split_into_groups(rows)]))
        return (self._sum_over_pairs(rows, rows) - row_count) / max(1, row_count * (row_count - 1))

    def estimate_distance(self, rows: Tensor, other_rows: Tensor, mean_within_rows: float) -> float:
        """Estimate the distance as the square root of the unbiased estimate of its square.

        Args:
            rows: Samples of one distribution, of shape `(row_count, dim)`.
            other_rows: Samples of the other, of shape `(other_count, dim)`.
            mean_within_rows: `compute_mean_within(rows)`, which callers reuse across comparisons.
        """
        mean_across = self._sum_over_pairs(rows, other_rows) / (len(rows) * len(other_rows))
        return math.sqrt(max(0.0, mean_within_rows + self.compute_mean_within(other_rows) - 2 * mean_across))

    def estimate_distance_to_gaussian(self, rows: Tensor, mean: Tensor, root: Tensor, mean_within_rows: float) -> float:
        """Estimate the distance to `N(mean, rootᵀ root)`, using closed forms for the Gaussian's expectations.

        Args:
            rows: Samples of shape `(row_count, dim)`.
            mean: The Gaussian's mean, of shape `(dim,)`.
            root: Orthogonal rows, of shape `(rank, dim)`. With a rank of 0, the Gaussian is a single point.
            mean_within_rows: `compute_mean_within(rows)`.
        """
        root = root.double() / self.scale
        offsets = (_split_into_groups(rows).flatten(0, 1).double() - mean) / self.scale
        variances = root.square().sum(1)

        squared_distances = offsets.square().sum(1) - ((offsets @ root.T).square() / (1 + variances)).sum(1)
        mean_across = (-(variances.log1p().sum() + squared_distances) / 2).exp().mean()
        mean_within_gaussian = (-(2 * variances).log1p().sum() / 2).exp()
        return math.sqrt(max(0.0, mean_within_rows + float(mean_within_gaussian - 2 * mean_across)))

    def _sum_over_pairs(self, rows: Tensor, other_rows: Tensor) -> float:
        factors, other_factors = self._factorize(rows, other_rows)
        chunk_size = max(1, get_chunk_size(ELEMENTS_PER_CHUNK, rows.device) // len(other_rows))
        chunks = factors.left.split(chunk_size)
        return float(sum(_evaluate_kernel(chunk, other_factors.right).sum().double() for chunk in chunks))

    def _factorize(self, *point_sets: Tensor) -> list[_Factors]:
        """Return the factors of each point set, in a common dtype that is precise enough for all of them."""
        inverse_scale = math.log2(math.e) ** 0.5 / self.scale
        scaled_sets = [(points.double() - self.center) * inverse_scale for points in point_sets]
        squared_norms = [points.square().sum(-1, keepdim=True) for points in scaled_sets]

        # A GPU may be configured to round float32 products to TF32, which would leave the exponents two correct digits.
        max_squared_norm = max(float(norms.max()) for norms in squared_norms)
        needs_float64 = point_sets[0].is_cuda or max_squared_norm >= MAX_FLOAT32_SQUARED_NORM
        dtype = torch.float64 if needs_float64 else torch.float32

        # −‖x − y‖² / 2 = (x, −‖x‖² / 2, 1) · (y, 1, −‖y‖² / 2)
        factors = []
        for points, norms in zip(scaled_sets, squared_norms, strict=True):
            ones = torch.ones_like(norms)
            left = torch.cat([points, -norms / 2, ones], -1)
            right = torch.cat([points, ones, -norms / 2], -1)
            factors.append(_Factors(left.to(dtype), right.to(dtype)))
        return factors


def compute_gram_statistics(gram: Tensor) -> GramStatistics:
    """Summarize the Gram matrix `gram`, which is centered in place to save memory."""
    size = len(gram)
    diagonal = gram.diagonal().double().clone()
    row_means = gram.mean(1)
    mean = float(row_means.double().mean())

    # An iterative method would approach the largest eigenvalue from below. The Frobenius norm is an upper bound.
    eigenvalue_bound = min(_sum_squares(gram) ** 0.5, _sum_off_diagonal_squares(gram) ** 0.5 + float(diagonal.max()))

    centered = gram.sub_(row_means).sub_(row_means[:, None] - mean)
    return GramStatistics(
        mean_norm=max(0.0, mean) ** 0.5,
        eigenvalue_bound=eigenvalue_bound / size,
        off_diagonal_mean=(size * mean - float(diagonal.mean())) / (size - 1),
        max_variance=_estimate_largest_eigenvalue(centered) / (size - 1),
        centered_mean_square=_sum_off_diagonal_squares(centered) / (size * (size - 1)),
    )


def _compute_asymptotic_bound(
    squared_estimate: float, statistics: GramStatistics, row_count: int, group_size: int, alpha: float
) -> float:
    """Return the largest distance `d` that is consistent with `squared_estimate` at the level `alpha`.

    The estimate may fall below `d²` by `z` standard deviations, and `z²` times its variance is at most
    `slope · d² + intercept`. So `d²` solves `(d² − squared_estimate)² = slope · d² + intercept`.
    """
    z_squared = compute_convex_quantile(alpha) ** 2
    slope = 4 * z_squared * statistics.max_variance / row_count
    intercept = 2 * z_squared * statistics.centered_mean_square / (row_count * (group_size - 1))
    squared_bound = squared_estimate + slope / 2 + math.sqrt(slope * slope / 4 + slope * squared_estimate + intercept)

    # This allows for events that are too rare to occur in any row.
    rare_event_margin = -MAX_DISTANCE * math.log(alpha) / row_count
    return min(MAX_DISTANCE, math.sqrt(squared_bound) + rare_event_margin)


def _split_into_groups(rows: Tensor) -> Tensor:
    """Split `rows` into equal groups of at most `MAX_GROUP_SIZE` along a new first axis, dropping any remainder."""
    group_count = math.ceil(len(rows) / MAX_GROUP_SIZE)
    return rows[: len(rows) - len(rows) % group_count].unflatten(0, (group_count, -1))


def _evaluate_kernel(left: Tensor, right: Tensor) -> Tensor:
    return (left @ right.T).clamp_(MIN_EXPONENT, 0).exp2_()


def _sum_squares(matrix: Tensor) -> float:
    return float(torch.linalg.vector_norm(matrix, dim=1).double().square().sum())


def _sum_off_diagonal_squares(matrix: Tensor) -> float:
    return max(0.0, _sum_squares(matrix) - float(matrix.diagonal().double().square().sum()))


def _estimate_largest_eigenvalue(matrix: Tensor) -> float:
    """Return the largest eigenvalue of a positive semidefinite matrix, which is exact if the matrix is small."""
    if len(matrix) > MAX_EXACT_EIGENVALUE_SIZE:
        matrix = _project_onto_krylov_space(matrix)
    return max(0.0, float(torch.linalg.eigvalsh(matrix.double())[-1]))


def _project_onto_krylov_space(matrix: Tensor) -> Tensor:
    """Return `Qᵀ matrix Q`, where `Q` is an orthonormal basis of a block Krylov space with a fixed random start."""
    start = torch.randn(len(matrix), KRYLOV_BLOCK_SIZE, generator=torch.Generator().manual_seed(0)).to(matrix)
    basis = torch.linalg.qr(start).Q
    products = [matrix @ basis]
    for _ in range(KRYLOV_BLOCK_COUNT - 1):
        next_block = torch.linalg.qr(torch.cat([basis, products[-1]], 1)).Q[:, -KRYLOV_BLOCK_SIZE:]
        basis = torch.cat([basis, next_block], 1)
        products.append(matrix @ basis[:, -KRYLOV_BLOCK_SIZE:])
    return basis.T @ torch.cat(products, 1)
