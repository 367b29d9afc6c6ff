"""Inference of the decimals and the grid step to which a column of numbers was rounded."""

import numpy as np

# A fraction with more significant digits than these was computed, not rounded.
MAX_FLOAT64_DIGITS = 12
MAX_FLOAT32_DIGITS = 6
MAX_EXACT_INTEGER = 2.0**53  # float64 represents every integer below this
TOLERANCE_ULPS = 4  # arithmetic on rounded float64 numbers, as in 0.1 + 0.2, changes the last bits
PROBE_SIZE = 64  # a wrong number of decimals usually fails on the first values, which saves a pass over the column


def infer_decimals(values: np.ndarray) -> int | None:
    """Return the minimum number of decimals that represents all the finite `values`, or None if they are unrounded.

    >>> infer_decimals(np.array([0.1 + 0.2, 1.25]))
    2
    """
    max_magnitude = float(np.abs(values).max(initial=0))
    max_digits = MAX_FLOAT32_DIGITS if values.dtype == np.float32 else MAX_FLOAT64_DIGITS

    for decimals in range(MAX_FLOAT64_DIGITS + 1):
        limit = 10.0**max_digits if decimals else MAX_EXACT_INTEGER
        if max_magnitude * 10.0**decimals >= limit:
            break
        if _is_rounded(values[:PROBE_SIZE], decimals) and _is_rounded(values, decimals):
            return decimals
    return None


def infer_grid_step(levels: np.ndarray, decimals: int) -> float:
    """Return the largest step of a regular grid that contains `levels`.

    Args:
        levels: Sorted, distinct values, of shape `(level_count,)`.
        decimals: The number of decimals to which `levels` are rounded.

    >>> infer_grid_step(np.array([0.5, 0.75, 2.0]), decimals=2)
    0.25
    """
    scale = 10.0**decimals
    integers = np.rint(levels * scale).astype(np.int64)
    return max(1, int(np.gcd.reduce(np.diff(integers)))) / scale


def _is_rounded(values: np.ndarray, decimals: int) -> bool:
    is_exact = decimals == 0 or values.dtype == np.float32
    tolerance = 0 if is_exact else TOLERANCE_ULPS * np.spacing(np.abs(values))
    rounded = values.astype(np.float64).round(decimals).astype(values.dtype)
    return bool((np.abs(rounded - values) <= tolerance).all())
