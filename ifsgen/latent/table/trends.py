"""A robust linear regression of a column's continuous part on its parents.

A tree alone approximates a relation such as `total = net + tax` by steps. The trend captures it exactly, and leaves
only the residual to the tree.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np
from scipy.special import ndtr, ndtri

from ifsgen.data.limits import MIN_GROUP_SIZE
from ifsgen.latent.table.marginals import MISSING_NORMAL_SCORE, ColumnData, Marginal

MAX_FITTING_ROWS = 20_000  # for the regressions and the choice among them; the residuals' CDF uses all rows
MAX_OUTCOMES_PER_PARENT = 16  # The most common outcome is the baseline, and the others can get a dummy variable.
MIN_ROWS_PER_EFFECT = 2 * MIN_GROUP_SIZE
MIN_CDF_VALUE = 1e-4  # CDF values are kept this far from 0 and 1, so that the bounds have finite normal scores.
MAX_EXPONENT = 700  # `exp` overflows float64 a little above this.

# A trend whose residuals have at most this fraction of the column's interdecile range is treated as an exact formula.
MAX_FORMULA_RESIDUAL_RATIO = 0.02
RESIDUAL_SEGMENT_COUNT = 64  # of the residuals' CDF, apart from its tails
MAX_ENTROPY_BINS = 32
MIN_ROWS_PER_ENTROPY_BIN = 10

REWEIGHTING_ITERATIONS = 5
HALF_WEIGHT_RESIDUAL_RATIO = 4  # A residual of this multiple of the median absolute residual halves a row's weight.


class Scale(IntEnum):
    """A monotone transformation that is applied to the values of a column. The numbers are stored in runs."""

    NORMAL_SCORE = 0  # For the predicted column, this uses the CDF of the continuous part alone, without the atoms.
    IDENTITY = 1
    LOG = 2


@dataclass
class Trend:
    """The prediction `intercept + Σ slope · (parent − center) + Σ effect[parent's outcome]`, summed over the parents.

    Attributes:
        scales: `(regression_scale, residual_scale)`.
        intercept: A scalar array.
        slopes: One for each parent. It is 0 for a category.
        centers: The mean of each parent, on the regression scale.
        outcome_effects: For each parent in turn, an effect for each of its atoms and one for its continuous part.
        residual_knots: The knots of the CDF of the training rows' residuals.
        residual_cdf_values: The values of that CDF at the knots.
    """

    scales: np.ndarray
    intercept: np.ndarray
    slopes: np.ndarray
    centers: np.ndarray
    outcome_effects: np.ndarray
    residual_knots: np.ndarray
    residual_cdf_values: np.ndarray

    @property
    def regression_scale(self) -> Scale:
        """The scale, of the column and of its parents, on which the trend is linear."""
        return Scale(self.scales[0])

    @property
    def residual_scale(self) -> Scale:
        """The scale on which a residual is the difference between a value and its prediction.

        It is usually `NORMAL_SCORE`. Samples then pass through the inverse of the marginal CDF, which reproduces the
        column's gaps and heaped values. That would add error to an *exact formula*, a trend with negligible residuals
        such as `total = net + tax`, so the residual scale of such a trend is its regression scale.
        """
        return Scale(self.scales[1])

    def predict(self, parents: Sequence[ColumnData], row_count: int, marginal: Marginal) -> np.ndarray:
        """Return the prediction for each row, on the residual scale. `marginal` is that of the predicted column."""
        predictions = np.zeros(row_count)
        effects_offset = 0
        for parent, slope, center in zip(parents, self.slopes, self.centers, strict=True):
            if slope:
                predictions += slope * (_transform_parent(parent, self.regression_scale) - center)
            effects = self.outcome_effects[effects_offset : effects_offset + parent.marginal.atom_count + 1]
            if effects.any():
                predictions += effects.take(parent.outcomes)
            effects_offset += len(effects)
        predictions += self.intercept

        if self.regression_scale == self.residual_scale:
            return predictions
        return _to_scale(_from_scale(predictions, self.regression_scale, marginal), self.residual_scale, marginal)

    def compute_residuals(
        self, values: np.ndarray, jitter: np.ndarray, predictions: np.ndarray, marginal: Marginal
    ) -> np.ndarray:
        """Return `values − predictions` on the residual scale, after `jitter` has moved each value in its grid cell."""
        values = values + (jitter - 0.5) * marginal.grid_step
        if self.residual_scale == Scale.NORMAL_SCORE:
            # The few values beyond a bound would all get one score, so they are spread over the segment next to it.
            knots = marginal.knots
            values = np.where(values < knots[0], knots[0] + jitter * (knots[1] - knots[0]), values)
            values = np.where(values > knots[-1], knots[-2] + jitter * (knots[-1] - knots[-2]), values)
        return _to_scale(values, self.residual_scale, marginal) - predictions

    def to_residual_cdf(
        self, values: np.ndarray, jitter: np.ndarray, predictions: np.ndarray, marginal: Marginal
    ) -> np.ndarray:
        """Return, for each of the `values`, the fraction of the training rows that have a smaller residual."""
        residuals = self.compute_residuals(values, jitter, predictions, marginal)
        return np.interp(residuals, self.residual_knots, self.residual_cdf_values)

    def from_residual_cdf(self, cdf_values: np.ndarray, predictions: np.ndarray, marginal: Marginal) -> np.ndarray:
        """Return the unrounded values that `to_residual_cdf` maps to `cdf_values`."""
        residuals = np.interp(cdf_values, self.residual_cdf_values, self.residual_knots)
        return _from_scale(predictions + residuals, self.residual_scale, marginal)


def fit_trend(column: ColumnData, parents: Sequence[ColumnData], jitter: np.ndarray) -> Trend:
    """Fit a regression on each applicable scale, select the best one, and fit the CDF of its residuals.

    Args:
        column: The training cells of the column's continuous part.
        parents: The parents' cells in those rows.
        jitter: One value in [0, 1) for each row.
    """
    rows = _select_regression_rows(column, parents)
    trend = _select_trend(column.select_rows(rows), [parent.select_rows(rows) for parent in parents], jitter[rows])

    sorted_residuals = np.sort(_compute_training_residuals(trend, column, parents, jitter))
    row_count = len(sorted_residuals)
    even_ranks = np.linspace(0, row_count - 1, RESIDUAL_SEGMENT_COUNT + 1).astype(int)
    tail_ranks = 2 ** np.arange(30)
    tail_ranks = tail_ranks[tail_ranks < row_count / RESIDUAL_SEGMENT_COUNT]
    ranks = np.unique(np.r_[even_ranks, tail_ranks, row_count - 1 - tail_ranks])
    return replace(trend, residual_knots=sorted_residuals[ranks], residual_cdf_values=ranks / (row_count - 1))


def _to_scale(values: np.ndarray, scale: Scale, marginal: Marginal) -> np.ndarray:
    """Transform `values` of the continuous part of `marginal` to `scale`."""
    if scale == Scale.NORMAL_SCORE:
        cdf_values = np.interp(values, marginal.knots, marginal.cdf_values)
        return ndtri(MIN_CDF_VALUE + (1 - 2 * MIN_CDF_VALUE) * cdf_values)
    if scale == Scale.LOG:
        return np.log(values.clip(min=marginal.knots[0] / 2))
    return values


def _from_scale(scaled_values: np.ndarray, scale: Scale, marginal: Marginal) -> np.ndarray:
    """Invert `_to_scale`."""
    if scale == Scale.NORMAL_SCORE:
        cdf_values = (ndtr(scaled_values) - MIN_CDF_VALUE) / (1 - 2 * MIN_CDF_VALUE)
        return np.interp(cdf_values, marginal.cdf_values, marginal.knots)
    if scale == Scale.LOG:
        return np.exp(scaled_values.clip(max=MAX_EXPONENT))
    return scaled_values


def _transform_parent(parent: ColumnData, scale: Scale) -> np.ndarray:
    """Return a numeric parent as a regressor on `scale`. A missing value becomes a central value of the parent.

    A parent without positive values has no logarithm, and gives its normal scores instead.
    """
    quantiles = parent.marginal.quantiles
    if scale == Scale.NORMAL_SCORE or (scale == Scale.LOG and quantiles[-1] <= 0):
        return np.where(parent.normal_scores == MISSING_NORMAL_SCORE, 0, parent.normal_scores)
    values = np.where(np.isnan(parent.values), quantiles[len(quantiles) // 2], parent.values)
    if scale == Scale.LOG:
        smallest_positive_quantile = quantiles[quantiles > 0][0]
        return np.log(values.clip(min=smallest_positive_quantile / 2))
    return values


def _select_regression_rows(column: ColumnData, parents: Sequence[ColumnData]) -> np.ndarray:
    """Return the indices of the rows to regress on. They are at most `MAX_FITTING_ROWS`.

    Rows with a value outside its marginal's `quantiles` have high leverage, and are dropped unless they are a majority.
    """
    is_inlier = np.ones(len(column.values), bool)
    for variable in (column, *parents):
        if not variable.marginal.is_category:
            quantiles = variable.marginal.quantiles
            is_inlier &= ~((variable.values < quantiles[0]) | (variable.values > quantiles[-1]))
    rows = np.flatnonzero(is_inlier)
    if 2 * len(rows) < len(is_inlier):
        rows = np.arange(len(is_inlier))
    return rows[:MAX_FITTING_ROWS]


def _select_trend(column: ColumnData, parents: Sequence[ColumnData], jitter: np.ndarray) -> Trend:
    """Return a trend that is an exact formula if there is one, and otherwise the one of least residual entropy."""
    scales = [Scale.NORMAL_SCORE]
    if parents:
        scales.append(Scale.IDENTITY)
        if column.marginal.knots[0] > 0:
            scales.append(Scale.LOG)
    trends = [_fit_regression(_to_scale(column.values, scale, column.marginal), parents, scale) for scale in scales]

    def compute_residual_range_ratio(trend: Trend) -> float:
        total_range = _compute_interdecile_range(_to_scale(column.values, trend.regression_scale, column.marginal))
        if total_range == 0:
            return np.inf
        centered_jitter = np.full(len(jitter), 0.5)  # It leaves the values unchanged.
        residuals = _compute_training_residuals(trend, column, parents, centered_jitter)
        return _compute_interdecile_range(residuals) / total_range

    formula_candidates = [trend for trend in trends if trend.regression_scale != Scale.NORMAL_SCORE]
    if formula_candidates:
        best_formula = min(formula_candidates, key=compute_residual_range_ratio)
        if compute_residual_range_ratio(best_formula) <= MAX_FORMULA_RESIDUAL_RATIO:
            return best_formula

    # On one common residual scale, the entropies are comparable.
    trends = [replace(trend, scales=np.array([trend.regression_scale, Scale.NORMAL_SCORE])) for trend in trends]
    return min(trends, key=lambda trend: _estimate_entropy(_compute_training_residuals(trend, column, parents, jitter)))


def _compute_training_residuals(
    trend: Trend, column: ColumnData, parents: Sequence[ColumnData], jitter: np.ndarray
) -> np.ndarray:
    predictions = trend.predict(parents, len(jitter), column.marginal)
    return trend.compute_residuals(column.values, jitter, predictions, column.marginal)


def _compute_interdecile_range(values: np.ndarray) -> float:
    first_decile, last_decile = np.quantile(values, [0.1, 0.9])
    return last_decile - first_decile


def _estimate_entropy(values: np.ndarray) -> float:
    """Estimate the differential entropy in nats, as `mean(log(bin_count · width))` over bins of equal probability."""
    bin_count = max(2, min(MAX_ENTROPY_BINS, len(values) // MIN_ROWS_PER_ENTROPY_BIN))
    bin_widths = np.diff(np.quantile(values, np.linspace(0.002, 0.998, bin_count + 1)))  # without the extreme values
    return float(np.log(np.maximum(bin_widths * bin_count, 1e-300)).mean())


def _fit_regression(targets: np.ndarray, parents: Sequence[ColumnData], scale: Scale) -> Trend:
    """Regress `targets`, which are on `scale`, on the `parents`. The result has no CDF of its residuals yet."""
    # One vector holds all coefficients: a slope for each parent, and then the outcome effects of each parent.
    parent_count = len(parents)
    effect_offsets = parent_count + np.cumsum([0, *(parent.marginal.atom_count + 1 for parent in parents)])
    coefficients = np.zeros(effect_offsets[-1])
    regressors = {}  # by the index of their coefficient; the other coefficients stay 0

    centers = np.zeros(parent_count)
    for index, parent in enumerate(parents):
        if parent.marginal.is_category:
            continue
        parent_values = _transform_parent(parent, scale)
        if np.ptp(parent_values) > 0:
            centers[index] = parent_values.mean()
            regressors[index] = parent_values - centers[index]
    for index, parent in enumerate(parents):
        outcome_counts = np.bincount(parent.outcomes)
        for outcome in np.argsort(-outcome_counts, kind="stable")[1:MAX_OUTCOMES_PER_PARENT]:
            if outcome_counts[outcome] >= MIN_ROWS_PER_EFFECT:
                regressors[effect_offsets[index] + outcome] = parent.outcomes == outcome

    intercept = targets.mean()
    fitted_indices = list(regressors)[: len(targets) // MIN_GROUP_SIZE]  # at most one for each `MIN_GROUP_SIZE` rows
    if fitted_indices:
        design = np.array([regressors[index] for index in fitted_indices], float)
        fitted_coefficients = _solve_robust_least_squares(design, targets - intercept)
        coefficients[fitted_indices] = fitted_coefficients
        intercept += np.median(targets - intercept - fitted_coefficients @ design)

    return Trend(
        scales=np.array([scale, scale]),
        intercept=np.array(intercept),
        slopes=coefficients[:parent_count],
        centers=centers,
        outcome_effects=coefficients[parent_count:],
        residual_knots=np.empty(0),
        residual_cdf_values=np.empty(0),
    )


def _solve_robust_least_squares(regressors: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Fit `targets ≈ coefficients @ regressors + constant` by iteratively reweighted least squares with Cauchy weights.

    Args:
        regressors: Of shape `(regressor_count, row_count)`.
        targets: Of shape `(row_count,)`.

    Returns:
        The coefficients, without the constant.
    """
    row_count = len(targets)
    regressor_stds = regressors.std(1)
    design = np.r_[regressors / regressor_stds[:, None], np.ones((1, row_count))]
    ridge = 1e-9 * row_count * np.eye(len(design))

    coefficients = np.zeros(len(design))
    residuals = targets
    row_weights = np.ones(row_count)
    for _ in range(REWEIGHTING_ITERATIONS):
        # Each iteration fits the current residuals, which also corrects the rounding error of the normal equations.
        weighted_design = design * row_weights
        coefficients += np.linalg.solve(weighted_design @ design.T + ridge, weighted_design @ residuals)
        residuals = targets - coefficients @ design
        # The small terms keep this positive when the fit is exact.
        half_weight_residual = (
            HALF_WEIGHT_RESIDUAL_RATIO * np.median(np.abs(residuals)) + 1e-14 * targets.std() + 1e-150
        )
        row_weights = 1 / (1 + (residuals / half_weight_residual) ** 2)
    return coefficients[:-1] / regressor_stds
