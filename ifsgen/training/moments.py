"""Means and covariances, and the affine maps that transform one pair of them into another."""

from typing import NamedTuple

import torch
from torch import Tensor

from ifsgen.runtime.devices import get_chunk_size

# The number of values that `compute_moments` converts to float64 at once, so that they fit in the CPU cache.
CHUNK_ELEMENT_COUNT = 2**20
MIN_ROWS_PER_CHUNK = 256
# The floors on a covariance's eigenvalues that make it invertible: relative to the largest one, and absolute.
MIN_RELATIVE_VARIANCE = 1e-10
MIN_VARIANCE = 1e-14


class Moments(NamedTuple):
    """The mean and the covariance of one distribution or of a batch of distributions, in float64."""

    mean: Tensor  # (..., 1, dim)
    covariance: Tensor  # (..., dim, dim)

    def to_cpu(self) -> "Moments":
        return Moments(self.mean.cpu(), self.covariance.cpu())


def compute_moments(rows: Tensor) -> Moments:
    """Compute the mean and the biased covariance of `rows`, of shape `(..., row_count, dim)`.

    Both are zero if there are no rows.
    """
    row_count = max(1, rows.shape[-2])
    mean = rows.sum(-2, keepdim=True, dtype=torch.float64) / row_count

    rows_per_chunk = max(MIN_ROWS_PER_CHUNK, get_chunk_size(CHUNK_ELEMENT_COUNT, rows.device) // rows.shape[-1])
    centered_chunks = (chunk - mean for chunk in rows.split(rows_per_chunk, -2))
    scatter_matrix = sum(chunk.mT @ chunk for chunk in centered_chunks)
    assert isinstance(scatter_matrix, Tensor)
    return Moments(mean, scatter_matrix / row_count)


def stack_moments(moments: list[Moments]) -> Moments:
    """Stack `moments` along a new leading batch axis."""
    means, covariances = zip(*moments, strict=True)
    return Moments(torch.stack(means), torch.stack(covariances))


def decompose_covariance(covariance: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the eigendecomposition of `covariance`, with the eigenvalues clamped to be positive.

    Args:
        covariance: Of shape `(..., dim, dim)`.

    Returns:
        The ascending eigenvalues, of shape `(..., 1, dim)`, and the eigenvectors as the columns of `(..., dim, dim)`.
    """
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance)
    eigenvalues = eigenvalues.maximum(MIN_RELATIVE_VARIANCE * eigenvalues[..., -1:]).clamp(min=MIN_VARIANCE)
    return eigenvalues[..., None, :], eigenvectors


def compute_matrix_power(covariance: Tensor, exponent: float) -> Tensor:
    """Raise `covariance`, of shape `(..., dim, dim)`, to a real power, such as 0.5 for its symmetric square root."""
    eigenvalues, eigenvectors = decompose_covariance(covariance)
    return (eigenvectors * eigenvalues**exponent) @ eigenvectors.mT


def compute_moment_matching_map(source: Moments, target: Moments) -> tuple[Tensor, Tensor]:
    """Compute an affine map `x → x @ matrix + shift` that transforms the moments `source` into `target`.

    Returns:
        `matrix = Σ_source^(−½) Σ_target^(½)`, of shape `(..., dim, dim)`, and `shift`, of shape `(..., 1, dim)`.
    """
    matrix = compute_matrix_power(source.covariance, -0.5) @ compute_matrix_power(target.covariance, 0.5)
    return matrix, target.mean - source.mean @ matrix
