"""The distribution of one column alone: its atoms, its rounding, and the CDF of its continuous part."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.special import ndtri

from ifsgen.data.limits import MIN_GROUP_SIZE
from ifsgen.data.tabular.rounding import infer_decimals, infer_grid_step
from ifsgen.latent.table.seasonality import add_seasonality

MAX_DISCRETE_LEVELS = 20  # `has_few_levels` allows this many levels that have at least `MIN_GROUP_SIZE` rows.
MAX_RARE_ROW_FRACTION = 0.1  # It allows rarer levels in this fraction of the rows, and under `MIN_CONTINUOUS_ROWS`.
MIN_CONTINUOUS_ROWS = 2 * MIN_GROUP_SIZE  # Each bound of a continuous part is set from `MIN_GROUP_SIZE` rows.
ROWS_PER_REQUIRED_LEVEL_COUNT = 1000  # In a large table, a category's level must be in 0.1% of the rows.
MAX_REQUIRED_LEVEL_COUNT = 2 * MIN_GROUP_SIZE  # A level in this many rows is kept in a table of any size.

# A spike is a value of a numeric column that is common enough to become an atom.
MAX_SPIKE_COUNT = 64
MIN_SPIKE_FRACTION = 0.03  # of the rows; required in a rounded column, except of 0, the minimum and the maximum
MIN_DOMINANT_SPIKES_FRACTION = 0.8  # If the spikes total this fraction of the rows, `MIN_SPIKE_FRACTION` is ignored.

MAX_GAP_COUNT = 15  # The tree has separate classes for each cluster between the gaps, so their number is limited.
MAX_HEAPED_VALUE_COUNT = 2000  # `_find_heaped_value_edges` defines heaped values. Each adds two knots.
QUANTILE_COUNT = 65  # from which normal scores are interpolated
MISSING_NORMAL_SCORE = -8.0  # below the normal score of any value
NOT_ROUNDED = -1  # as the number of decimals in `Marginal.grid`


@dataclass
class Marginal:
    """The distribution of one column. A value is either one of the `atoms`, or belongs to the continuous part.

    Attributes:
        atoms: The atoms in ascending order. NaN is last, if the column has missing values.
        grid: `(origin, step, decimals)`. The training values are `origin` plus multiples of `step`, which is 0 if they
            were not rounded. Samples are rounded to that grid and to `decimals`, unless it is `NOT_ROUNDED`.
        knots: The knots of the CDF of the continuous part, or an empty array if there is none. In that CDF, a rounded
            value is spread over its grid cell, which extends half a step to each side.
        cdf_values: The values of that CDF at the `knots`.
        gaps: The lower and upper edges of the wide gaps in the continuous part, ascending, of shape `(gap_count, 2)`.
            A gap is an interval without training values. The intervals that the gaps separate are the *clusters*.
        quantiles: Ascending quantiles of the whole column, including its atoms. They are empty for a category.
        quantile_scores: The normal score of each of the `quantiles`.
    """

    atoms: np.ndarray
    grid: np.ndarray
    knots: np.ndarray
    cdf_values: np.ndarray
    gaps: np.ndarray
    quantiles: np.ndarray
    quantile_scores: np.ndarray

    @property
    def is_category(self) -> bool:
        """Whether the values have no numeric order. It is also true of a column whose samples are all NaN."""
        return len(self.quantiles) == 0

    @property
    def has_continuous_part(self) -> bool:
        return len(self.knots) > 0

    @property
    def is_constant(self) -> bool:
        return not self.has_continuous_part and self.atom_count <= 1

    @property
    def atom_count(self) -> int:
        return len(self.atoms)

    @property
    def continuous_outcome(self) -> int:
        """The outcome of any value that is not an atom."""
        return len(self.atoms)

    @property
    def grid_step(self) -> float:
        return float(self.grid[1])

    @property
    def continuous_bounds(self) -> tuple[float, float]:
        """The minimum and the maximum of the samples of the continuous part."""
        return self.knots[0] + self.grid_step / 2, self.knots[-1] - self.grid_step / 2

    def assign_outcomes(self, values: np.ndarray) -> "ColumnData":
        """Pair `values` with their outcomes. In a numeric column with only atoms, a value becomes the nearest atom."""
        if self.atom_count == 0:
            return ColumnData(self, values, np.zeros(len(values), np.intp))

        if not self.has_continuous_part and not self.is_category:
            levels = self.atoms[~np.isnan(self.atoms)]
            midpoints = (levels[1:] + levels[:-1]) / 2
            values = np.where(np.isnan(values), values, levels.take(midpoints.searchsorted(values)))

        atom_indices = self.atoms.searchsorted(values).clip(max=self.atom_count - 1)
        candidate_atoms = self.atoms[atom_indices]
        is_atom = (candidate_atoms == values) | (np.isnan(values) & np.isnan(candidate_atoms))
        return ColumnData(self, values, np.where(is_atom, atom_indices, self.continuous_outcome))

    def round_to_grid(self, values: np.ndarray) -> np.ndarray:
        """Move `values` of the continuous part within its bounds, and round them as the training values were."""
        origin, step, decimals = self.grid
        low, high = self.continuous_bounds
        if decimals != NOT_ROUNDED:
            grid_values = origin + step * np.rint((values.clip(low, high) - origin) / step)
            return grid_values.round(int(decimals)) + 0.0  # Adding 0 turns −0.0 into 0.0.
        if step:
            # The CDF extends half a step beyond each bound. Clipping would put all that probability on the bound
            # itself, so those values are reflected inward.
            values = 2 * values.clip(low, high) - values
        return values.clip(low, high)


@dataclass
class ColumnData:
    """Some cells of one column.

    Attributes:
        marginal: The column's marginal distribution.
        values: The value of each cell, of shape `(row_count,)`.
        outcomes: For each cell, its index in `marginal.atoms`, or `marginal.continuous_outcome`.
    """

    marginal: Marginal
    values: np.ndarray
    outcomes: np.ndarray

    @cached_property
    def normal_scores(self) -> np.ndarray:
        """The normal score of each cell, or `MISSING_NORMAL_SCORE`. A category has no normal scores."""
        marginal = self.marginal
        if marginal.has_continuous_part:
            scores = np.interp(self.values, marginal.quantiles, marginal.quantile_scores)
            return np.where(np.isnan(self.values), MISSING_NORMAL_SCORE, scores)
        # Looking up the score of each cell's atom is faster than interpolating for each cell.
        atom_scores = np.interp(marginal.atoms, marginal.quantiles, marginal.quantile_scores)
        return np.nan_to_num(atom_scores, nan=MISSING_NORMAL_SCORE).take(self.outcomes, mode="clip")

    @property
    def is_supported(self) -> np.ndarray:
        """Whether each cell is an atom or a number of the continuous part.

        The unsupported cells are rare or unseen categories, and missing values in a column that had none in training.
        """
        is_atom = self.outcomes < self.marginal.atom_count
        return is_atom | (self.marginal.has_continuous_part & ~np.isnan(self.values))

    def find_continuous_rows(self) -> np.ndarray:
        """Return the indices of the cells that are not atoms."""
        return np.flatnonzero(self.outcomes == self.marginal.continuous_outcome)

    def select_rows(self, rows: np.ndarray | slice) -> Self:
        return type(self)(self.marginal, self.values[rows], self.outcomes[rows])


class _ContinuousPart(NamedTuple):
    """The fields of `Marginal` that describe the continuous part."""

    knots: np.ndarray
    cdf_values: np.ndarray
    gaps: np.ndarray


def fit_marginal(values: np.ndarray, kind: str) -> Marginal:
    """Fit the distribution of one column.

    Args:
        values: The column's training values, of shape `(row_count,)`.
        kind: Its kind in the schema. `"category"` and `"boolean"` columns have only atoms. A `"continuous"` column gets
            no numeric atoms, and its samples are not rounded. A `"date"` gets weekday and hour effects.
    """
    sorted_values = np.sort(values[~np.isnan(values)])
    levels, counts = np.unique(sorted_values, return_counts=True)
    decimals = infer_decimals(levels)
    grid_step = 0.0 if decimals is None else infer_grid_step(levels, decimals)
    is_category = kind in ("category", "boolean")
    is_declared_continuous = kind == "continuous" and len(levels) > 1

    # Without a continuous part, every common level is an atom. With one, only the spikes are.
    is_atom = _find_common_categories(levels, counts, len(values)) if is_category else counts >= MIN_GROUP_SIZE
    knots, cdf_values, gaps = _ContinuousPart(np.empty(0), np.empty(0), np.empty((0, 2)))
    if is_declared_continuous or not (is_category or has_few_levels(counts)):
        is_spike = np.zeros(len(levels), bool) if is_declared_continuous else find_spikes(levels, counts, grid_step)
        continuous_values = sorted_values[~np.repeat(is_spike, counts)]
        if len(continuous_values) >= MIN_CONTINUOUS_ROWS:
            is_atom = is_spike
            knots, cdf_values, gaps = _fit_continuous_part(continuous_values, grid_step)
            if kind == "date":
                knots, cdf_values = add_seasonality(knots, cdf_values, continuous_values, grid_step)

    # The numeric atoms, and the bounds of the continuous part if there is one.
    support_points = np.concatenate([levels[is_atom], knots[:1] + grid_step / 2, knots[-1:] - grid_step / 2])
    atoms = levels[is_atom].astype(np.float64)
    has_missing_values = len(sorted_values) < len(values)
    if has_missing_values or len(support_points) == 0:  # A column with no value to sample is sampled as missing.
        atoms = np.append(atoms, np.nan)
    if is_category or len(support_points) == 0:
        return Marginal(atoms, np.zeros(3), knots, cdf_values, gaps, np.empty(0), np.empty(0))

    if decimals is None or is_declared_continuous:
        grid = np.array([0.0, grid_step, NOT_ROUNDED], float)
    else:
        median = sorted_values[len(sorted_values) // 2]
        grid = np.array([median, grid_step, decimals], float)
    quantiles, quantile_scores = _compute_quantile_scores(sorted_values, support_points)
    return Marginal(atoms, grid, knots, cdf_values, gaps, quantiles, quantile_scores)


def has_few_levels(counts: np.ndarray) -> bool:
    """Return whether a few distinct values fill nearly all of a column, given the row `counts` of all its values."""
    is_common = counts >= MIN_GROUP_SIZE
    max_rare_rows = min(MAX_RARE_ROW_FRACTION * counts.sum(), MIN_CONTINUOUS_ROWS - 1)
    return bool(is_common.sum() <= MAX_DISCRETE_LEVELS and counts[~is_common].sum() <= max_rare_rows)


def find_spikes(levels: np.ndarray, counts: np.ndarray, grid_step: float) -> np.ndarray:
    """Find the values of a numeric column that are far more common than their neighbors on the grid.

    Args:
        levels: The distinct values, ascending.
        counts: The number of rows with each value.
        grid_step: The step to which the values were rounded, or 0.

    Returns:
        Whether each of the `levels` is a spike.
    """
    row_count = counts.sum()
    is_adjacent = np.diff(levels) < 1.5 * grid_step
    lower_neighbor_counts = np.r_[0, counts[:-1] * is_adjacent]
    upper_neighbor_counts = np.r_[counts[1:] * is_adjacent, 0]
    neighbor_counts = np.maximum(lower_neighbor_counts, upper_neighbor_counts)

    # A spike's count exceeds twice the larger count of the two adjacent grid values by three Poisson standard errors.
    # If neither adjacent value occurs, 0.1% of the rows also suffices.
    exceeds_neighbors = counts > 2 * neighbor_counts + 3 * np.sqrt(counts)
    is_isolated = (neighbor_counts == 0) & (1000 * counts >= row_count)
    is_spike = (counts >= MIN_GROUP_SIZE) & (exceeds_neighbors | is_isolated)

    # In a rounded column, a spike with few rows stays in the continuous part. The CDF preserves its probability (see
    # `_find_heaped_value_edges`), and the regression of `trends`, which excludes atoms, applies to its rows.
    if grid_step and counts[is_spike].sum() < MIN_DOMINANT_SPIKES_FRACTION * row_count:
        is_zero_or_extreme = (levels == 0) | (levels == levels[0]) | (levels == levels[-1])
        is_spike &= (counts >= MIN_SPIKE_FRACTION * row_count) | is_zero_or_extreme
    if is_spike.sum() > MAX_SPIKE_COUNT:
        by_descending_count = np.argsort(-counts * is_spike, kind="stable")
        is_spike[by_descending_count[MAX_SPIKE_COUNT:]] = False
    return is_spike


def _find_common_categories(levels: np.ndarray, counts: np.ndarray, row_count: int) -> np.ndarray:
    """Return whether each level is common enough to be sampled. A negative level stands for many rare ones."""
    min_count = np.clip(row_count // ROWS_PER_REQUIRED_LEVEL_COUNT, MIN_GROUP_SIZE, MAX_REQUIRED_LEVEL_COUNT)
    return (counts >= min_count) & (levels >= 0)


def _compute_quantile_scores(sorted_values: np.ndarray, support_points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return quantiles that include the `support_points` and lie within their range, and the normal score of each."""
    quantiles = np.quantile(sorted_values, np.linspace(0, 1, QUANTILE_COUNT))
    quantiles = np.union1d(quantiles.clip(support_points.min(), support_points.max()), support_points)
    # The mean rank of the rows that are equal to a quantile, divided by `row_count + 1`, is strictly within (0, 1).
    doubled_midranks = sorted_values.searchsorted(quantiles) + sorted_values.searchsorted(quantiles, "right") + 1
    return quantiles, ndtri(doubled_midranks / (2 * len(sorted_values) + 2))


def _fit_continuous_part(sorted_values: np.ndarray, grid_step: float) -> _ContinuousPart:
    """Fit a piecewise linear CDF with knots at quantiles, at the edges of gaps, and around heaped values."""
    row_count = len(sorted_values)
    low = _compute_lower_bound(sorted_values, grid_step)
    high = -_compute_lower_bound(-sorted_values[::-1], grid_step)
    if low > high:  # The bounds can cross if there are few rows or few distinct values.
        low = sorted_values[row_count // 2]
        high = low
    clipped_values = sorted_values.clip(low, high)
    first_knot = low - grid_step / 2
    last_knot = high + grid_step / 2

    quantile_knots = np.unique(np.r_[first_knot, _compute_inner_knots(clipped_values, grid_step), last_knot])
    gaps = _find_gaps(clipped_values, grid_step)
    heaped_value_edges = _find_heaped_value_edges(sorted_values, quantile_knots, grid_step)
    knots = np.sort(np.r_[quantile_knots, gaps.ravel(), heaped_value_edges].clip(first_knot, last_knot))
    knots = knots[np.r_[True, np.diff(knots) > grid_step / 4]]  # Merge knots that differ by floating-point error.
    if len(knots) == 1:
        knots = np.r_[knots, np.nextafter(knots, np.inf)]

    # The small increments make the CDF strictly increasing, and therefore invertible.
    rows_below = np.r_[0, clipped_values.searchsorted(knots[1:-1]), row_count] + 1e-6 * np.arange(len(knots))
    return _ContinuousPart(knots, rows_below / rows_below[-1], _select_widest_gaps(gaps, clipped_values))


def _compute_lower_bound(sorted_values: np.ndarray, grid_step: float) -> float:
    """Return the lower bound of the samples, moved inward from the lowest `sorted_values` if few rows share those."""
    low_tail_maximum = float(sorted_values[MIN_GROUP_SIZE - 1])  # the largest of the `MIN_GROUP_SIZE` lowest values
    if (sorted_values == low_tail_maximum).sum() >= MIN_GROUP_SIZE:  # The value cannot identify an individual row.
        return low_tail_maximum
    if grid_step:  # Go about halfway to the next value, and by at least one step.
        step_count = max(1, (sorted_values[MIN_GROUP_SIZE] - low_tail_maximum) // (2 * grid_step))
        return low_tail_maximum + grid_step * step_count

    # An unrounded sample within the bounds almost never equals a training value, so the bound can be lower. It is the
    # reflection of `inner_value` about `low_tail_maximum`, but at least the mean of the two lowest values.
    inner_value = sorted_values[min(3 * MIN_GROUP_SIZE, len(sorted_values) - 1)]
    return max(2 * low_tail_maximum - inner_value, float(sorted_values[:2].mean()))


def _compute_inner_knots(sorted_values: np.ndarray, grid_step: float) -> np.ndarray:
    """Return knots at evenly spaced ranks, and at ranks that double from each end, which resolve the tails."""
    row_count = len(sorted_values)
    segment_count = int(min(2 * row_count ** (1 / 3), row_count / MIN_GROUP_SIZE))  # Rice's rule for histograms
    even_ranks = np.linspace(0, row_count, segment_count + 1)[1:-1].astype(int)
    tail_ranks = MIN_GROUP_SIZE * 2 ** np.arange(1, 30)
    tail_ranks = tail_ranks[tail_ranks < row_count / segment_count]
    ranks = np.r_[even_ranks, tail_ranks, row_count - tail_ranks]

    # A knot lies between values, never on one: at the edge of a grid cell, or else midway between two rows.
    if grid_step:
        return sorted_values[ranks] - grid_step / 2
    return (sorted_values[ranks - 1] + sorted_values[ranks]) / 2


def _find_gaps(sorted_values: np.ndarray, grid_step: float) -> np.ndarray:
    """Find the intervals between consecutive values that are far wider than the intervals around them.

    Returns:
        The lower and the upper edge of each gap, ascending, of shape `(gap_count, 2)`.
    """
    indices = np.arange(MIN_GROUP_SIZE, len(sorted_values) - MIN_GROUP_SIZE - 1)
    widths = sorted_values[indices + 1] - sorted_values[indices]
    # The total width of the `MIN_GROUP_SIZE` intervals on each side.
    surrounding_widths = sorted_values[indices + MIN_GROUP_SIZE + 1] - sorted_values[indices - MIN_GROUP_SIZE] - widths
    is_gap = widths > 1.5 * grid_step + 3 * surrounding_widths

    # Each cluster extends into the gap by the mean width of those intervals, and by at least half a grid step.
    padding = np.maximum(grid_step / 2, surrounding_widths[is_gap] / (2 * MIN_GROUP_SIZE))
    gap_indices = indices[is_gap]
    return np.column_stack([sorted_values[gap_indices] + padding, sorted_values[gap_indices + 1] - padding])


def _select_widest_gaps(gaps: np.ndarray, sorted_values: np.ndarray) -> np.ndarray:
    """Keep, in ascending order, up to `MAX_GAP_COUNT` gaps that are wider than a fifth of the interquartile range."""
    row_count = len(sorted_values)
    interquartile_range = sorted_values[3 * row_count // 4] - sorted_values[row_count // 4]
    widths = gaps[:, 1] - gaps[:, 0]
    gap_count = min(MAX_GAP_COUNT, (5 * widths > interquartile_range).sum())
    return gaps[np.sort(np.argsort(-widths)[:gap_count])]


def _find_heaped_value_edges(sorted_values: np.ndarray, knots: np.ndarray, grid_step: float) -> np.ndarray:
    """Return the edges of the grid cells of the heaped values, such as round prices, for use as knots.

    A value is *heaped* if its count differs by over three standard errors from what a CDF with only `knots` predicts.
    """
    if not grid_step:
        return np.empty(0)
    levels, counts = np.unique(sorted_values, return_counts=True)
    cell_edges = np.array([levels - grid_step / 2, levels + grid_step / 2])
    rows_below_cell, rows_through_cell = np.interp(cell_edges, knots, sorted_values.searchsorted(knots))
    expected_counts = rows_through_cell - rows_below_cell

    is_heaped = (counts >= MIN_GROUP_SIZE) & (np.abs(counts - expected_counts) > 3 * np.sqrt(expected_counts))
    heaped = np.flatnonzero(is_heaped)
    most_common_heaped = heaped[np.argsort(-counts[heaped], kind="stable")[:MAX_HEAPED_VALUE_COUNT]]
    return cell_edges[:, most_common_heaped].ravel()
