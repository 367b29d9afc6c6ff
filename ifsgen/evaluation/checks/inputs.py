"""Validation, default tolerances and reference samples for both checks."""

from typing import NamedTuple

import numpy as np

from ifsgen.constructor import AffineSystem
from ifsgen.constructor.distances import Attractor
from ifsgen.constructor.validation import validate_number, validate_points
from ifsgen.errors import IfsgenError

DEFAULT_K = 4
MAX_SAMPLES = 2_000_000
# In more dimensions, samples are too sparse to cover a set.
MAX_DIMENSION = 8
# Within this range, squared distances neither underflow nor overflow.
MIN_TOLERANCE = 1e-100
MAX_TOLERANCE = 1e100
# The default tolerance is the diameter divided by this.
DIAMETER_PER_TOLERANCE = 100
# The default tolerance for an attractor that is a single point, and so has no scale.
SINGLE_POINT_TOLERANCE = 1e-6
# Distances are computed to the tolerance divided by this.
TOLERANCE_PER_PRECISION = 20
# The rounding error of a point of the attractor, relative to its largest coordinate.
RELATIVE_ROUNDING_ERROR = 1e-12
# A distance passes if it is at most this multiple of the same distance for true samples.
ALLOWED_DISTANCE_RATIO = 1.5
# Users' seeds are below 2**32, so reference samples never equal theirs.
REFERENCE_SEEDS = (2**41, 2**41 + 1)
# The relative error that is allowed in a k-d tree query, which makes it much faster.
QUERY_RELATIVE_ERROR = 0.01


class LengthScales(NamedTuple):
    """The lengths that a check works with, in the system's coordinates.

    Attributes:
        diameter: The attractor's diameter, or 0 if it is a single point up to rounding errors.
        tolerance: The distance from the attractor that a point may have.
        precision: The accuracy to which distances are computed.
    """

    diameter: float
    tolerance: float
    precision: float


def validate_check_points(points: np.ndarray, system: AffineSystem, description: str) -> np.ndarray:
    """Return `points` with the shape `(count, system.dimension)`. Error messages call them `description`.

    Raises:
        IfsgenError: If the points do not have that form, or the system has more than `MAX_DIMENSION` dimensions.
    """
    if system.dimension > MAX_DIMENSION:
        raise IfsgenError(
            f"{system.name} has {system.dimension} dimensions, but a check supports at most {MAX_DIMENSION}, beyond "
            "which samples are too sparse to cover a set; compare the distributions instead"
        )
    return validate_points(points, system.dimension, description)


def validate_tolerance(tolerance: float | None) -> float | None:
    """Return `tolerance`, after checking that it is None or a positive number."""
    if tolerance is None:
        return None
    return validate_number("tolerance", tolerance, MIN_TOLERANCE, MAX_TOLERANCE)


def compute_length_scales(attractor: Attractor, tolerance: float | None) -> LengthScales:
    """Return the length scales of a check. If `tolerance` is None, it is 1% of the diameter."""
    rounding_error = RELATIVE_ROUNDING_ERROR * float(np.abs(attractor.points).max())
    diameter = attractor.diameter if attractor.diameter > max(rounding_error, MIN_TOLERANCE) else 0.0
    default_tolerance = diameter / DIAMETER_PER_TOLERANCE
    if tolerance is None:
        tolerance = default_tolerance or max(rounding_error, SINGLE_POINT_TOLERANCE)
    precision = max(min(tolerance, default_tolerance) / TOLERANCE_PER_PRECISION, rounding_error)
    return LengthScales(diameter, tolerance, precision)


def sample_references(system: AffineSystem, count: int) -> list[np.ndarray]:
    """Draw two independent sets of `count` true samples of `system`.

    A finite sample leaves gaps even if its distribution is exactly right. These sets show how large the gaps are.
    """
    return [system.sample(count, seed=seed) for seed in REFERENCE_SEEDS]


def estimate_allowed_gap(attractor: Attractor, references: list[np.ndarray], ignored_fraction: float) -> float:
    """Return the gap that sampling alone can explain, ignoring the rarest `ignored_fraction` of the attractor."""
    return ALLOWED_DISTANCE_RATIO * max(attractor.estimate_gap(points, ignored_fraction) for points in references)
