"""Detection of aggregate rows: the totals, subtotals and averages that spreadsheets contain among their data rows.

An aggregate row is recognized by its values: it equals the sum or the mean of other rows more closely than a data row
plausibly would. `aggregate_matching` computes the p-value of one match, and this module searches for matches.
"""

from __future__ import annotations

import math
import re
import warnings
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ifsgen.data.formatting import format_count
from ifsgen.data.tabular.aggregate_matching import AggregateMatcher, AggregateMatches
from ifsgen.data.tabular.table_source import TableSource

if TYPE_CHECKING:
    import pandas as pd

# The thresholds for p-values derive from these two significance levels.
STRICT_ALPHA = 1e-6  # the accepted probability of removing a data row
WEAK_ALPHA = 1e-2  # suffices for one of several rows that together reach the strict level

# Limits on the cost of the search.
MAX_COMPARED_COLUMNS = 12
MAX_BLOCK_SIZE = 8  # adjacent aggregate rows, such as Total, Average, Min and Max
MAX_GROUP_SIZE = 2**16  # rows in one subtotal
MAX_SKIPPED_ROWS = 3  # rows between two groups, such as the totals of a higher level
MAX_NESTING_DEPTH = 5
MAX_SINGLE_ROW_GROUPS = 8  # consecutive groups of one row
INITIAL_WINDOW_SIZE = 32  # the search for a subtotal starts with this many rows, and then multiplies them
WINDOW_GROWTH_FACTOR = 4

MIN_AGGREGATED_ROWS = 3  # a total or an average of fewer rows is too easily a coincidence
MIN_ISOLATED_GROUP_SIZE = 5  # in 1, 2, 3 and similar series, one row is the sum of a few rows before it
MAX_COMPARED_MAGNITUDE = 1e100  # the squares of larger values may overflow
PREFILTER_TOLERANCE = 0.1  # relative; wider than any match that `AggregateMatcher` accepts
SKIPPED_ROWS_PENALTY = 10  # a group starts after skipped rows only if that improves the p-value by this factor

MAX_LABEL_ASSISTED_P_VALUE = 0.2  # labels strengthen the evidence of matching values, but never replace it
AGGREGATE_WORD_P_VALUE = 1e-4  # the assumed probability that the label of a data row contains one of these words
AGGREGATE_WORD_REGEX = (
    r"(?i)\b(?:(?:sub-?)?totals?|sum|summe|somme|suma|gesamt|mean|average|avg|mittelwert|moyenne"
    r"|median|min|max|std|count)\b"
)
FINAL_ROW_LABEL_PATTERN = re.compile(r"(?i)\s*(grand )?(totals?|sum|mean|average)\s*:?\s*")
OTHER_STATISTICS = (
    np.nanmin,
    np.nanmax,
    np.nanmedian,
    np.nanstd,
    partial(np.nanstd, ddof=1),
    partial(np.nanvar, ddof=1),
)


def select_data_rows(
    numeric_columns: list[np.ndarray], label_columns: list[pd.Series], row_numbers: np.ndarray, source: TableSource
) -> np.ndarray:
    """Find the rows that are not aggregates, and add a note to `source` that lists the others.

    Args:
        numeric_columns: The table's columns of numbers, each of shape `(row_count,)`, with NaN for missing values.
        label_columns: Its columns of strings.
        row_numbers: The line number or the index of each row, for the note.
        source: The table's origin.

    Returns:
        A boolean mask of shape `(row_count,)` that is true for the data rows.
    """
    row_count = len(row_numbers)
    is_data = np.ones(row_count, bool)
    if numeric_columns and row_count > MIN_AGGREGATED_ROWS:
        values = np.column_stack(numeric_columns[:MAX_COMPARED_COLUMNS])
        values[np.abs(values) >= MAX_COMPARED_MAGNITUDE] = np.nan
        is_data = _search_all_levels(values, _compute_label_p_values(label_columns, row_count))
    if row_count > 1 and _has_final_total_label(label_columns):
        is_data[-1] = False

    skipped_rows = row_numbers[~is_data]
    if len(skipped_rows):
        source.notes.append(
            f"Skipped {format_count(len(skipped_rows), 'summary row')} of {source.name} "
            f"({source.format_rows(skipped_rows)}): totals or averages of other rows."
        )
    return is_data


def _search_all_levels(values: np.ndarray, label_p_values: np.ndarray) -> np.ndarray:
    """Return the mask of data rows. Once subtotals are removed, the next level's totals are sums of what remains."""
    is_data = np.ones(len(values), bool)
    # NumPy warns about columns that have only missing values, and about divisions whose NaN results mean "no match".
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning), np.errstate(all="ignore"):
        for _ in range(MAX_NESTING_DEPTH):
            search = _AggregateSearch(values, label_p_values[is_data])
            rows = search.find_boundary_block() or search.find_subtotals() or search.find_interior_totals()
            if not rows:
                break
            is_data[np.flatnonzero(is_data)[rows]] = False
            values = np.delete(values, rows, axis=0)
    return is_data


def _has_final_total_label(label_columns: list[pd.Series]) -> bool:
    """Return whether the last row's only label is a unique `Total` or similar.

    Such a row is removed even if its values match nothing, as happens for a weighted or outdated total.
    """
    labeled = [column for column in label_columns if isinstance(column.iloc[-1], str) and column.iloc[-1].strip()]
    if len(labeled) != 1:
        return False
    label = labeled[0].iloc[-1]
    return bool(FINAL_ROW_LABEL_PATTERN.fullmatch(label) and (labeled[0] == label).sum() == 1)


def _compute_label_p_values(label_columns: list[pd.Series], row_count: int) -> np.ndarray:
    """Return for each row the probability that a data row has such a missing, unique or `Total`-like label."""
    p_values = np.ones(row_count)
    for column in label_columns:
        indices, labels = column.factorize()
        is_missing = indices < 0
        label_counts = np.bincount(indices[~is_missing], minlength=len(labels))
        # A missing label has the index -1, which selects the appended False.
        is_unique = np.append(label_counts == 1, False)[indices]
        has_aggregate_word = np.append(np.asarray(labels.str.contains(AGGREGATE_WORD_REGEX), bool), False)[indices]

        for is_unusual, p_value in (
            (is_missing, is_missing.mean()),
            (is_unique, is_unique.mean()),
            (has_aggregate_word, AGGREGATE_WORD_P_VALUE),
        ):
            if is_unusual.mean() < 0.5:
                p_values[is_unusual] = np.minimum(p_values[is_unusual], p_value)
    return p_values


class _Subtotal(NamedTuple):
    """A row that matches the rows from `group_start` up to itself. Both are positions in the order of the scan."""

    group_start: int
    position: int
    p_value: float


class _AggregateSearch:
    """The searches for one level of aggregates. Each `find_` method returns row indices."""

    def __init__(self, values: np.ndarray, label_p_values: np.ndarray) -> None:
        self.values = values
        self.label_p_values = label_p_values
        self.row_count = len(values)
        self.matcher = AggregateMatcher(values)
        self.sums, self.counts = _sum_present_values(values)

    def find_boundary_block(self) -> list[int]:
        """Find the largest block of rows at the bottom or the top in which each row aggregates all the other rows."""
        for size in range(min(MAX_BLOCK_SIZE, self.row_count - MIN_AGGREGATED_ROWS), 0, -1):
            for block in (np.arange(self.row_count - size, self.row_count), np.arange(size)):
                if self._is_aggregate_block(block):
                    return block.tolist()
        return []

    def find_subtotals(self) -> list[int]:
        """Find subtotals below their groups, or else above them."""
        order = np.arange(self.row_count)
        return self._scan_subtotals(order) or self._scan_subtotals(order[::-1])

    def find_interior_totals(self) -> list[int]:
        """Find a total or an average of all the other rows, which sorting has moved in among them."""
        other_counts = np.maximum(self.counts - 1, 1)
        # If one of the n other values is an average, their sum exceeds the total by the factor n / (n − 1).
        average_factors = other_counts / np.maximum(other_counts - 1, 1)
        candidates = self._list_interior_candidates()

        totals = []
        averages = []
        for rows in np.array_split(candidates, 1 + len(candidates) // MAX_GROUP_SIZE):
            other_sums = self.sums - np.nan_to_num(self.values[rows])
            counts = np.tile(other_counts, (len(rows), 1))
            matches = self._match(rows, other_sums, counts)
            totals += self._select_interior_totals(rows, matches)
            totals += self._select_interior_totals(rows, self._match(rows, other_sums / average_factors, counts))
            averages += rows[~matches.is_sum & (matches.p_values * self.row_count < STRICT_ALPHA)].tolist()

        if totals:
            return sorted(set(totals))
        # Several rows at the mean are data rows whose missing values were imputed.
        return averages if len(averages) == 1 else []

    def _match(self, rows: np.ndarray, sums: np.ndarray, counts: np.ndarray) -> AggregateMatches:
        """Call `AggregateMatcher.match_sums_or_means`, and include the evidence of the labels."""
        p_values, is_sum = self.matcher.match_sums_or_means(rows, sums, counts)
        p_values = np.where(p_values < MAX_LABEL_ASSISTED_P_VALUE, p_values * self.label_p_values[rows], p_values)
        return AggregateMatches(p_values, is_sum)

    def _is_aggregate_block(self, block: np.ndarray) -> bool:
        block_sums, block_counts = _sum_present_values(self.values[block])
        data_sums = self.sums - block_sums
        data_counts = self.counts - block_counts
        repetitions = (len(block), 1)
        p_values = self._match(block, np.tile(data_sums, repetitions), np.tile(data_counts, repetitions)).p_values
        if p_values.min() > WEAK_ALPHA:
            return False

        # Next to a clear total or average, the remaining rows may be minima, medians and other statistics.
        is_unexplained = p_values > WEAK_ALPHA / 100
        if is_unexplained.any() and not is_unexplained.all():
            data = self.values[len(block) :] if block[0] == 0 else self.values[: -len(block)]
            statistic_p_values = self._match_other_statistics(block[is_unexplained], data, data_counts)
            p_values[is_unexplained] = np.minimum(p_values[is_unexplained], statistic_p_values)
        return bool(p_values.max() < WEAK_ALPHA / 10 and p_values.prod() < 10 * STRICT_ALPHA)

    def _match_other_statistics(self, rows: np.ndarray, data: np.ndarray, data_counts: np.ndarray) -> np.ndarray:
        """Return for each of `rows` the p-value of its best match with the counts or `OTHER_STATISTICS` of `data`."""
        statistics: list[Any] = [data_counts, *(function(data, axis=0) for function in OTHER_STATISTICS)]
        p_values = np.array(
            [min(self.matcher.match_statistic(row, statistic) for statistic in statistics) for row in rows]
        )
        return np.where(p_values < 1, p_values * self.label_p_values[rows], 1)

    def _list_interior_candidates(self) -> np.ndarray:
        """List the rows in which at least half of the cells are missing, or roughly the total or the mean."""
        match_counts = np.zeros(self.row_count, np.int8)
        for index, column in enumerate(self.values.T):
            tolerances = PREFILTER_TOLERANCE * np.maximum(np.abs(column), self.matcher.interquartile_ranges[index])
            # A total is half of the sum of the column that contains it.
            is_near_total = np.abs(column - self.sums[index] / 2) <= tolerances
            is_near_mean = np.abs(column - self.sums[index] / self.counts[index]) <= tolerances
            match_counts += is_near_total | is_near_mean | np.isnan(column)
        return np.flatnonzero(2 * match_counts >= self.values.shape[1])

    def _select_interior_totals(self, rows: np.ndarray, matches: AggregateMatches) -> list[int]:
        """Apply a Bonferroni correction. Alpha is higher than for averages, because data is rarely near the total."""
        return rows[matches.is_sum & (matches.p_values * self.row_count < 100 * STRICT_ALPHA)].tolist()

    def _scan_subtotals(self, order: np.ndarray) -> list[int]:
        """Find the subtotals that follow their groups when the rows are visited in `order`."""
        subtotals: list[_Subtotal] = []
        repeated_positions: list[int] = []  # the subtotals of single-row groups
        start = 0
        while True:
            pairs_end = self._skip_single_row_groups(order, start)
            group_starts = sorted({*range(start, start + MAX_SKIPPED_ROWS + 1), pairs_end})
            subtotal = self._find_next_subtotal(order, group_starts)
            group_start = subtotal.group_start if subtotal else pairs_end
            repeated_positions += range(start + 1, min(pairs_end, group_start), 2)
            if subtotal is None:
                break

            # A weak match that no group follows directly may be a data row, with the true subtotal after it.
            if subtotals and subtotals[-1].p_value > STRICT_ALPHA and group_start not in (start, pairs_end):
                subtotals.pop()
            subtotals.append(subtotal)
            start = subtotal.position + 1

        # Weak matches suffice if their groups cover the whole table, which coincidences do not.
        covers_table = len(subtotals) > 1 and self.row_count - pairs_end <= MAX_SKIPPED_ROWS
        if covers_table and math.prod(subtotal.p_value for subtotal in subtotals) < STRICT_ALPHA**1.5:
            return order[[subtotal.position for subtotal in subtotals] + repeated_positions].tolist()

        significant = [subtotal for subtotal in subtotals if subtotal.p_value < STRICT_ALPHA / 100]
        if len(significant) == 1 and significant[0].position - significant[0].group_start < MIN_ISOLATED_GROUP_SIZE:
            return []
        return order[[subtotal.position for subtotal in significant]].tolist()

    def _skip_single_row_groups(self, order: np.ndarray, start: int) -> int:
        """Return the position after the pairs of equal rows at `start`: the subtotal of one row repeats that row."""
        position = start
        while position < start + 2 * MAX_SINGLE_ROW_GROUPS and position + 1 < self.row_count:
            row, next_row = self.values[order[position : position + 2]]
            is_equal = row == next_row
            if not (is_equal & (row != 0)).any() or not (is_equal | np.isnan(next_row)).all():
                break
            position += 2
        return position

    def _find_next_subtotal(self, order: np.ndarray, group_starts: list[int]) -> _Subtotal | None:
        """Find the first row that aggregates the rows from one of the sorted `group_starts` up to itself."""
        window_start = group_starts[0]
        scanned_count = 0
        window_size = INITIAL_WINDOW_SIZE
        while window_start + scanned_count < self.row_count and scanned_count < MAX_GROUP_SIZE:
            window = self.values[order[window_start : window_start + window_size]]
            zero_row = np.zeros((1, window.shape[1]))
            prefix_sums = np.concatenate([zero_row, np.nancumsum(window, axis=0)])
            prefix_counts = np.concatenate([zero_row, np.cumsum(~np.isnan(window), axis=0)])

            # Each candidate is a group `window[start:end]` of at least two rows, with `window[end]` as its subtotal.
            start_offsets = np.subtract(group_starts, window_start)
            end_grid, start_grid = np.meshgrid(np.arange(scanned_count, len(window)), start_offsets)
            is_candidate = end_grid - start_grid > 1
            ends = end_grid[is_candidate]
            starts = start_grid[is_candidate]

            sums = prefix_sums[ends] - prefix_sums[starts]
            counts = prefix_counts[ends] - prefix_counts[starts]
            # Every row of a group was tested as its subtotal, hence the Bonferroni correction by the group's size.
            p_values = self._match(order[window_start + ends], sums, counts).p_values * (ends - starts)
            best = _select_subtotal_candidate(starts, ends, p_values)
            if best is not None:
                return _Subtotal(
                    window_start + int(starts[best]), window_start + int(ends[best]), float(p_values[best])
                )

            scanned_count = window_size
            window_size = min(WINDOW_GROWTH_FACTOR * window_size, MAX_GROUP_SIZE)
        return None


def _select_subtotal_candidate(starts: np.ndarray, ends: np.ndarray, p_values: np.ndarray) -> int | None:
    """Return the index of the best among the earliest matching candidates, or None if no candidate matches."""
    matches = np.flatnonzero(p_values < WEAK_ALPHA)
    if not len(matches):
        return None

    earliest = matches[ends[matches].argmin()]
    is_contender = ends[matches] == ends[earliest]
    # A weak match may be a coincidence just before the true subtotal, so much better later matches also compete.
    if p_values[earliest] > STRICT_ALPHA:
        is_contender |= p_values[matches] < p_values[earliest] * WEAK_ALPHA**2

    contenders = matches[is_contender]
    penalties = np.where(starts[contenders] > 0, SKIPPED_ROWS_PENALTY, 1)
    return int(contenders[(p_values[contenders] * penalties).argmin()])


def _sum_present_values(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sum and the count of the values in each column that are not NaN."""
    is_present = ~np.isnan(values)
    return np.sum(values, axis=0, where=is_present), is_present.sum(axis=0)
