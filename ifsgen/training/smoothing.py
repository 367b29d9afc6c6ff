"""Gaussian smoothing of the clusters that components are trained on, so that no row can be memorized.

The *leverage* of a row in a cluster of `n` rows is `(1 + d²) / n`, where `d` is its Mahalanobis distance from the
cluster's mean. It ranges from `1/n` to 1, where the row alone determines one direction of the cluster. With the *noise
ratio* `h = min(leverage², MAX_NOISE_RATIO)` and the offset `u = row − mean`, the row is replaced by the Gaussian

    mean + √(1 − h²) u + h · noise,    where E‖noise‖² = ‖u‖².

This preserves the cluster's total variance, and hardly changes the rows of a large cluster. The noise is of two kinds:

- *Cluster noise* has a covariance proportional to the cluster's. Most rows get this.
- *Outlier noise* is `|u| ⊙ g` for a standard Gaussian `g`, so it is independent in every coordinate. An outlier
  dominates its cluster's covariance, so cluster noise would only move it along the line through itself. Outlier noise
  is damped in the directions in which the surrounding data has almost no variance.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ifsgen.neighbors import find_nearest_neighbors
from ifsgen.training.moments import Moments, compute_matrix_power, compute_moments, decompose_covariance, stack_moments

# A cluster of at most this many rows has no meaningful covariance, so its rows are smoothed toward their neighbors.
MAX_SMALL_CLUSTER_SIZE = 3
# At this ratio a row keeps about half of its squared offset, so the tails of the data keep their directions.
MAX_NOISE_RATIO = 0.7
# A direction with less than this fraction of the typical variance is degenerate. It contributes little to a row's
# leverage, and outlier noise is damped in it.
DEGENERATE_VARIANCE_RATIO = 0.01
# The number of neighbors, per dimension, from which the covariance around a cluster is estimated.
NEIGHBORS_PER_DIMENSION = 4
# A row is an outlier if it exceeds both this leverage and this multiple of the median `‖u‖` in its cluster.
OUTLIER_LEVERAGE = 0.5
OUTLIER_NORM_RATIO = 2


class SmoothedClusters(NamedTuple):
    """One Gaussian for each row of the data, with the rows sorted by cluster.

    Row `i` of cluster `k` is the distribution of `row_means[i] + (noise_stds[i] ⊙ g) @ noise_maps[k]`, where `g` is a
    standard Gaussian vector of size `2 · dim`. Its first half is for cluster noise, and its second for outlier noise.
    """

    sizes: Tensor  # (cluster_count,): the number of rows in each cluster.
    row_means: Tensor  # (row_count, dim)
    noise_stds: Tensor  # (row_count, 2 · dim)
    noise_maps: Tensor  # (cluster_count, 2 · dim, dim)

    def compute_moments(self) -> Moments:
        """Compute the moments of each smoothed cluster, with the batch shape `(cluster_count,)`."""
        sizes = self.sizes.tolist()
        means, covariances = stack_moments([compute_moments(row_means) for row_means in self.row_means.split(sizes)])

        noise_maps = self.noise_maps.double()
        variances = torch.stack([stds.square().sum(0) / max(1, len(stds)) for stds in self.noise_stds.split(sizes)])
        return Moments(means, covariances + noise_maps.mT @ (variances[:, :, None] * noise_maps))


class _SmoothedRows(NamedTuple):
    """The Gaussians of the rows of one cluster. Each field has the shape `(cluster_size, dim)`."""

    means: Tensor
    cluster_noise_stds: Tensor
    outlier_noise_stds: Tensor


def smooth_clusters(data: Tensor, assignments: Tensor, cluster_count: int) -> SmoothedClusters:
    """Group the rows of `data` by cluster, and replace each row by a Gaussian.

    Args:
        data: Of shape `(row_count, dim)`.
        assignments: The cluster index of each row, of shape `(row_count,)`.
        cluster_count: The number of clusters, including empty ones.
    """
    sizes = assignments.bincount(minlength=cluster_count)
    clusters = data.index_select(0, assignments.argsort(stable=True)).split(sizes.tolist())

    row_means = []
    noise_stds = []
    noise_maps = []
    for cluster_index, rows in enumerate(clusters):
        mean, covariance = compute_moments(rows)
        if len(rows) <= MAX_SMALL_CLUSTER_SIZE:
            smoothed = _smooth_toward_neighbors(rows, data)
        else:
            smoothed = _smooth_by_leverage(rows, mean, covariance)

        cluster_noise_map = compute_matrix_power(covariance / (covariance.trace() + 1e-300), 0.5)
        if smoothed.outlier_noise_stds.any():
            outlier_noise_map = _compute_damping_map(mean, data[assignments != cluster_index])
        else:
            outlier_noise_map = cluster_noise_map  # A placeholder: it only multiplies zeros.

        row_means.append(smoothed.means)
        noise_stds.append(torch.cat([smoothed.cluster_noise_stds, smoothed.outlier_noise_stds], 1))
        noise_maps.append(torch.cat([cluster_noise_map, outlier_noise_map]))

    return SmoothedClusters(
        sizes=sizes,
        row_means=torch.cat(row_means).to(data),
        noise_stds=torch.cat(noise_stds).to(data),
        noise_maps=torch.stack(noise_maps).to(data),
    )


def _smooth_by_leverage(rows: Tensor, mean: Tensor, covariance: Tensor) -> _SmoothedRows:
    """Apply the formula in the module's docstring to the `rows` of a cluster with this `mean` and `covariance`."""
    offsets = rows - mean
    norms = offsets.norm(dim=1, keepdim=True)

    ridge = torch.full_like(mean[0], DEGENERATE_VARIANCE_RATIO) * covariance.diagonal().mean() + 1e-300
    squared_mahalanobis = (torch.linalg.solve(covariance + ridge.diag(), offsets.T).T * offsets).sum(1)
    leverages = ((1 + squared_mahalanobis) / len(rows))[:, None]

    noise_ratios = (leverages**2).clamp(max=MAX_NOISE_RATIO)
    is_outlier = (leverages > OUTLIER_LEVERAGE) & (norms > OUTLIER_NORM_RATIO * norms.median())
    scaled_offsets = (1 - noise_ratios**2).sqrt() * offsets

    return _SmoothedRows(
        means=mean + scaled_offsets - scaled_offsets.mean(0),  # The subtraction preserves the cluster's mean.
        cluster_noise_stds=(noise_ratios * norms * ~is_outlier).expand_as(rows),
        outlier_noise_stds=noise_ratios * offsets.abs() * is_outlier,
    )


def _smooth_toward_neighbors(rows: Tensor, data: Tensor) -> _SmoothedRows:
    """Smooth each row as an outlier with `h = MAX_NOISE_RATIO`, using its offsets from its neighbors in `data`."""
    # The nearest row is the row itself. Among the others, at least one is outside its small cluster.
    neighbors = _find_nearest_rows(rows, data, MAX_SMALL_CLUSTER_SIZE + 1)[:, 1:]
    offsets = rows[:, None] - neighbors
    means = rows - (1 - (1 - MAX_NOISE_RATIO**2) ** 0.5) * offsets.mean(1)
    return _SmoothedRows(
        means=means,
        cluster_noise_stds=torch.zeros_like(means),
        outlier_noise_stds=MAX_NOISE_RATIO * offsets.square().mean(1).sqrt(),
    )


def _compute_damping_map(cluster_mean: Tensor, other_rows: Tensor) -> Tensor:
    """Compute the matrix that scales down the degenerate directions of the `other_rows` nearest to `cluster_mean`."""
    neighbor_count = NEIGHBORS_PER_DIMENSION * (other_rows.shape[1] + 1)
    neighbors = _find_nearest_rows(cluster_mean, other_rows, neighbor_count)[0]
    variances, axes = decompose_covariance(compute_moments(neighbors).covariance)
    gains = (variances / (DEGENERATE_VARIANCE_RATIO * variances.quantile(0.5))).clamp(max=1).sqrt()
    return (axes * gains) @ axes.T


def _find_nearest_rows(queries: Tensor, data: Tensor, neighbor_count: int) -> Tensor:
    """Return the rows of `data` nearest to each query, in float64, of shape `(query_count, neighbor_count, dim)`."""
    return data[find_nearest_neighbors(queries, data, neighbor_count, exact=True).indices].double()
