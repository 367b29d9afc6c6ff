"""Check that the attractor of learned maps reproduces the image or the points that they were learned from."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ifsgen.constructor import AffineSystem, Indicator, NoIndicatorError
from ifsgen.constructor.distances import Attractor, build_kd_tree
from ifsgen.constructor.learned_maps import LearnedPlan, plan_learned_maps
from ifsgen.constructor.validation import validate_level, validate_number
from ifsgen.errors import IfsgenError
from ifsgen.evaluation.checks.image_resolution import ImageResolution
from ifsgen.evaluation.checks.inputs import (
    DEFAULT_K,
    MAX_SAMPLES,
    QUERY_RELATIVE_ERROR,
    LengthScales,
    compute_length_scales,
    estimate_allowed_gap,
    sample_references,
    validate_check_points,
    validate_tolerance,
)
from ifsgen.evaluation.checks.result import MIN_CONCLUSIVE_POINTS, MIN_EXPECTED_SAMPLES, CheckResult, stringify_keys

# In each direction, at least this fraction is ignored. It allows for specks of noise, and for tips that were never
# plotted.
MIN_IGNORED_FRACTION = 0.002
# The drawing style may explain errors up to this fraction of the diameter.
MAX_RELATIVE_STYLE_ERROR = 0.01
# The verdict mentions cropping from the first fraction of the attractor, and a pass needs at most the second.
MIN_REPORTED_CROPPED_FRACTION = 0.001
MAX_CROPPED_FRACTION = 0.5
# Making a singular map invertible may move the image of a point by at most this many pixels.
MAX_THICKENING_PIXELS = 0.1
# The grid cells across the diameter, at most, for points that replace the attractor where it cannot be subdivided.
MAX_REFERENCE_GRID_SIZE = 1500
# The same for the points of the attractor that are compared with an image.
MAX_IMAGE_GRID_SIZE = 1000
# So many random pixels estimate the accepted fraction of an image's frame with a standard error of at most 0.5%.
MAX_FRAME_PIXEL_COUNT = 10_000


@dataclass
class DataCheck(CheckResult):
    """The result of comparing data with the maps learned from it. `CheckResult` describes the inherited fields.

    Attributes:
        picture: Whether the data is an image. Distances are then in pixels.
        points: The number of tested points.
        lifted: Whether φ_k is the network of the lifted system, whose inputs have one more coordinate.
        thickened: For each singular map that was made invertible, by its number from 1, the largest resulting
            displacement of a point's image.
        spared: The fraction of the data, and of the attractor, that `stray` and `gap` ignore.
        reached: The fraction of the attractor that is within `gap_allowed` of the data.
        cut_off: The fraction of the attractor that lies outside a cropped image.
        foreground_fraction: For an image, the fraction of all its pixels that are foreground.
        accepted_frame_fraction: For an image that has a φ_k, an estimate of the fraction of all its pixels that φ_k
            accepts. A network that accepts every pixel would also accept the whole foreground.
        phi: The network φ_k, if there is one.
        maps: The system from which `phi` was built.
    """

    picture: bool
    points: int
    lifted: bool
    thickened: dict[int, float]
    spared: float
    reached: float
    cut_off: float
    foreground_fraction: float | None
    accepted_frame_fraction: float | None
    phi: Indicator | None = field(repr=False, compare=False)
    maps: AffineSystem = field(repr=False, compare=False)

    @property
    def subject(self) -> str:
        """The plural noun for the tested points."""
        return "foreground pixels" if self.picture else "points"

    @property
    def verdict(self) -> str:
        """The result in a few sentences."""
        sentences = [self._describe_outcome()]
        if self.picture and self.tolerance < self.stray <= MAX_RELATIVE_STYLE_ERROR * self.diameter:
            sentences.append(
                "Large markers, or a drawing of only a few levels, can cause an error of this size; "
                f"in that case, check with tolerance={math.ceil(self.stray)}."
            )
        if self.cut_off >= MIN_REPORTED_CROPPED_FRACTION:
            sentences.append(f"The image is cropped, so {self.cut_off:.1%} of the attractor was not checked.")
        if self.accepted:
            network = "lifted network" if self.lifted else "network"
            sentences.append(
                f"The maps' {network} φ_{self.k} accepts {self.accepted[self.k]:.1%} of the {self.subject} strictly "
                f"and {self.accepted_nearby:.1%} to within {self._format_distance(self.tolerance)}."
            )
        if self.accepted_frame_fraction is not None:
            sentences.append(
                f"It accepts an estimated {self.accepted_frame_fraction:.1%} of the whole frame, "
                f"of which {self.foreground_fraction:.1%} is foreground."
            )
        if self.thickened:
            sentences.append(self._describe_thickening())
        return " ".join(sentences + self._describe_missing_network())

    def to_json(self) -> dict[str, Any]:
        """Return the value of the key `data` in `check.json`."""
        return super().to_json() | {"thickened": stringify_keys(self.thickened)}

    def _has_enough_evidence(self) -> bool:
        has_enough_points = self.points >= MIN_CONCLUSIVE_POINTS
        return self._is_strict(self.gap_allowed) and has_enough_points and self.cut_off <= MAX_CROPPED_FRACTION

    def _list_failures(self) -> list[str]:
        failures = []
        if self.stray > self.tolerance:
            failures.append(
                f"an estimated {1 - self.within_tolerance:.2%} of them are farther than "
                f"{self._format_distance(self.tolerance)} from the attractor"
            )
        if self.accepted_nearby is not None and self.accepted_nearby < self.within_tolerance - self.spared:
            failures.append(f"the network φ_{self.k} rejects points of its own attractor")
        if self.gap > self.gap_allowed:
            failures.append(
                f"an estimated {1 - self.reached:.2%} of the attractor is farther than "
                f"{self._format_distance(self.gap_allowed)} from them"
            )
        return failures

    def _format_distance(self, distance: float) -> str:
        return f"{distance:.3g} pixels" if self.picture else super()._format_distance(distance)

    def _describe_outcome(self) -> str:
        failures = self._list_failures()
        if failures:
            return f"The {self.subject} do not match the learned maps: {'; '.join(failures)}."
        if not self.conclusive:
            return f"The check is inconclusive: the {self.points:,} {self.subject} show too little of the attractor."
        return (
            f"The {self.subject} match the learned maps: an estimated {self.within_tolerance:.1%} of them are at most "
            f"{self._format_distance(self.tolerance)} away from the attractor, and {self.reached:.1%} of the attractor "
            f"is at most {self._format_distance(self.gap_allowed)} away from them."
        )

    def _describe_thickening(self) -> str:
        *other_numbers, last_number = map(str, self.thickened)
        if other_numbers:
            text = f"Maps {', '.join(other_numbers)} and {last_number} are singular, and were thickened"
        else:
            text = f"Map {last_number} is singular, and was thickened"

        max_displacement = max(self.thickened.values())  # It is 0 if the data is flat in the thickened direction.
        if max_displacement > 0:
            text += f" by up to {self._format_distance(max_displacement)}"
        return f"{text} to become invertible."


class _Coverage(NamedTuple):
    """How well the data covers the attractor.

    Attributes:
        attractor_points: Points of the attractor, without those that cropping hides.
        gaps: The distance from each of them to the nearest data point.
        allowed_gap: The largest gap that passes.
        cropped_fraction: The fraction of the attractor that cropping hides.
    """

    attractor_points: np.ndarray
    gaps: np.ndarray
    allowed_gap: float
    cropped_fraction: float


class _Membership(NamedTuple):
    """Which points belong to the attractor. `CheckResult` describes the fields."""

    accepted: dict[int, float]
    accepted_nearby: float | None
    is_rejected: np.ndarray
    is_accepted_nearby: np.ndarray


def check_data(
    data: np.ndarray,
    system: AffineSystem,
    k: int | None = None,
    tolerance: float | None = None,
    n: int = 100_000,
    seed: int = 0,
) -> DataCheck:
    """Build the network φ_k of the maps learned from `data`, and compare the data with their attractor both ways.

    Args:
        data: Points of shape `(count, system.dimension)`, or an image's foreground as booleans of shape
            `(height, width)`.
        system: The learned maps, in the coordinates of the points, or in pixels.
        k: The level of the network. The default is 4, or the deepest that float64 supports if that is less.
        tolerance: The allowed distance from the attractor. The default is 1% of its diameter for points. For an image
            it is 1.5 pixels, or more if the image is large or has a thick stroke.
        n: The maximum number of points to test.
        seed: The seed that selects those points.

    Raises:
        IfsgenError: If an argument is invalid, or exceeds the limits in `docs/checks.md`.

    >>> from ifsgen.constructor import resolve
    >>> dragon = resolve("dragon")
    >>> result = check_data(dragon.sample(300), dragon)
    >>> result.passed, result.lifted, result.accepted[4]
    (True, True, 1.0)
    """
    data = np.asarray(data)
    image = _measure_image(data) if data.dtype == bool else None
    all_points = validate_check_points(image.points if image else data, system, "the data's points")
    rng = np.random.default_rng(validate_number("seed", seed, 0, 2**64))
    points = all_points[rng.permutation(len(all_points))[: validate_number("n", n, 1, MAX_SAMPLES)]]
    tolerance = validate_tolerance(tolerance)
    if tolerance is None and image:
        tolerance = image.tolerance

    attractor = Attractor(system)
    scales = compute_length_scales(attractor, tolerance)
    max_thickening = min(scales.precision, MAX_THICKENING_PIXELS) if image else scales.precision
    level = DEFAULT_K if k is None else validate_level(k)

    learned = None
    reason = None
    try:
        learned = plan_learned_maps(system, all_points, max_thickening, level)
    except NoIndicatorError as error:
        reason = str(error)
    if learned and k is None:
        level = min(level, learned.plan.max_k)
    phi = learned.plan.network(level) if learned else None

    if learned and learned.thickened:
        attractor = Attractor(learned.system)
    if not attractor.refined and system.dimension <= 2:
        # Without these points, the gaps in the attractor's own samples would count against the data.
        spacing = max(scales.tolerance / 4, scales.diameter / MAX_REFERENCE_GRID_SIZE)
        attractor.add_reference_points(attractor.cover_with_points(spacing))

    ignored_fraction = min(max(MIN_IGNORED_FRACTION, MIN_EXPECTED_SAMPLES / len(points)), 0.5)
    coverage = _measure_coverage(attractor, system, all_points, image, scales, ignored_fraction)

    nearest_points = attractor.find_nearest_points(points, scales.precision, sufficient_distance=scales.tolerance / 2)
    distances = np.linalg.norm(nearest_points - points, axis=1)
    is_far = distances > scales.tolerance
    if learned and phi:
        membership = _classify_by_network(learned, phi, points, nearest_points, is_far)
    else:
        membership = _Membership({}, None, is_rejected=is_far, is_accepted_nearby=np.zeros(len(points), bool))

    accepted_frame_fraction = None
    if image and learned and phi:
        accepted_frame_fraction = _estimate_accepted_frame_fraction(learned, phi, data.shape, rng)

    return DataCheck(
        k=level,
        kind=learned.plan.nice.kind if learned else None,
        reason=reason,
        accepted=membership.accepted,
        accepted_nearby=membership.accepted_nearby,
        diameter=scales.diameter,
        tolerance=scales.tolerance,
        within_tolerance=float((~is_far).mean()),
        to_attractor=float(distances.max()),
        stray=float(np.quantile(distances, 1 - ignored_fraction)),
        gap=float(np.quantile(coverage.gaps, 1 - ignored_fraction)),
        gap_allowed=coverage.allowed_gap,
        refined=attractor.refined,
        is_rejected=membership.is_rejected,
        is_accepted_nearby=membership.is_accepted_nearby,
        picture=image is not None,
        points=len(points),
        lifted=learned.lifted if learned else False,
        thickened=learned.thickened if learned else {},
        spared=ignored_fraction,
        reached=float((coverage.gaps <= coverage.allowed_gap).mean()),
        cut_off=coverage.cropped_fraction,
        foreground_fraction=float(data.mean()) if image else None,
        accepted_frame_fraction=accepted_frame_fraction,
        phi=phi,
        maps=learned.plan.system if learned else system,
        tested_points=points,
        attractor_points=coverage.attractor_points,
        missed_points=coverage.attractor_points[coverage.gaps > coverage.allowed_gap],
    )


def _measure_image(mask: np.ndarray) -> ImageResolution:
    """Validate the boolean array `mask`, and estimate its resolution."""
    if mask.ndim != 2 or not mask.any():
        raise IfsgenError(
            "boolean data must be a mask of shape (height, width) with at least one foreground pixel, got the shape "
            f"{mask.shape} with {np.count_nonzero(mask):,}; pass such a mask, or points as numbers"
        )
    return ImageResolution(mask)


def _measure_coverage(
    attractor: Attractor,
    system: AffineSystem,
    points: np.ndarray,
    image: ImageResolution | None,
    scales: LengthScales,
    ignored_fraction: float,
) -> _Coverage:
    """Measure the distances from the attractor to the data's `points`."""
    cropped_fraction = 0.0
    if image:
        # An image shows a set and not a measure, so all parts of the attractor count equally.
        attractor_points = attractor.cover_with_points(max(1.0, scales.diameter / MAX_IMAGE_GRID_SIZE))
        is_cropped = image.find_cropped_points(attractor_points)
        cropped_fraction = float(is_cropped.mean())
        if not is_cropped.all():
            attractor_points = attractor_points[~is_cropped]
        sampling_gap = image.gap
    else:
        # Points follow a measure and leave its rare parts empty, as the system's own samples do.
        attractor_points = attractor.samples
        sampling_gap = estimate_allowed_gap(attractor, sample_references(system, len(points)), ignored_fraction)

    gaps, _ = build_kd_tree(points).query(attractor_points, eps=QUERY_RELATIVE_ERROR)
    return _Coverage(attractor_points, gaps, max(scales.tolerance, sampling_gap), cropped_fraction)


def _classify_by_network(
    learned: LearnedPlan, phi: Indicator, points: np.ndarray, nearest_points: np.ndarray, is_far: np.ndarray
) -> _Membership:
    """Apply `phi` to `points`. Those for which `is_far` is true are rejected regardless."""
    is_accepted = phi.levels(learned.to_network_inputs(points, phi.k)).numpy() >= 0

    # Cells can be thinner than a pixel, so a rejected point near the attractor is retried at its nearest point on it.
    is_retried = ~is_accepted[:, -1] & ~is_far
    is_accepted_nearby = np.zeros(len(points), bool)
    if is_retried.any():
        is_accepted_nearby[is_retried] = phi(learned.to_network_inputs(nearest_points[is_retried], phi.k)).numpy() >= 0
    is_member = is_accepted[:, -1] | is_accepted_nearby

    return _Membership(
        accepted=dict(enumerate(is_accepted.mean(0).tolist(), start=1)),
        accepted_nearby=float(is_member.mean()),
        is_rejected=is_far | ~is_member,
        is_accepted_nearby=is_accepted_nearby,
    )


def _estimate_accepted_frame_fraction(
    learned: LearnedPlan, phi: Indicator, shape: tuple[int, ...], rng: np.random.Generator
) -> float:
    """Estimate the fraction of the pixel centers of an image of `shape` that `phi` accepts."""
    height, width = shape
    pixel_indices = rng.choice(height * width, min(height * width, MAX_FRAME_PIXEL_COUNT), replace=False)
    centers = np.column_stack([pixel_indices % width, pixel_indices // width]) + 0.5
    return float((phi(learned.to_network_inputs(centers, phi.k)).numpy() >= 0).mean())
