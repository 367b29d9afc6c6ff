"""The closed-form fit of the `ConditionalFactorModel` that generates the trailing coordinates of wide latents.

In each cluster, a ridge regression of the trailing coordinates on the leading ones gives the *slopes*, and the
principal components of its residuals give the *factors*. The variance that neither explains becomes independent noise,
so each coordinate keeps its mean square in each cluster. In a small cluster more of the variance goes to that noise,
because a Gaussian with the full covariance of a few rows would generate samples close to each of them.

The slopes and the factors cover only the first `span` trailing coordinates. The residuals are multiplied by one random
log-normal scale per sample, which gives them heavier tails than a Gaussian.
"""

import torch
from torch import Tensor

from ifsgen.systems.block import evaluation_mode
from ifsgen.systems.norms import compute_gram_root, project_onto_ball
from ifsgen.systems.principal_subspace import ConditionalFactorModel, PrincipalSubspaceBlock
from ifsgen.training.calibration import CLIPPING_QUANTILE, repeat_rows

# The ridge as a fraction of the leading coordinates' mean variance. Small slopes keep the contraction constant small.
RELATIVE_RIDGE = 0.05
# In a cluster of `n` rows, the covariances between coordinates are multiplied by `n / (n + SHRINKAGE_ROW_COUNT)`.
SHRINKAGE_ROW_COUNT = 8
# The mean of a tiny cluster reveals its rows. So for `n` rows, the mean `m` becomes `√(1 − h²) m` plus noise with the
# standard deviation `h |m|`, where `h = min(MAX_MEAN_NOISE_RATIO, (MEAN_NOISE_ROW_COUNT / n)²)`.
MEAN_NOISE_ROW_COUNT = 2
MAX_MEAN_NOISE_RATIO = 0.9
# The trailing coordinates are projected onto balls whose radius is this multiple of a norm of the data: the largest
# norm when sampling, and the CLIPPING_QUANTILE of the norms when calibrating.
RADIUS_FACTOR = 1.5
MIN_RADIUS = 1e-6
# The maximum number of values in the rows of one fit, and in the samples of the calibration. It bounds time and memory.
MAX_ELEMENT_COUNT = 2**24

MAX_CALIBRATION_SAMPLE_COUNT = 2**15
ROWS_PER_CHUNK = 2**11
# Calibration ignores a deviation of at most this many standard errors, which is sampling noise.
MAX_IGNORED_Z_SCORE = 3
# A model with less than this fraction of the data's variance has collapsed. Rescaling it would only hide the failure.
MIN_CALIBRATED_VARIANCE_RATIO = 0.25


def fit_factor_model(block: PrincipalSubspaceBlock, latents: Tensor, cluster_assignments: Tensor | None) -> None:
    """Fit the buffers of `block.factor_model` in place.

    Args:
        block: The model.
        latents: The shuffled training rows, of shape `(row_count, block.dim)`.
        cluster_assignments: The component of each row, of shape `(row_count,)`. If it is None, every component gets
            the same fit to all rows.
    """
    model = block.factor_model
    latents = latents.cpu()
    max_trailing_norm = float(latents[:, model.leading_dim :].norm(dim=1).max())
    model.radius.fill_(max(MIN_RADIUS, RADIUS_FACTOR * max_trailing_norm))

    # Slopes increase the contraction constant, and only a block with noise injection has a margin for the increase.
    fit_slopes = block.get_autoregressive_coefficient() is not None
    max_row_count = MAX_ELEMENT_COUNT // block.dim
    if cluster_assignments is None or model.component_count == 1:
        _fit_component(model, slice(None), latents[:max_row_count], fit_slopes)
        return

    assignments = cluster_assignments.cpu()
    cluster_row_indices = assignments.argsort(stable=True).split(assignments.bincount().tolist())
    for component_index, row_indices in enumerate(cluster_row_indices):
        if len(row_indices):
            _fit_component(model, component_index, latents[row_indices[:max_row_count]], fit_slopes)


def calibrate_factor_model(block: PrincipalSubspaceBlock, latents: Tensor, generator: torch.Generator) -> None:
    """Scale `block.factor_model` so that the trailing coordinates of samples have the data's mean squared norm.

    The slopes were fitted to the leading coordinates of the clusters. They produce the wrong variance if the trained
    components generate leading coordinates with another distribution.

    Args:
        block: The trained model.
        latents: The shuffled training rows, of shape `(row_count, block.dim)`.
        generator: The source of the block's noise.
    """
    model = block.factor_model
    trailing_norms = latents[:MAX_CALIBRATION_SAMPLE_COUNT, model.leading_dim :].norm(dim=1)
    clipping_radius = max(MIN_RADIUS, RADIUS_FACTOR * float(trailing_norms.quantile(CLIPPING_QUANTILE)))

    def compute_squared_norms(states: Tensor) -> Tensor:
        """Return the squared norms of the trailing coordinates, clipped so that outliers cannot dominate the mean."""
        return project_onto_ball(states[:, model.leading_dim :], clipping_radius).square().sum(1)

    sample_count = min(MAX_CALIBRATION_SAMPLE_COUNT, MAX_ELEMENT_COUNT // block.dim)
    inputs = repeat_rows(latents[:sample_count, : model.leading_dim], sample_count)
    with evaluation_mode(block):
        output_chunks = (block(chunk, generator).state for chunk in inputs.split(ROWS_PER_CHUNK))
        sample_squared_norms = torch.cat([compute_squared_norms(chunk) for chunk in output_chunks])
    data_squared_norms = torch.cat([compute_squared_norms(chunk) for chunk in latents.split(ROWS_PER_CHUNK)])

    data_mean = float(data_squared_norms.mean())
    sample_mean = float(sample_squared_norms.mean())
    standard_error = float(sample_squared_norms.std()) / sample_count**0.5
    is_significant = abs(sample_mean - data_mean) > MAX_IGNORED_Z_SCORE * standard_error
    if is_significant and sample_mean > MIN_CALIBRATED_VARIANCE_RATIO * data_mean:
        for buffer in model.means, model.loadings, model.noise_stds:
            buffer.mul_((data_mean / sample_mean) ** 0.5)


def _fit_component(model: ConditionalFactorModel, component_index: int | slice, rows: Tensor, fit_slopes: bool) -> None:
    """Fit the component or components at `component_index` to `rows`. Without `fit_slopes`, the slopes are zero."""
    row_count = len(rows)
    split_sizes = [model.leading_dim, model.trailing_dim]
    row_mean = rows.double().mean(0)
    leading_mean, trailing_mean = row_mean.split(split_sizes)
    # The rows are centered and divided by √row_count, so that their Gram matrices are covariances.
    leading, trailing = ((rows - row_mean) / row_count**0.5).split(split_sizes, 1)
    noise_variances = trailing.square().sum(0)

    # Ridge regression by SVD: with leading = U diag(s) Vᵀ, the slopes are V diag(s / (s² + ridge)) Uᵀ trailing.
    left_vectors, singular_values, right_vectors = torch.linalg.svd(leading, full_matrices=False)
    if fit_slopes:
        ridge = RELATIVE_RIDGE * leading.square().sum() / model.leading_dim
        regularized_inverses = singular_values / (singular_values**2 + ridge + 1e-300)
    else:
        regularized_inverses = torch.zeros_like(singular_values)
    projected_trailing = left_vectors.T @ trailing[:, : model.span]
    shrinkage = (row_count / (row_count + SHRINKAGE_ROW_COUNT)) ** 0.5
    slopes = shrinkage * (right_vectors.T * regularized_inverses) @ projected_trailing

    # Before shrinkage, the slopes explain the fraction (s² / (s² + ridge))² of the variance along each column of U.
    # Remove exactly that variance, which turns `trailing` into the residuals in place.
    removed_fractions = 1 - (1 - (singular_values * regularized_inverses) ** 2).sqrt()
    trailing[:, : model.span] -= (left_vectors * removed_fractions) @ projected_trailing
    residuals = trailing

    factors = shrinkage * _compute_factors(residuals[:, : model.span], model.rank)
    noise_variances[: model.span] -= (leading @ slopes).square().sum(0) + factors.square().sum(0)

    mean_noise_ratio = min(MAX_MEAN_NOISE_RATIO, (MEAN_NOISE_ROW_COUNT / row_count) ** 2)
    noise_stds = (noise_variances.clamp(min=0) + (mean_noise_ratio * trailing_mean) ** 2).sqrt()
    intercept = (1 - mean_noise_ratio**2) ** 0.5 * trailing_mean
    intercept[: model.span] -= leading_mean @ slopes

    model.means[component_index] = intercept.to(model.means)
    model.loadings[component_index] = torch.cat([slopes, factors]).to(model.loadings)
    model.noise_stds[component_index] = noise_stds.to(model.noise_stds)
    model.log_scale_std[component_index] = _fit_log_scale_std(residuals, factors, noise_stds).to(model.log_scale_std)


def _compute_factors(residuals: Tensor, rank: int) -> Tensor:
    """Return the `rank` orthogonal rows whose Gram matrix best approximates that of `residuals`, padded with zeros."""
    factors = compute_gram_root(residuals, rank)
    return torch.cat([factors, factors.new_zeros(rank - len(factors), residuals.shape[1])])


def _fit_log_scale_std(residuals: Tensor, factors: Tensor, noise_stds: Tensor) -> Tensor:
    """Fit the standard deviation `σ` of the log of the random scale `s` to the tail weight of the `residuals`.

    For a vector `r`, the tail weight is `E‖r‖⁴ / (E‖r‖²)²`. A Gaussian with the covariance `Σ` has the tail weight
    `1 + 2 tr(Σ²) / tr(Σ)²`, and the log-normal scale multiplies that by `exp(4σ²)`.
    """
    trace = factors.square().sum() + noise_stds.square().sum() + 1e-150
    # This approximation of tr(Σ²) omits the cross term of the factors and the independent noise.
    trace_of_square = factors.square().sum(1).square().sum() + noise_stds.pow(4).sum()
    gaussian_tail_weight = 1 + 2 * trace_of_square / trace**2

    squared_norms = residuals.square().sum(1)
    tail_weight = squared_norms.square().mean() / (squared_norms.mean() ** 2 + 1e-300)
    return ((tail_weight / gaussian_tail_weight).clamp(min=1).log() / 4).sqrt()
