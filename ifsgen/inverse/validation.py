"""Validation of the arguments of the package's entry points."""

from ifsgen.config import validate_range
from ifsgen.constructor.affine import AffineSystem
from ifsgen.constructor.validation import to_finite_array
from ifsgen.errors import IfsgenError
from ifsgen.inverse.packing import FloatArray
from ifsgen.systems.affine import AffineMaps

MAX_MAP_COUNT = 32  # a descent step takes time cubic in the number of maps
MAX_DIM = 3  # the grids of the Fourier loss and of the histogram loss grow exponentially with the dimension


def validate_points(points: FloatArray) -> FloatArray:
    """Return `points` as a finite float64 array of shape `(point_count, dim)`, or raise `IfsgenError`."""
    points = to_finite_array(points, "the points")
    if points.ndim != 2 or len(points) < 2 or not 1 <= points.shape[1] <= MAX_DIM:
        raise IfsgenError(
            f"the affine map search requires at least 2 points in 1 to {MAX_DIM} dimensions, "
            f"got an array of shape {points.shape}."
        )
    return points


def validate_map_count(map_count: int | None) -> None:
    """Raise `IfsgenError` unless `map_count` is None or a number of maps that the searches support."""
    validate_range("the number of maps to recover", map_count, 1, MAX_MAP_COUNT)


def validate_maps(maps: AffineMaps, dim: int) -> AffineMaps:
    """Return `maps` as float64 arrays, or raise `IfsgenError` unless they are well formed and have dimension `dim`."""
    affine_system = AffineSystem(*maps)
    validate_map_count(affine_system.map_count)
    if affine_system.dimension != dim:
        raise IfsgenError(
            f"the maps are {affine_system.dimension}-dimensional but the points are {dim}-dimensional; "
            f"pass maps in {dim} dimensions."
        )
    return affine_system.arrays
