"""Check that samples lie on the attractor of a known system, and that they cover it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ifsgen.constructor import (
    AffineSystem,
    Indicator,
    NoIndicatorError,
    box_dimension,
    plan,
    resolve,
    similarity_dimension,
)
from ifsgen.constructor.build import Plan
from ifsgen.constructor.distances import Attractor, build_kd_tree
from ifsgen.constructor.validation import validate_level, validate_number
from ifsgen.errors import IfsgenError
from ifsgen.evaluation.checks.alignment import Frame, find_frame
from ifsgen.evaluation.checks.cells import CellCoverage, measure_coverage_by_address, measure_coverage_by_distance
from ifsgen.evaluation.checks.inputs import (
    ALLOWED_DISTANCE_RATIO,
    DEFAULT_K,
    DIAMETER_PER_TOLERANCE,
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

# Without a φ_k, the cells of level k are enumerated, so their number is limited.
MAX_ENUMERATED_CELLS = 500_000
# φ_k must accept at least this fraction as many of the samples as of true samples.
MIN_RELATIVE_ACCEPTANCE = 0.9
# An image cannot resolve smaller distances, in pixels.
PIXEL_SLACK = 0.5
# Distances are computed to the slack divided by this.
SLACK_PER_PRECISION = 5
# The default tolerance for an image. Errors of a fraction of a pixel in the maps add up to less than this.
DEFAULT_PIXEL_TOLERANCE = 3
# That default is at least this fraction of the diameter, and at most the default for points.
MIN_RELATIVE_PIXEL_TOLERANCE = 0.003


@dataclass
class Check(CheckResult):
    """The result of comparing samples with a known system. `CheckResult` describes the inherited fields.

    Attributes:
        system: The system's name.
        samples: The number of samples.
        frame: The estimated change of coordinates, if the samples were aligned.
        slack: A sample counts as accepted if an accepted point is this close to it, in the samples' units.
        accepted_of_true_samples: The fraction of true samples that φ_k accepts.
        covered: For each level, the fraction of the cells that the samples reach.
        empty_cells: The number of cells that true samples would reach and these samples miss, at the worst level.
        to_samples: The largest distance from the attractor to the samples.
        hausdorff_floor: The Hausdorff distance between the attractor and equally many true samples.
        stray_allowed: The largest `stray` that passes.
        box_dimension: The estimated box-counting dimension of the samples.
        box_dimension_of_true_samples: The same estimate for equally many true samples.
        similarity_dimension: The system's similarity dimension, if its maps are similarities.
    """

    system: str
    samples: int
    frame: Frame | None
    slack: float
    accepted_of_true_samples: float | None
    covered: dict[int, float]
    empty_cells: int
    to_samples: float
    hausdorff_floor: float
    stray_allowed: float
    box_dimension: float | None
    box_dimension_of_true_samples: float | None
    similarity_dimension: float | None

    @property
    def hausdorff(self) -> float:
        """The estimated Hausdorff distance between the samples and the attractor."""
        return max(self.to_attractor, self.to_samples)

    @property
    def verdict(self) -> str:
        """The result in a few sentences."""
        failures = self._list_failures()
        if failures:
            sentences = [f"The samples do not match {self.system}: {'; '.join(failures)}."]
        elif not self.conclusive:
            sentences = [
                f"The check is inconclusive: {self.samples:,} samples are too few to cover {self.system}; draw more."
            ]
        else:
            sentences = [
                f"The samples match {self.system}: they reach {self.covered[self.k]:.1%} of its level-{self.k} cells, "
                f"and their estimated Hausdorff distance from its attractor is {self._format_distance(self.hausdorff)}"
                f", compared with {self._format_distance(self.hausdorff_floor)} for true samples."
            ]

        # A failure of the acceptance rule has already stated the acceptance rate.
        if self.accepted and (self.passed or self.slack) and not self._has_low_acceptance():
            sentences.append(f"The network {self._describe_acceptance(decimals=1)}.")
        if self.frame:
            sentences.append(f"The estimated affine map from {self.system} to the samples is {self.frame}.")
        return " ".join(sentences + self._describe_missing_network())

    def to_json(self) -> dict[str, Any]:
        """Return the result as `check.json` stores it."""
        return super().to_json() | {
            "hausdorff": self.hausdorff,
            "covered": stringify_keys(self.covered),
            "frame": self.frame.to_json() if self.frame else None,
        }

    @property
    def _required_acceptance(self) -> float:
        return MIN_RELATIVE_ACCEPTANCE * (self.accepted_of_true_samples or 0)

    def _has_low_acceptance(self) -> bool:
        return self.accepted_nearby is not None and self.accepted_nearby < self._required_acceptance

    def _has_enough_evidence(self) -> bool:
        return self._is_strict(max(self.stray_allowed, self.gap_allowed)) and self.samples >= MIN_CONCLUSIVE_POINTS

    def _list_failures(self) -> list[str]:
        failures = []
        if self._has_low_acceptance():
            acceptance = self._describe_acceptance(decimals=2)
            failures.append(f"the network {acceptance}, but {self._required_acceptance:.2%} is required")
        if self.empty_cells:
            failures.append(f"they miss {self.empty_cells:,} of the cells that true samples would reach")
        if self.stray > self.stray_allowed:
            distance = self._format_distance(self.to_attractor)
            failures.append(f"the estimated distance from one sample to the attractor is {distance}")
        if self.gap > self.gap_allowed:
            distance = self._format_distance(self.to_samples)
            failures.append(f"the estimated distance from part of the attractor to the nearest sample is {distance}")
        return failures

    def _describe_acceptance(self, decimals: int) -> str:
        text = f"φ_{self.k} accepts {self.accepted[self.k]:.{decimals}%} of the samples"
        if self.slack:
            text += f" strictly and {self.accepted_nearby:.{decimals}%} to within half a pixel"
        return text


class _Membership(NamedTuple):
    """Which samples belong to the attractor, and which of its cells they reach. `CheckResult` describes the fields."""

    accepted: dict[int, float]
    is_rejected: np.ndarray
    is_accepted_nearby: np.ndarray
    coverage: CellCoverage


class _Outliers(NamedTuple):
    """The distance from the samples to the attractor, its allowed value, and its largest value for true samples."""

    distance: float
    allowed_distance: float
    reference_distance: float


def check(
    samples: np.ndarray,
    system: AffineSystem,
    k: int | None = None,
    tolerance: float | None = None,
    *,
    align: bool = False,
    pixels: bool = False,
) -> Check:
    """Compare samples with the attractor of a known system, in both directions.

    The samples pass if φ_k accepts 90% as many of them as of true samples, they reach every cell that true samples
    would, none is farther than `tolerance` from the attractor, and they leave no gap much wider than true samples do.

    Args:
        samples: Points of shape `(count, system.dimension)`.
        system: The known system.
        k: The level of the network φ_k. The default is 4, or the deepest supported level if that is less.
        tolerance: The allowed distance from the attractor, in the samples' units. The default is 1% of its diameter.
        align: Whether to first map the samples into the system's coordinates, by the affine map that fits best.
        pixels: Whether the samples' units are pixels. A sample then counts as accepted if a point within half a pixel
            of it is accepted. The default `tolerance` is then 3 pixels, kept between 0.3% and 1% of the diameter.

    Raises:
        IfsgenError: If an argument is invalid, or exceeds the limits in `docs/checks.md`.

    >>> cantor = resolve("cantor")
    >>> check(cantor.sample(1000), cantor).passed
    True
    >>> check(300 * cantor.sample(1000) + 20, cantor, align=True).frame.linear.round().tolist()
    [[300.0]]
    """
    system = resolve(system)
    points = validate_check_points(samples, system, "the samples")
    validate_number("the number of samples", len(points), 1, MAX_SAMPLES)
    tolerance = validate_tolerance(tolerance)

    network_plan = None
    reason = None
    try:
        network_plan = plan(system)
    except NoIndicatorError as error:
        reason = str(error)
    k = _resolve_level(system, network_plan, k)
    phi = network_plan.network(k) if network_plan else None

    # From here on, `points` and all distances are in the system's coordinates.
    attractor = Attractor(system)
    frame = None
    to_sample_units = np.eye(system.dimension)
    if align:
        frame = find_frame(points, attractor)
        points = frame.apply_inverse(points)
        to_sample_units = frame.linear
    stretches = np.linalg.svdvals(to_sample_units)
    scales = compute_length_scales(attractor, _convert_tolerance(tolerance, attractor, stretches, pixels))

    slack = PIXEL_SLACK if pixels else 0.0
    precision = scales.precision
    if pixels:
        precision = min(precision, slack / float(stretches.max()) / SLACK_PER_PRECISION)
    nearest_points = attractor.find_nearest_points(points, precision)
    distances = np.linalg.norm(nearest_points - points, axis=1)
    to_samples, _ = attractor.find_farthest_point(points, scales.precision)

    # The widest gap varies too much between draws to judge by, so the rarest part of the measure is ignored.
    ignored_fraction = min(MIN_EXPECTED_SAMPLES / len(points), 0.5)
    references = sample_references(system, len(points))
    to_references, _ = attractor.find_farthest_point(references[0], scales.precision)
    gap_allowed = max(scales.tolerance, estimate_allowed_gap(attractor, references, ignored_fraction))
    outliers = _measure_outliers(attractor, distances, references, ignored_fraction, scales)
    gaps, _ = build_kd_tree(points).query(attractor.samples, eps=QUERY_RELATIVE_ERROR)

    if network_plan and phi:
        is_within_slack = np.linalg.norm((nearest_points - points) @ to_sample_units.T, axis=1) < slack
        membership = _classify_by_network(network_plan, phi, points, nearest_points, is_within_slack)
    else:
        membership = _Membership(
            accepted={},
            is_rejected=distances > outliers.allowed_distance,
            is_accepted_nearby=np.zeros(len(points), bool),
            coverage=measure_coverage_by_distance(attractor, points, k, scales.tolerance),
        )

    return Check(
        system=system.name,
        samples=len(points),
        frame=frame,
        slack=slack,
        k=k,
        kind=network_plan.nice.kind if network_plan else None,
        reason=reason,
        accepted=membership.accepted,
        accepted_nearby=float((~membership.is_rejected).mean()) if phi else None,
        accepted_of_true_samples=float((phi(references[0]).numpy() >= 0).mean()) if phi else None,
        covered=membership.coverage.covered_fractions,
        empty_cells=membership.coverage.empty_count,
        diameter=scales.diameter,
        tolerance=scales.tolerance,
        within_tolerance=float((distances <= scales.tolerance).mean()),
        to_attractor=float(distances.max()),
        to_samples=to_samples,
        hausdorff_floor=max(to_references, outliers.reference_distance),
        stray=outliers.distance,
        stray_allowed=outliers.allowed_distance,
        gap=attractor.estimate_gap(points, ignored_fraction),
        gap_allowed=gap_allowed,
        refined=attractor.refined,
        box_dimension=box_dimension(points),
        box_dimension_of_true_samples=box_dimension(references[0]),
        similarity_dimension=similarity_dimension(system),
        tested_points=points,
        attractor_points=attractor.samples,
        missed_points=attractor.samples[gaps > gap_allowed],
        is_rejected=membership.is_rejected,
        is_accepted_nearby=membership.is_accepted_nearby,
    )


def _resolve_level(system: AffineSystem, network_plan: Plan | None, k: int | None) -> int:
    """Return `k` after validating it, or its default if it is None."""
    max_enumerated_k = int(np.log(MAX_ENUMERATED_CELLS) / np.log(max(system.map_count, 2)))
    max_k = network_plan.max_k if network_plan else max_enumerated_k
    if k is None:
        return min(DEFAULT_K, max_k)

    # With a plan, `Plan.network` rejects a level that is too deep.
    if validate_level(k) > max_k and not network_plan:
        raise IfsgenError(
            f"{system.name} has no φ_k, and k={k} would enumerate more than {MAX_ENUMERATED_CELLS:,} cells; "
            f"use k ≤ {max_k}"
        )
    return int(k)


def _convert_tolerance(
    tolerance: float | None, attractor: Attractor, stretches: np.ndarray, pixels: bool
) -> float | None:
    """Convert `tolerance` from the samples' units to the system's, or return None for the default of points.

    `stretches` are the singular values of the map from the system's coordinates to the samples'.
    """
    if tolerance is not None:
        return tolerance / float(stretches.max())
    if not pixels:
        return None

    # An image shows smaller errors than 1% of its size.
    min_tolerance = MIN_RELATIVE_PIXEL_TOLERANCE * attractor.diameter
    max_tolerance = attractor.diameter / DIAMETER_PER_TOLERANCE
    return float(np.clip(DEFAULT_PIXEL_TOLERANCE / stretches.min(), min_tolerance, max_tolerance)) or None


def _measure_outliers(
    attractor: Attractor,
    distances: np.ndarray,
    references: list[np.ndarray],
    ignored_fraction: float,
    scales: LengthScales,
) -> _Outliers:
    """Summarize the `distances` from the samples to the attractor."""
    if attractor.refined:
        return _Outliers(float(distances.max()), scales.tolerance, 0.0)

    # The attractor is represented by a sample with gaps of its own, so even true samples are at a distance from it.
    reference_distances = np.array([attractor.estimate_distances(points, scales.precision) for points in references])
    reference_quantile = float(np.quantile(reference_distances, 1 - ignored_fraction, axis=1).max())
    return _Outliers(
        distance=float(np.quantile(distances, 1 - ignored_fraction)),
        allowed_distance=max(scales.tolerance, ALLOWED_DISTANCE_RATIO * reference_quantile),
        reference_distance=float(reference_distances[0].max()),
    )


def _classify_by_network(
    network_plan: Plan, phi: Indicator, points: np.ndarray, nearest_points: np.ndarray, is_within_slack: np.ndarray
) -> _Membership:
    """Apply `phi` to `points`. A rejected point within the slack is replaced by its nearest point of the attractor."""
    is_accepted = phi.levels(points).numpy() >= 0
    accepted_fractions = dict(enumerate(is_accepted.mean(0).tolist(), start=1))

    is_replaced = ~is_accepted[:, -1] & is_within_slack
    is_accepted[is_replaced] = phi.levels(nearest_points[is_replaced]).numpy() >= 0
    points = np.where(is_replaced[:, None], nearest_points, points)

    return _Membership(
        accepted=accepted_fractions,
        is_rejected=~is_accepted[:, -1],
        is_accepted_nearby=is_replaced & is_accepted[:, -1],
        coverage=measure_coverage_by_address(network_plan, points, is_accepted),
    )
