"""The limits on the constructor's arguments, and the functions that enforce them."""

from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ifsgen.config import validate_range
from ifsgen.errors import IfsgenError

# Together, these two keep the matrices of a system within about 2 GB.
MAX_MAP_COUNT = 4096
MAX_DIMENSION = 256
MAX_MAGNITUDE = 1e100  # squared distances must stay finite in float64
MAX_LEVEL = 200  # applies to maps that contract so weakly that rounding error sets no lower limit on k
MAX_ARRAY_SIZE = 200_000_000  # values in one array of points, which is 1.6 GB in float64


def validate_number[Number: (int, float)](name: str, value: Any, low: Number, high: Number) -> Number:
    """Return `value` converted to the type of `low`.

    Raises:
        IfsgenError: If `value` is not a number in `[low, high]`, or if `low` is an int and `value` is not.
    """
    expected_type, description = (Integral, "an integer") if isinstance(low, int) else (Real, "a number")
    if isinstance(value, bool) or not isinstance(value, expected_type):
        raise IfsgenError(f"{name} is {value!r}; give {description}.")
    validate_range(name, value, low, high)  # type: ignore[arg-type]
    return type(low)(value)  # type: ignore[call-overload]


def validate_level(k: Any) -> int:
    """Return the level `k`, the number of times that the maps are applied to C₀, as an int in `[1, MAX_LEVEL]`."""
    return validate_number("k", k, 1, MAX_LEVEL)


def to_finite_array(value: ArrayLike, name: str) -> np.ndarray:
    """Return a float64 copy of `value`, which error messages call `name`.

    Raises:
        IfsgenError: If `value` is ragged or not real, or has an entry that is NaN or exceeds `MAX_MAGNITUDE`.
    """
    try:
        array = np.asarray(value).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError, RuntimeError) as error:
        raise IfsgenError(f"{name} must be an array of real numbers, with rows of equal length") from error
    if not (np.abs(array) <= MAX_MAGNITUDE).all():
        raise IfsgenError(
            f"{name} must be finite and at most {MAX_MAGNITUDE:g} in magnitude; remove or rescale the other values"
        )
    return array


def validate_points(value: ArrayLike, dimension: int, name: str = "the points") -> np.ndarray:
    """Return `value` as a nonempty float64 array of shape `(point_count, dimension)`.

    If `dimension` is 1, a flat array is read as a list of points. Error messages call the array `name`.
    """
    points = to_finite_array(value, name)
    if points.ndim == 1 and dimension == 1:
        points = points[:, None]
    if points.ndim != 2 or points.shape[1] != dimension or not len(points):
        raise IfsgenError(
            f"{name} have shape {points.shape} but the system is {dimension}-dimensional; "
            f"give at least one row of {dimension} coordinates, or choose another system"
        )
    return points
