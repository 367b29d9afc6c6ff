"""Clustering by a Gaussian mixture, which assigns each row of the data to one mixture component of a block.

All tensors in this module are on the CPU.
"""

import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from ifsgen.neighbors import find_nearest_centers
from ifsgen.training.moments import Moments, compute_moments, stack_moments

# The iterations use at most this many rows, which bounds their time. The last assignment covers every row.
MAX_FIT_ROW_COUNT = 100_000
# The number of rows per cluster among which k-means++ selects the initial means.
SEEDING_ROWS_PER_CLUSTER = 40
# The clusters only initialize training, so a few iterations suffice.
KMEANS_ITERATION_COUNT = 6
EM_ITERATION_COUNT = 8
# Above this dimension, EM with full covariances would take longer than training, so only k-means runs.
MAX_EM_DIMENSION = 64
# The number of rows whose densities are computed at once, so that they fit in the CPU cache.
ROWS_PER_CHUNK = 1024

# Distances and densities are differences of squares, which lose precision in float32. So float64 is used if the rows
# have at most this dimension, where clusters can be very narrow, or if a coordinate exceeds this magnitude.
MAX_FLOAT64_DIMENSION = 8
MAX_FLOAT32_COORDINATE = 100

# The ridge on a cluster's covariance is this fraction of its mean variance, plus a floor that depends on the precision.
RELATIVE_RIDGE = 0.02
FLOAT64_RIDGE = 1e-12
FLOAT32_RIDGE = 1e-4
# The log-weight of an empty cluster. It is finite, because it is a coefficient in a matrix product.
MIN_LOG_WEIGHT = -1e4
# The floor on a log-density relative to the row's largest. It prevents float32 denormals, which are slow.
MIN_RELATIVE_LOG_DENSITY = -40


def cluster_rows(rows: Tensor, cluster_count: int, generator: torch.Generator, seconds: float | None = None) -> Tensor:
    """Cluster `rows` by k-means, followed by stochastic EM for a Gaussian mixture with full covariances.

    Stochastic EM samples each row's cluster from its posterior probabilities, instead of weighting the row by them.

    Args:
        rows: Shuffled rows, of shape `(row_count, dim)`.
        cluster_count: The number of clusters. Some may be empty.
        generator: A CPU generator.
        seconds: The time after which the remaining iterations are skipped, if any.

    Returns:
        The cluster index of each row, of shape `(row_count,)`.
    """
    start_time = time.perf_counter()

    def has_time_left() -> bool:
        return seconds is None or time.perf_counter() - start_time < seconds

    rows = _cast_to_sufficient_precision(rows)
    subsample = rows[:MAX_FIT_ROW_COUNT]

    means = _select_initial_means(rows, cluster_count, generator)
    for _ in range(KMEANS_ITERATION_COUNT):
        if has_time_left():
            means = _update_means(subsample, means)
    assignments = find_nearest_centers(rows, means)
    if rows.shape[1] > MAX_EM_DIMENSION:
        return assignments

    assigned_rows = rows  # The rows that `assignments` refers to.
    for iteration in range(EM_ITERATION_COUNT):
        is_last_iteration = iteration == EM_ITERATION_COUNT - 1
        # Even after the time limit, the last iteration has to run if only the subsample is assigned.
        if has_time_left() or (is_last_iteration and len(assigned_rows) < len(rows)):
            moments, sizes = _compute_cluster_moments(assigned_rows, assignments, cluster_count)
            assigned_rows = rows if is_last_iteration else subsample
            assignments = _sample_assignments(assigned_rows, moments, sizes, generator)
    return assignments


def assign_to_mixture(rows: Tensor, moments: Moments, weights: Tensor, generator: torch.Generator) -> Tensor:
    """Assign `rows` to the components of a given Gaussian mixture, by the same rule as `cluster_rows`.

    Args:
        rows: Of shape `(row_count, dim)`.
        moments: The moments of the components, with the batch shape `(component_count,)`.
        weights: The unnormalized probabilities of the components, of shape `(component_count,)`.
        generator: A CPU generator.

    Returns:
        The component index of each row, of shape `(row_count,)`.
    """
    rows = _cast_to_sufficient_precision(rows)
    if rows.shape[1] > MAX_EM_DIMENSION:
        return find_nearest_centers(rows, moments.mean[:, 0])
    return _sample_assignments(rows, moments, weights, generator)


def allocate_components_to_labels(row_labels: Tensor, component_count: int) -> Tensor:
    """Divide the components among the class labels in proportion to their row counts, with at least one for each.

    This is the Sainte-Laguë method: each further component goes to the label with the largest quotient
    `rows / (components + 0.5)`.

    Args:
        row_labels: The label index of each row, of shape `(row_count,)`.
        component_count: At least the number of distinct labels.

    Returns:
        The label index of each component, in ascending order, of shape `(component_count,)`.
    """
    labels, row_counts = row_labels.unique(return_counts=True)
    component_counts = torch.ones_like(row_counts)
    for _ in range(component_count - len(labels)):
        component_counts[(row_counts / (component_counts + 0.5)).argmax()] += 1
    return labels.repeat_interleave(component_counts)


def assign_within_labels(
    row_labels: Tensor, component_labels: Tensor, assign_rows: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Assign each row to one of the components that have its class label.

    Args:
        row_labels: The label index of each row, of shape `(row_count,)`.
        component_labels: The label index of each component, of shape `(component_count,)`.
        assign_rows: Called once per label, as `assign_rows(row_indices, component_indices)`. For each of those rows,
            it returns a position in `component_indices`.

    Returns:
        The component index of each row, of shape `(row_count,)`.
    """
    assignments = torch.empty_like(row_labels)
    for label in row_labels.unique():
        row_indices = (row_labels == label).nonzero()[:, 0]
        component_indices = (component_labels == label).nonzero()[:, 0]
        assignments[row_indices] = component_indices[assign_rows(row_indices, component_indices)]
    return assignments


def _cast_to_sufficient_precision(rows: Tensor) -> Tensor:
    if rows.shape[1] <= MAX_FLOAT64_DIMENSION or rows.abs().max() > MAX_FLOAT32_COORDINATE:
        return rows.double()
    return rows


def _select_initial_means(rows: Tensor, cluster_count: int, generator: torch.Generator) -> Tensor:
    """Run k-means++ on a subsample plus the rows of largest norm, so that outliers can get their own clusters."""
    farthest_indices = rows.square().sum(1).topk(min(len(rows), cluster_count)).indices
    candidates = torch.cat([rows[: SEEDING_ROWS_PER_CLUSTER * cluster_count], rows[farthest_indices]]).double()

    means = [candidates[0]]
    squared_distances = (candidates - means[0]).square().sum(1)  # From each candidate to its nearest mean.
    for uniform in torch.rand(cluster_count - 1, generator=generator, dtype=torch.float64):
        cumulative = squared_distances.cumsum(0)
        means.append(candidates[torch.searchsorted(cumulative, uniform * cumulative[-1])])
        squared_distances = torch.minimum(squared_distances, (candidates - means[-1]).square().sum(1))
    return torch.stack(means)


def _update_means(rows: Tensor, means: Tensor) -> Tensor:
    """Apply one iteration of Lloyd's algorithm. An empty cluster keeps its mean."""
    assignments = find_nearest_centers(rows, means)
    sizes = assignments.bincount(minlength=len(means))[:, None]
    sums = torch.zeros_like(means).index_add_(0, assignments, rows.double())
    return torch.where(sizes > 0, sums / sizes, means)


def _compute_cluster_moments(rows: Tensor, assignments: Tensor, cluster_count: int) -> tuple[Moments, Tensor]:
    """Return the moments and the row count of each cluster. This is the M-step of EM."""
    sizes = assignments.bincount(minlength=cluster_count)
    clusters = rows.index_select(0, assignments.short().argsort(stable=True)).split(sizes.tolist())
    return stack_moments([compute_moments(cluster) for cluster in clusters]), sizes


def _sample_assignments(rows: Tensor, moments: Moments, weights: Tensor, generator: torch.Generator) -> Tensor:
    """Sample the cluster of each row from its posterior probabilities. This is the E-step of stochastic EM."""
    chunk_assignments = []
    for log_densities in _iter_log_densities(rows, moments, weights):
        log_densities -= log_densities.amax(1, keepdim=True)
        cumulative = log_densities.float().clamp_(min=MIN_RELATIVE_LOG_DENSITY).exp_().cumsum_(1)
        thresholds = torch.rand(len(cumulative), 1, generator=generator) * cumulative[:, -1:]
        chunk_assignments.append(torch.searchsorted(cumulative, thresholds)[:, 0])
    return torch.cat(chunk_assignments)


def _iter_log_densities(rows: Tensor, moments: Moments, weights: Tensor) -> Iterator[Tensor]:
    """Yield `log(weights[k] N(row; mean_k, covariance_k))`, up to a constant, in chunks of shape `(rows, clusters)`.

    Each log-density is a quadratic form in `(row, 1)`. So one matrix product, of the rows' pairwise coordinate
    products with the forms' coefficients, evaluates all clusters.
    """
    dim = rows.shape[1]
    mean_variances = moments.covariance.diagonal(dim1=1, dim2=2).mean(1)
    ridges = RELATIVE_RIDGE * mean_variances + (FLOAT64_RIDGE if rows.dtype == torch.float64 else FLOAT32_RIDGE)
    covariances = moments.covariance + ridges[:, None, None] * torch.eye(dim)

    # `centering[k]` maps the column vector (row, 1) to row − mean_k.
    centering = torch.cat([torch.eye(dim).expand_as(covariances), -moments.mean.mT], 2)
    quadratic_forms = -0.5 * centering.mT @ torch.linalg.solve(covariances, centering)
    quadratic_forms[:, -1, -1] += weights.log().clamp(min=MIN_LOG_WEIGHT) - 0.5 * covariances.logdet()

    # The forms are symmetric, so use the upper triangle and double its off-diagonal entries.
    i, j = torch.triu_indices(dim + 1, dim + 1)
    coefficients = (quadratic_forms[:, i, j] * (2 - (i == j).double())).to(rows)

    for chunk in rows.split(ROWS_PER_CHUNK):
        coordinates = F.pad(chunk, (0, 1), value=1).T.contiguous()
        coordinate_products = coordinates.index_select(0, i).mul_(coordinates.index_select(0, j))
        yield coordinate_products.T @ coefficients.T
