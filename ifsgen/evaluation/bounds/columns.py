"""An upper bound on the error of each column of a table, valid for any number of rows.

It compares decoded samples with raw held-out rows. A column's distance is the largest difference between the
probabilities that the two distributions give to one event, over some class of events. At the worst event, this is a
difference of two means of indicators, so Hoeffding's inequality gives the same margin for every class. A new kind of
column therefore needs only its own empirical distance.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

# Beyond this many samples for each held-out row, the margin barely decreases.
SAMPLES_PER_ROW = 5
# This limits the time spent decoding.
MAX_SAMPLES = 10_000


class ColumnData(NamedTuple):
    """The raw data that the column bounds need, for a model of points or of a table.

    Attributes:
        names: The column names.
        rows: The first held-out rows before encoding, of shape `(row_count, column_count)`.
        decode: A function from latents to rows of that form.
        categories: The names of the categorical columns, whose values have no order.
    """

    names: list[str]
    rows: np.ndarray
    decode: Callable[[Tensor], np.ndarray]
    categories: Collection[str] = ()


@dataclass(frozen=True)
class ColumnBound:
    """The empirical distance between a column's samples and its held-out values, and an upper bound on the true one."""

    estimate: float
    bound: float


def compute_column_bounds(
    names: list[str], rows: np.ndarray, samples: np.ndarray, alpha: float, categories: Collection[str] = ()
) -> dict[str, ColumnBound]:
    """Bound the distance of every column. The bounds hold simultaneously with probability `1 − alpha`.

    For `J` columns, `n` rows and `m` samples, each bound is the estimate plus `√(ln(J / alpha) (1/n + 1/m) / 2)`.

    Args:
        names: The column names.
        rows: Independent held-out rows, of shape `(n, J)`.
        samples: Independent decoded samples, of shape `(m, J)`.
        alpha: The significance level.
        categories: The columns to measure in total variation. The others are measured in the Kolmogorov distance.
    """
    margin = math.sqrt(math.log(len(names) / alpha) * (1 / len(rows) + 1 / len(samples)) / 2)
    bounds = {}
    for name, real_values, sampled_values in zip(names, rows.T, samples.T, strict=True):
        compute_distance = compute_total_variation if name in categories else compute_kolmogorov_distance
        estimate = compute_distance(real_values, sampled_values)
        bounds[name] = ColumnBound(estimate, min(1.0, estimate + margin))
    return bounds


def compute_kolmogorov_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Return the largest difference between the empirical CDFs of two 1-D arrays. NaN counts as the greatest value."""
    first = np.sort(first)
    second = np.sort(second)
    thresholds = np.concatenate([first, second])
    first_cdf = first.searchsorted(thresholds, "right") / len(first)
    second_cdf = second.searchsorted(thresholds, "right") / len(second)
    return float(np.abs(first_cdf - second_cdf).max())


def compute_total_variation(first: np.ndarray, second: np.ndarray) -> float:
    """Return the total variation distance `½ Σ_v |p(v) − q(v)|` between the value frequencies of two 1-D arrays."""
    value_indices = np.unique(np.concatenate([first, second]), return_inverse=True)[1]
    signed_weights = np.repeat([1 / len(first), -1 / len(second)], [len(first), len(second)])
    return float(np.abs(np.bincount(value_indices, signed_weights)).sum() / 2)
