"""Approximate p-values for the match between a row and a total, a mean or another statistic of other rows.

The null hypothesis is that the row is data. A cell's p-value estimates the probability that a value from its column
lies as close to the statistic as this cell does. The p-value of a row combines those of its cells, and is 1 if the
row does not match. These are heuristic scores, which `aggregate_rows` compares with conservative thresholds.
"""

from typing import NamedTuple

import numpy as np

MAX_SAMPLE_ROWS = 5000  # suffices to estimate the distribution of each column
MAX_MISMATCHED_CELLS = 2  # a row of totals may also hold a year or a ratio
PARTIAL_MATCH_PENALTY = 100  # multiplies the p-value of a row that has such cells
MIN_MEAN_COUNT = 3  # the mean of two rows is also the middle of any arithmetic sequence
MAX_RELATIVE_ROUNDING = 0.05  # a match to fewer than about two significant digits is no evidence
RELATIVE_FLOAT_ERROR = 1e-11  # of a long sum in float64
STATISTIC_TOLERANCE_DIVISOR = 100  # minima, medians and the like must match to 1/100 of the column's resolution
MIN_EIGENVALUE = 0.05  # of the rank correlation matrix; smaller ones indicate columns that determine each other
RESOLUTION_QUANTILE = 0.25  # a low quantile, because some values end in zeros by chance
POWERS_OF_TEN = 10.0 ** np.arange(-15, 16)
DIGIT_TOLERANCE = 1e-14  # the relative error of dividing a float64 by a power of ten
DENSITY_WINDOW_DIVISOR = 20  # the local density is estimated from 1/20 of the sample on either side
TAIL_SIZE = 3  # values that are ignored at either end of a column, because they may be totals themselves


class AggregateMatches(NamedTuple):
    """For each candidate row, the p-value of its match, and whether it matches a sum rather than only means."""

    p_values: np.ndarray
    is_sum: np.ndarray


class AggregateMatcher:
    """Compares rows of a table with aggregates of its other rows.

    Attributes:
        values: The table, of shape `(row_count, column_count)`, with NaN for missing values.
        sorted_columns: A sorted sample of the present values of each column.
        resolutions: The typical value of the last digit in each column, such as 0.01 for prices.
        interquartile_ranges: The scale of each column.
        midranges: The mean of each column's minimum and maximum.
        independent_column_count: The effective number of independent columns.
    """

    def __init__(self, values: np.ndarray) -> None:
        sample = values[:: 1 + len(values) // MAX_SAMPLE_ROWS]
        self.values = values
        self.sorted_columns = [_sort_present_values(column) for column in sample.T]
        self.resolutions = np.array([_estimate_resolution(column) for column in self.sorted_columns])
        self.interquartile_ranges = np.array(
            [np.subtract(*np.quantile(column, [0.75, 0.25])) for column in self.sorted_columns]
        )
        self.midranges = (np.fmin.reduce(values) + np.fmax.reduce(values)) / 2
        self.independent_column_count = _count_independent_columns(sample, self.sorted_columns)

    def match_sums_or_means(self, rows: np.ndarray, sums: np.ndarray, counts: np.ndarray) -> AggregateMatches:
        """Test whether each cell of the candidate `rows` equals the sum or the mean of a group of other rows.

        Args:
            rows: The indices of the candidates, of shape `(candidate_count,)`.
            sums: The column sums of each candidate's group, of shape `(candidate_count, column_count)`.
            counts: The number of present values in each sum, of the same shape.
        """
        cells = self.values[rows]
        counts = np.maximum(counts, 1)
        # A spreadsheet sums exact values but may display them rounded. The rounding errors add up as a random walk.
        sum_errors = self.resolutions * np.minimum(counts / 2, np.sqrt(counts))

        # A cheap test with wide tolerances rejects most candidates.
        max_rounding = self._compute_max_rounding(cells)
        is_near_sum = np.abs(cells - sums) <= max_rounding + sum_errors
        is_near_mean = np.abs(cells - sums / counts) <= max_rounding + self.resolutions
        near = np.flatnonzero(_has_enough_matches(is_near_sum | is_near_mean, ~np.isnan(cells)))

        p_values = np.ones(len(rows))
        is_sum = np.zeros(len(rows), bool)
        if len(near):
            p_values[near], is_sum[near] = self._match_near_rows(rows[near], sums[near], counts[near], sum_errors[near])
        return AggregateMatches(np.minimum(p_values, 1), is_sum)

    def match_statistic(self, row: int, statistic: np.ndarray) -> float:
        """Return the p-value of every present cell of `row` matching `statistic`, of shape `(column_count,)`."""
        tolerances = self.resolutions[None] / STATISTIC_TOLERANCE_DIVISOR
        cell_p_values = self._compute_cell_p_values(np.array([row]), statistic[None], tolerances)
        if (np.isnan(cell_p_values) != np.isnan(self.values[row])).any():
            return 1.0
        return float(self._combine_p_values(cell_p_values)[0])

    def _match_near_rows(
        self, rows: np.ndarray, sums: np.ndarray, counts: np.ndarray, sum_errors: np.ndarray
    ) -> AggregateMatches:
        cells = self.values[rows]
        is_present = ~np.isnan(cells)
        sum_p_values = self._compute_cell_p_values(rows, sums, sum_errors)
        mean_p_values = self._compute_cell_p_values(rows, sums / counts, sum_errors / counts)

        # The center of a grid, or of any symmetric design, is exactly the mean of the other points.
        is_central = np.abs(cells - self.midranges) <= self.resolutions / 2
        mean_p_values[(is_central | (counts < MIN_MEAN_COUNT)) & ~np.isnan(mean_p_values)] = 1

        cell_p_values = np.fmin(sum_p_values, mean_p_values)
        is_full_match = (~np.isnan(cell_p_values) == is_present).all(axis=1)
        # Only sums may match partially. A partial match with means is a data row whose missing values were imputed.
        is_partial_match = _has_enough_matches(~np.isnan(sum_p_values), is_present)
        p_values = np.select(
            [is_full_match, is_partial_match],
            [self._combine_p_values(cell_p_values), PARTIAL_MATCH_PENALTY * self._combine_p_values(sum_p_values)],
            default=1,
        )
        return AggregateMatches(p_values, is_sum=(sum_p_values < np.fmin(mean_p_values, 1)).any(axis=1))

    def _compute_max_rounding(self, cells: np.ndarray) -> np.ndarray:
        """Return the largest rounding error that is accepted in each cell."""
        scales = np.maximum(np.abs(cells), self.interquartile_ranges)
        return np.maximum(MAX_RELATIVE_ROUNDING * scales, self.resolutions / 2)

    def _compute_cell_p_values(self, rows: np.ndarray, expected: np.ndarray, tolerances: np.ndarray) -> np.ndarray:
        """Return the p-value of each cell of `rows`, or NaN if it is missing or does not match `expected`.

        A cell matches if it is within its own rounding error, plus `tolerances`, of the expected value.
        """
        cells = self.values[rows]
        digit_values = _compute_last_digit_values(cells)
        max_rounding = self._compute_max_rounding(cells)
        float_errors = RELATIVE_FLOAT_ERROR * np.abs(cells)
        errors = np.abs(cells - expected)
        is_match = errors <= np.minimum(digit_values / 2, max_rounding) + tolerances + float_errors

        # Trailing zeros before the decimal point may be rounding, as in 6.06E+06, but are usually exact.
        likely_rounding = np.minimum(digit_values, np.maximum(self.resolutions, 1)) / 2
        radii = np.maximum(errors, np.minimum(likely_rounding, max_rounding) + float_errors)
        p_values = np.column_stack(
            [
                _estimate_interval_probabilities(sorted_column, cells[:, index], radii[:, index])
                for index, sorted_column in enumerate(self.sorted_columns)
            ]
        )

        for direction in (-1, 1):
            p_values = np.fmax(p_values, self._compute_series_p_values(rows, radii, direction))
        p_values[cells == 0] = 1  # zeros are common, and so are sums and means of zero
        return np.where(is_match, np.minimum(p_values, 1), np.nan)

    def _compute_series_p_values(self, rows: np.ndarray, radii: np.ndarray, direction: int) -> np.ndarray:
        """Return the p-values under the hypothesis that each column is a smooth series.

        A cell of such a series is close to the two cells above it (`direction=-1`) or below it (`direction=1`), or
        continues them with the same difference or ratio, so a match is much less surprising.
        """
        last_row = len(self.values) - 1
        second_rows = rows + 2 * direction
        has_neighbors = ((second_rows >= 0) & (second_rows <= last_row))[:, None]
        cells = self.values[rows]
        first = self.values[np.clip(rows + direction, 0, last_row)]
        second = self.values[np.clip(second_rows, 0, last_row)]

        constant_errors = (np.abs(cells - first) + np.abs(cells - second)) / 2
        linear_errors = np.abs(cells - 2 * first + second)
        geometric_errors = np.abs(cells - first * first / second)
        smallest_errors: np.ndarray = np.fmin.reduce([constant_errors, linear_errors, geometric_errors])
        prediction_errors = np.maximum(smallest_errors, radii)

        typical_steps = np.fmax(np.abs(first - second), np.maximum(self.interquartile_ranges, self.resolutions))
        p_values = radii / prediction_errors * np.minimum(1, typical_steps / prediction_errors)
        return np.where(has_neighbors, p_values, 0)

    def _combine_p_values(self, cell_p_values: np.ndarray) -> np.ndarray:
        """Multiply the p-values in each row, with an exponent that discounts dependent columns."""
        informative_counts = np.maximum((cell_p_values < 1).sum(axis=1), 1)
        return np.nanprod(cell_p_values, axis=1) ** np.minimum(1, self.independent_column_count / informative_counts)


def _sort_present_values(column: np.ndarray) -> np.ndarray:
    """Sort the values that are not NaN. A column without any gets a single zero."""
    present_values = np.sort(column[~np.isnan(column)])
    return present_values if len(present_values) else np.zeros(1)


def _estimate_resolution(column: np.ndarray) -> float:
    if not column.any():
        return 1.0
    return float(np.quantile(_compute_last_digit_values(column[column != 0]), RESOLUTION_QUANTILE))


def _count_independent_columns(sample: np.ndarray, sorted_columns: list[np.ndarray]) -> int:
    """Return the numerical rank of the rank correlation matrix, in which centimeters and inches count once."""
    columns = zip(sorted_columns, np.nan_to_num(sample.T), strict=True)
    ranks = np.array([np.searchsorted(sorted_column, column) for sorted_column, column in columns])
    centered_ranks = ranks - ranks.mean(axis=1, keepdims=True)
    unit_ranks = centered_ranks / np.maximum(np.linalg.norm(centered_ranks, axis=1, keepdims=True), 1)
    return max(1, int((np.linalg.eigvalsh(unit_ranks @ unit_ranks.T) > MIN_EIGENVALUE).sum()))


def _has_enough_matches(is_match: np.ndarray, is_present: np.ndarray) -> np.ndarray:
    """Return whether each row has a matching cell, and neither more mismatches than matches nor too many."""
    match_counts = is_match.sum(axis=1)
    mismatch_counts = is_present.sum(axis=1) - match_counts
    return (match_counts > 0) & (mismatch_counts <= np.minimum(MAX_MISMATCHED_CELLS, match_counts))


def _compute_last_digit_values(values: np.ndarray) -> np.ndarray:
    """Return the power of ten of each value's last nonzero digit: 0.01 for 1.25, and 100 for 1200."""
    distinct_values = np.unique(values)
    digit_values = np.full(len(distinct_values), POWERS_OF_TEN[0])
    for power in POWERS_OF_TEN:
        multiples = distinct_values / power
        digit_values[np.abs(multiples - np.rint(multiples)) <= DIGIT_TOLERANCE * np.abs(multiples)] = power
    return digit_values[np.searchsorted(distinct_values, values)]


def _estimate_interval_probabilities(sorted_column: np.ndarray, centers: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Estimate the probability that another value of a column lies within `radii` of `centers`, which are its cells.

    The result is the larger of a nearest-neighbor density estimate and the observed fraction of other values.
    """
    count = len(sorted_column)
    window_size = 1 + count // DENSITY_WINDOW_DIVISOR
    ranks = np.searchsorted(sorted_column, centers)
    low_ranks = np.clip(ranks - window_size, 0, count - 1)
    high_ranks = np.clip(ranks + window_size, 0, count - 1)
    spans = np.maximum(sorted_column[high_ranks], centers) - np.minimum(sorted_column[low_ranks], centers)
    probabilities = (high_ranks - low_ranks + 1) / count * 2 * radii / np.maximum(spans, radii)

    # Far beyond the other values, the density is assumed to decay as 1 / distance², like a Cauchy distribution's.
    median = sorted_column[count // 2]
    tail_size = min(TAIL_SIZE, count // 2)
    tail_start = max(sorted_column[-1 - tail_size] - median, median - sorted_column[tail_size])
    distances = np.abs(centers - median)
    tail_masses = (tail_size + 1) / count * np.maximum(tail_start, 2 * radii) / distances
    tail_probabilities = tail_masses * 2 * radii / distances
    probabilities = np.where(distances > 2 * tail_start, np.fmin(probabilities, tail_probabilities), probabilities)

    interval_ends = np.searchsorted(sorted_column, centers + radii, side="right")
    interval_starts = np.searchsorted(sorted_column, centers - radii)
    return np.maximum(probabilities, (interval_ends - interval_starts - 1) / count)
