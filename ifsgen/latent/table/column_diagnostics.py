"""Heuristics that detect a discrete, bounded or heavy-tailed numeric column, for which `TableSpace` is suited."""

import numpy as np
from scipy.special import ndtr

from ifsgen.data.tabular.rounding import infer_decimals, infer_grid_step
from ifsgen.latent.table.marginals import find_spikes, has_few_levels

NORMAL_INTERDECILE_RANGE = 2.563  # between the 10% and the 90% quantile of the standard normal distribution
MIN_EXPECTED_TAIL_ROWS = 12  # If this many rows are expected beyond a bound, their absence is not chance.

# Ratios between the widths of the central 50%, 90% and 98% intervals of a column.
# For a normal distribution these two ratios are 2.4 and 1.4, and for a Cauchy distribution 6.3 and 5.0.
MIN_90_TO_50_RANGE_RATIO = 5
MIN_98_TO_90_RANGE_RATIO = 2.5


def is_discrete(values: np.ndarray, min_spike_fraction: float) -> bool:
    """Return whether a non-constant column has few distinct values, or a spike in `min_spike_fraction` of its rows."""
    levels, counts = np.unique(values, return_counts=True)
    if len(levels) <= 1:
        return False
    decimals = infer_decimals(levels)
    grid_step = 0.0 if decimals is None else infer_grid_step(levels, decimals)
    largest_spike_count = counts[find_spikes(levels, counts, grid_step)].max(initial=0)
    return has_few_levels(counts) or largest_spike_count >= min_spike_fraction * len(values)


def has_hard_bound(values: np.ndarray) -> bool:
    """Return whether the density drops abruptly to zero at the minimum or at the maximum, as a uniform one does."""
    return _has_hard_lower_bound(values) or _has_hard_lower_bound(-values)


def _has_hard_lower_bound(values: np.ndarray) -> bool:
    minimum = values.min()
    first_decile, second_decile, median, last_decile = np.quantile(values, [0.1, 0.2, 0.5, 0.9])
    if last_decile <= first_decile:
        return False

    # The number of rows that a normal distribution with the same median and deciles would have below the minimum.
    std = (last_decile - first_decile) / NORMAL_INTERDECILE_RANGE
    expected_tail_rows = len(values) * ndtr((minimum - median) / std)
    # A mixture of two clusters also lacks those rows, but its density decreases toward the minimum.
    is_dense_at_minimum = first_decile - minimum < 2 * (second_decile - first_decile)
    return bool(expected_tail_rows > MIN_EXPECTED_TAIL_ROWS and is_dense_at_minimum)


def is_heavy_tailed(values: np.ndarray) -> bool:
    """Return whether the ranges of the central 50%, 90% and 98% of the values exceed both minimum ratios.

    They do for a Cauchy distribution. One distant cluster raises only one of the two ratios.
    """
    range_50 = _compute_central_range(values, tail_probability=0.25)
    range_90 = _compute_central_range(values, tail_probability=0.05)
    range_98 = _compute_central_range(values, tail_probability=0.01)
    return bool(range_90 > MIN_90_TO_50_RANGE_RATIO * range_50 and range_98 > MIN_98_TO_90_RANGE_RATIO * range_90)


def _compute_central_range(values: np.ndarray, tail_probability: float) -> float:
    low, high = np.quantile(values, [tail_probability, 1 - tail_probability])
    return high - low
