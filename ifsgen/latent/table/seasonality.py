"""Weekday and hour effects in a column of dates, so that samples avoid weekends or nights if the data does."""

from typing import NamedTuple

import numpy as np

from ifsgen.data.tabular.dates import SECONDS_PER_DAY, SECONDS_PER_HOUR

MIN_PERIOD_COUNT = 4  # The data must span more periods than this, or a trend could be mistaken for seasonality.
MAX_SEASONAL_KNOTS = 200_000  # The CDF needs a knot for each day or hour that the data spans.
MIN_DISPERSION_INDEX = 4  # the variance of a cycle's counts over their mean; it is about 1 if they differ by chance
PSEUDOCOUNT = 1e-3  # keeps the CDF strictly increasing on the weekdays and hours without data


class _Cycle(NamedTuple):
    """A period, such as a week, that consists of `slot_count` *slots* of equal length, such as days."""

    slot_seconds: int
    slot_count: int

    def compute_slot_indices(self, timestamps: np.ndarray) -> np.ndarray:
        """Return the index within the period of the slot that contains each timestamp."""
        return (timestamps // self.slot_seconds % self.slot_count).astype(np.intp)


CYCLES = (_Cycle(SECONDS_PER_DAY, 7), _Cycle(SECONDS_PER_HOUR, 24))  # the days of a week, and the hours of a day


def add_seasonality(
    knots: np.ndarray, cdf_values: np.ndarray, timestamps: np.ndarray, grid_step: float
) -> tuple[np.ndarray, np.ndarray]:
    """Refine a CDF of dates, so that weekdays and hours have the frequencies that they have in the data.

    The probability between two of the given knots does not change. It is redistributed among the days or hours there.

    Args:
        knots: The knots of the CDF, in seconds.
        cdf_values: Its values at the `knots`.
        timestamps: The training values, in seconds.
        grid_step: The number of seconds to which they were rounded, or 0.

    Returns:
        The knots and the values of the refined CDF. They are the given ones if the data shows no seasonality.
    """
    slot_counts = _count_timestamps_by_slot(timestamps, knots[-1] - knots[0], grid_step)
    if not slot_counts:
        return knots, cdf_values

    # Add a knot at the start of every slot. Like all knots, it is half a grid step before the first value after it.
    slot_seconds = min(cycle.slot_seconds for cycle in slot_counts)
    if grid_step == slot_seconds:
        first_slot_knot = knots[0]
    else:
        first_slot_knot = (knots[0] // slot_seconds + 1) * slot_seconds - grid_step / 2
    fine_knots = np.union1d(knots, np.arange(first_slot_knot, knots[-1], slot_seconds))

    # The weight of a fine segment is its length times the counts of its weekday and of its hour.
    weights = np.diff(fine_knots)
    midpoints = (fine_knots[1:] + fine_knots[:-1]) / 2
    for cycle, counts in slot_counts.items():
        # A midpoint can be a grid value at the very start of a slot. Without the shift, floating-point error
        # could assign it to the previous slot.
        weights *= counts[cycle.compute_slot_indices(midpoints + grid_step / 4)] + PSEUDOCOUNT

    coarse_segments = knots.searchsorted(midpoints) - 1
    probability_per_weight = np.diff(cdf_values) / np.bincount(coarse_segments, weights)
    probabilities = weights * probability_per_weight[coarse_segments]
    return fine_knots, np.r_[0, probabilities.cumsum()] / probabilities.sum()


def _count_timestamps_by_slot(
    timestamps: np.ndarray, span_seconds: float, grid_step: float
) -> dict[_Cycle, np.ndarray]:
    """Return the number of timestamps in each slot, for the cycles whose counts differ by more than chance."""
    slot_counts = {}
    for cycle in CYCLES:
        min_span = MIN_PERIOD_COUNT * cycle.slot_count * cycle.slot_seconds
        max_span = MAX_SEASONAL_KNOTS * cycle.slot_seconds
        if grid_step <= cycle.slot_seconds and min_span < span_seconds < max_span:
            counts = np.bincount(cycle.compute_slot_indices(timestamps), minlength=cycle.slot_count)
            if counts.var() > MIN_DISPERSION_INDEX * counts.mean():
                slot_counts[cycle] = counts
    return slot_counts
