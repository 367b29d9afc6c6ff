"""Whitening: the affine map that gives codes zero mean and unit scale."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ifsgen.errors import IfsgenError

MAX_MOMENT_ROWS = 500_000  # More rows would not improve the mean and the covariance noticeably.

# Data of few dimensions whose principal axes are of similar length is scaled isotropically. Distances between latents,
# and therefore contraction constants and bounds, are then those of the data up to one factor.
MAX_ISOTROPIC_DIM = 3
MAX_ISOTROPIC_AXIS_RATIO = 10

# A covariance squares the ratio of two standard deviations. Below this ratio it cannot resolve the thinner direction.
MIN_COVARIANCE_STD_RATIO = 1e-4
# A direction is kept if its standard deviation exceeds this multiple of the rounding error along it.
MIN_SIGNAL_TO_ROUNDING_RATIO = 8

# A row is an outlier if, in some column, it is beyond these quantiles by more than this multiple of their distance.
OUTLIER_QUANTILES = (0.01, 0.99)
OUTLIER_RANGE_MULTIPLE = 3


class Whitening(NamedTuple):
    """The float64 maps `latents = (codes − mean) @ forward` and `codes = latents @ inverse + mean`.

    Attributes:
        mean: Of shape `(code_count,)`.
        forward: Of shape `(code_count, dim)`. `dim` is smaller than `code_count` if some codes are redundant.
        inverse: Of shape `(dim, code_count)`.
    """

    mean: np.ndarray
    forward: np.ndarray
    inverse: np.ndarray

    @property
    def dim(self) -> int:
        return len(self.inverse)

    @property
    def unit(self) -> float | None:
        """The distance between codes at a latent distance of 1, or None if it depends on the direction."""
        singular_values = np.linalg.svd(self.inverse, compute_uv=False)
        is_isotropic = singular_values[0] <= singular_values[-1] * (1 + 1e-9)
        return float(singular_values[0]) if is_isotropic else None

    def to_latents(self, codes: np.ndarray) -> np.ndarray:
        return (codes - self.mean) @ self.forward

    def to_codes(self, latents: Tensor) -> Tensor:
        # This uses torch, because NumPy's BLAS threads would compete with torch's between the chunks of sampling.
        return torch.addmm(torch.from_numpy(self.mean), latents, torch.from_numpy(self.inverse))

    def can_represent(self, codes: np.ndarray) -> bool:
        """Return whether all rows of `codes` lie in the affine subspace that the latents span."""
        centered = codes - self.mean
        errors = np.abs(centered @ self.forward @ self.inverse - centered)
        column_stds = np.linalg.norm(self.inverse, axis=0)
        return bool((errors <= 1e-3 * column_stds + 1e-6 * np.abs(codes)).all())


class ColumnStatistics(NamedTuple):
    """The moments of the columns of a matrix, computed without its outlying rows.

    Attributes:
        mean: The mean of every column.
        is_varying: Whether each column has more than one value.
        centered_rows: The rows that the moments come from, centered, with the varying columns only.
        stds: The standard deviations of the varying columns.
    """

    mean: np.ndarray
    is_varying: np.ndarray
    centered_rows: np.ndarray
    stds: np.ndarray


def compute_column_statistics(codes: np.ndarray, max_rows: int) -> ColumnStatistics:
    """Compute float64 moments from the first `max_rows` rows of `codes`, or from all if a column varies only later.

    Raises:
        IfsgenError: If all rows are equal.
    """
    is_varying = np.ptp(codes, axis=0) > 0
    if not is_varying.any():
        raise IfsgenError("every row of the data is the same, so there is nothing to learn; check the data.")

    rows = codes[:max_rows, is_varying]
    if not np.ptp(rows, axis=0).all():
        rows = codes[:, is_varying]
    rows = _drop_outliers(rows.astype(np.float64))

    mean = codes[0].astype(np.float64)  # This is exact in the constant columns.
    mean[is_varying] = rows.mean(0)
    centered_rows = rows - mean[is_varying]
    magnitudes = np.abs(centered_rows).max(0)  # Dividing by these keeps the squares from overflowing.
    stds = magnitudes * (centered_rows / magnitudes).std(0)
    return ColumnStatistics(mean, is_varying, centered_rows, stds)


def fit_whitening(codes: np.ndarray) -> Whitening:
    """Fit a whitening to `codes` of shape `(row_count, code_count)`.

    The latents have the identity covariance, or unit mean variance if the data is scaled isotropically. Constant and
    linearly dependent columns get no latent, and `inverse` reconstructs them.
    """
    mean, is_varying, centered_rows, stds = compute_column_statistics(codes, MAX_MOMENT_ROWS)
    varying_count = len(stds)
    correlation = np.atleast_2d(np.cov((centered_rows / stds).T, bias=True))
    relative_stds = stds / stds.max()
    relative_variances = np.linalg.eigvalsh(correlation * relative_stds * relative_stds[:, None])  # ascending

    has_similar_axes = relative_variances[-1] <= MAX_ISOTROPIC_AXIS_RATIO**2 * relative_variances[0]
    if varying_count <= MAX_ISOTROPIC_DIM and has_similar_axes:
        scale = stds.max() * relative_variances.mean() ** 0.5
        varying_forward = np.eye(varying_count) / scale
        varying_inverse = np.eye(varying_count) * scale
    else:
        machine_epsilon = np.finfo(np.result_type(codes, np.float32)).eps
        rounding_errors = machine_epsilon * (np.abs(mean[is_varying]) + np.abs(centered_rows).max(0)) / stds
        axis_stds, axes = _compute_principal_axes(centered_rows / stds, correlation, rounding_errors)
        # At full rank, rotate back (ZCA whitening), so that each latent stays close to its own column.
        rotation = axes.T if len(axis_stds) == varying_count else np.eye(len(axis_stds))
        varying_forward = (axes / axis_stds / stds[:, None]) @ rotation
        varying_inverse = rotation.T @ (axes * axis_stds * stds[:, None]).T

    dim = len(varying_inverse)
    forward = np.zeros((len(mean), dim))
    forward[is_varying] = varying_forward
    inverse = np.zeros((dim, len(mean)))
    inverse[:, is_varying] = varying_inverse
    return Whitening(mean, forward, inverse)


def _drop_outliers(rows: np.ndarray) -> np.ndarray:
    """Drop the extreme rows, which would otherwise dominate the scale. They are still encoded and trained on.

    Nothing is dropped if that would remove over half of the rows, or make a varying column constant.
    """
    low, high = np.quantile(rows, OUTLIER_QUANTILES, axis=0)
    margin = np.where(high > low, OUTLIER_RANGE_MULTIPLE * (high - low), np.inf)
    inliers = rows[((rows >= low - margin) & (rows <= high + margin)).all(1)]
    if len(inliers) < len(rows) / 2:
        return rows
    is_varying = np.ptp(rows, axis=0) > 0
    still_varies = np.ptp(inliers, axis=0) > 0
    return inliers if still_varies[is_varying].all() else rows


def _compute_principal_axes(
    standardized_rows: np.ndarray, correlation: np.ndarray, rounding_errors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Find the principal axes along which the rows vary by more than the columns' `rounding_errors` explain.

    An axis can be very thin and still matter, as the duration between a start time and an end time does.

    Returns:
        The standard deviation along each axis, and the axes as the columns of a matrix.
    """
    variances, axes = np.linalg.eigh(correlation)
    if variances[0] > MIN_COVARIANCE_STD_RATIO**2 * variances[-1]:
        return variances**0.5, axes

    # The QR factor of the rows resolves thin axes. The rows are centered again, because their mean was rounded too.
    triangular_factor = np.linalg.qr(standardized_rows - standardized_rows.mean(0), mode="r")
    _, axis_stds, axis_rows = np.linalg.svd(triangular_factor / len(standardized_rows) ** 0.5, full_matrices=False)
    thresholds = MIN_SIGNAL_TO_ROUNDING_RATIO * np.linalg.norm(axis_rows * rounding_errors, axis=1)
    is_resolved = axis_stds > np.clip(thresholds, 1e-13 * axis_stds[0], 1e-6 * axis_stds[0])
    return axis_stds[is_resolved], axis_rows[is_resolved].T
