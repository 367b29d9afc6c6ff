"""Exact, differentiable matrix norms, and related linear algebra."""

import torch
from torch import Tensor

# The floor under a square root. It keeps the gradient finite at a zero matrix, and can only increase a bound.
MIN_SQUARED_NORM = 1e-30


def compute_spectral_norm(matrices: Tensor) -> Tensor:
    """Compute the largest singular value of each matrix, from the eigenvalues of its smaller Gram matrix.

    Args:
        matrices: Of shape `(..., row_count, column_count)`. The result has the shape `(...)`.
    """
    is_wide = matrices.shape[-2] <= matrices.shape[-1]
    gram = matrices @ matrices.mT if is_wide else matrices.mT @ matrices
    return torch.linalg.eigvalsh(gram)[..., -1].clamp(min=MIN_SQUARED_NORM).sqrt()


def compute_weighted_gram(matrices: Tensor, weights: Tensor) -> Tensor:
    """Compute `Σ_k weights[k] M_k M_kᵀ`, of shape `(row_count, row_count)`.

    Args:
        matrices: The `M_k`, of shape `(count, row_count, column_count)`.
        weights: Of shape `(count,)`.
    """
    rows_first = matrices.transpose(0, 1)
    return (rows_first * weights[:, None]).flatten(1) @ rows_first.flatten(1).T


def compute_rms_gain(matrices: Tensor, weights: Tensor) -> Tensor:
    """Compute the maximum of `√(Σ_k weights[k] ‖v M_k‖²)` over unit row vectors `v`.

    This is the square root of the largest eigenvalue of `compute_weighted_gram(matrices, weights)`.
    """
    return torch.linalg.eigvalsh(compute_weighted_gram(matrices, weights))[-1].clamp(min=MIN_SQUARED_NORM).sqrt()


def compute_gram_root(rows: Tensor, max_rank: int | None = None) -> Tensor:
    """Compute a matrix `R` with orthogonal rows and `RᵀR = rowsᵀ rows`, from the smaller Gram matrix of `rows`.

    For centered rows that are divided by `√row_count`, `R` is a square root of the covariance.

    Args:
        rows: Of shape `(row_count, dim)`.
        max_rank: If given, return only the `max_rank` longest rows of `R`, longest first. They give the best
            approximation of that rank.

    Returns:
        `R`, by default of shape `(min(row_count, dim), dim)` and with its rows in ascending order of norm.
    """

    def select_columns(columns: Tensor) -> Tensor:
        return columns if max_rank is None else columns.flip(1)[:, :max_rank]

    if len(rows) < rows.shape[1]:
        return select_columns(torch.linalg.eigh(rows @ rows.T).eigenvectors).T @ rows
    eigenvalues, eigenvectors = torch.linalg.eigh(rows.T @ rows)
    return select_columns(eigenvectors * eigenvalues.clamp(min=0).sqrt()).T


def compute_pairwise_distances(points: Tensor) -> Tensor:
    """Compute the distances between all rows of `points`, from shape `(..., n, dim)` to `(..., n, n)`.

    It subtracts coordinates, because the faster method by matrix product is inaccurate for small distances.
    """
    return torch.cdist(points, points, compute_mode="donot_use_mm_for_euclid_dist")


def compute_diameter(points: Tensor) -> Tensor:
    """Compute the maximum distance between two rows of `points`, from shape `(..., n, dim)` to `(...)`."""
    return compute_pairwise_distances(points).amax((-2, -1))


def project_onto_ball(x: Tensor, radius: float | None) -> Tensor:
    """Project each vector along the last axis of `x` onto the ball of `radius` around the origin.

    The projection is 1-Lipschitz. If `radius` is None, `x` is returned unchanged.
    """
    if radius is None:
        return x
    return x * (radius / x.norm(dim=-1, keepdim=True).clamp(min=radius))
