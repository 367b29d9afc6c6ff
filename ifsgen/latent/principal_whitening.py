"""Partial whitening for wide codes. It amplifies no low-variance direction, and stores no square matrix."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ifsgen.latent.whitening import compute_column_statistics
from ifsgen.runtime.seeding import seed_default_generator

MAX_DENSE_DIM = 64  # Up to this many codes get a `Whitening`, and more get a `PrincipalWhitening`.
WHITENED_DIRECTION_COUNT = 32  # the leading principal directions, which get unit variance
MAX_PRINCIPAL_DIRECTION_COUNT = 512  # The remaining directions are an arbitrary orthonormal completion.
MIN_RELATIVE_STD = 1e-3  # of the first direction's; a direction with less is not amplified to unit variance
MAX_COLUMN_STD_RATIO = 10  # Columns within this factor of the median standard deviation keep their relative scales.
MAX_SAMPLE_ELEMENTS = 2**26  # limits the rows that the directions are computed from to 512 MiB of float64


class PrincipalWhitening(NamedTuple):
    """A rotation onto the principal directions, in order of variance, followed by a scaling.

    The first `WHITENED_DIRECTION_COUNT` directions get unit variance, and the others are scaled like the last of those.
    The rotation is a product of Householder reflections. It is therefore invertible, even for a row outside the span
    of the training rows.

    Attributes:
        mean: The mean of each column.
        column_scales: The divisor of each column before the rotation. It is 0 for a constant column, which is dropped.
        reflectors: The Householder vectors, as `torch.geqrf` returns them.
        reflector_scales: Their scalar factors, which `torch.geqrf` calls `tau`.
        direction_scales: The divisor of each coordinate after the rotation.
    """

    mean: np.ndarray
    column_scales: np.ndarray
    reflectors: np.ndarray
    reflector_scales: np.ndarray
    direction_scales: np.ndarray

    @property
    def dim(self) -> int:
        return len(self.direction_scales)

    @property
    def unit(self) -> None:
        """None, because the scaling depends on the direction."""

    def to_latents(self, codes: np.ndarray) -> np.ndarray:
        is_varying = self.column_scales > 0
        scaled = (codes - self.mean)[:, is_varying] / self.column_scales[is_varying]
        return self._rotate(torch.from_numpy(scaled), inverse=False).numpy() / self.direction_scales

    def to_codes(self, latents: Tensor) -> Tensor:
        column_scales = torch.from_numpy(self.column_scales)
        scaled = latents.new_zeros(len(latents), len(column_scales))
        scaled[:, column_scales > 0] = self._rotate(latents * torch.from_numpy(self.direction_scales), inverse=True)
        return scaled.mul_(column_scales).add_(torch.from_numpy(self.mean))

    def can_represent(self, codes: np.ndarray) -> bool:
        """Return whether all rows of `codes` have the training values in the columns that were constant."""
        is_constant = self.column_scales == 0
        return bool(np.allclose(codes[:, is_constant], self.mean[is_constant], rtol=1e-6, atol=0))

    def _rotate(self, rows: Tensor, inverse: bool) -> Tensor:
        reflectors = torch.from_numpy(self.reflectors)
        return torch.ormqr(reflectors, torch.from_numpy(self.reflector_scales), rows.T, transpose=not inverse).T


def fit_principal_whitening(codes: np.ndarray) -> PrincipalWhitening:
    """Fit a partial whitening to `codes` of shape `(row_count, code_count)`, by a randomized SVD of the covariance."""
    mean, is_varying, centered_rows, stds = compute_column_statistics(codes, MAX_SAMPLE_ELEMENTS // codes.shape[1])
    column_scales = np.zeros(len(mean))
    column_scales[is_varying] = stds / np.clip(stds / np.median(stds), 1 / MAX_COLUMN_STD_RATIO, MAX_COLUMN_STD_RATIO)
    rows = torch.from_numpy(np.divide(centered_rows, column_scales[is_varying], out=centered_rows))

    direction_count = min(MAX_PRINCIPAL_DIRECTION_COUNT, *rows.shape)
    with seed_default_generator(0, "principal directions"):
        directions, variances, _ = torch.svd_lowrank(rows.T @ rows / len(rows), q=direction_count, niter=1)
    reflectors, reflector_scales = torch.geqrf(directions)

    min_std = MIN_RELATIVE_STD * float(variances[0]) ** 0.5
    leading_stds = variances[:WHITENED_DIRECTION_COUNT].sqrt().clamp(min=min_std).numpy()
    direction_scales = np.pad(leading_stds, (0, rows.shape[1] - len(leading_stds)), "edge")
    return PrincipalWhitening(
        mean, column_scales, reflectors.contiguous().numpy(), reflector_scales.numpy(), direction_scales
    )
