"""The result that every check of points against an attractor reports."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

# A part of the attractor whose expected number of samples is below this may be empty by chance.
MIN_EXPECTED_SAMPLES = 10
# A check that finds no failure is inconclusive with fewer points than this.
MIN_CONCLUSIVE_POINTS = 10 * MIN_EXPECTED_SAMPLES
# It is also inconclusive if it allows distances above this fraction of the diameter, as almost anything would pass.
MAX_ALLOWED_DIAMETER_FRACTION = 0.25


@dataclass
class CheckResult(ABC):
    """The fields that `Check` and `DataCheck` share. Distances are estimates, in the system's coordinates.

    The fields with `repr=False` are for plots, and the others are the keys of `check.json`. `docs/checks.md`
    states the rules for passing.

    Attributes:
        k: The level of the network φ_k.
        kind: The kind of the nice set from which φ_k is built, or None if there is no φ_k.
        reason: Why there is no φ_k.
        accepted: For each level, the fraction of the points that the network accepts.
        accepted_nearby: The same fraction at level `k`, including the points of `is_accepted_nearby`.
        diameter: The attractor's diameter.
        tolerance: The distance from the attractor that a point may have.
        within_tolerance: The fraction of the points that are within `tolerance` of the attractor.
        to_attractor: The largest distance from a point to the attractor.
        stray: The same distance, excluding any fraction of the points that the check allows to be outliers.
        gap: The largest distance from the attractor to the points, excluding a small fraction of the attractor.
        gap_allowed: The largest `gap` that passes.
        refined: Whether distances are to the attractor itself, by subdivision of its cells, or only to samples of it.
        tested_points: The points, in the system's coordinates.
        attractor_points: Points of the attractor.
        missed_points: Those of them that are farther than `gap_allowed` from all points.
        is_rejected: Whether each point is rejected by φ_k. Without a φ_k, and for data, distance also rejects points.
        is_accepted_nearby: Whether φ_k rejects each point, but accepts a point of the attractor close enough to it.
    """

    k: int
    kind: str | None
    reason: str | None
    accepted: dict[int, float]
    accepted_nearby: float | None
    diameter: float
    tolerance: float
    within_tolerance: float
    to_attractor: float
    stray: float
    gap: float
    gap_allowed: float
    refined: bool
    tested_points: np.ndarray = field(repr=False, compare=False)
    attractor_points: np.ndarray = field(repr=False, compare=False)
    missed_points: np.ndarray = field(repr=False, compare=False)
    is_rejected: np.ndarray = field(repr=False, compare=False)
    is_accepted_nearby: np.ndarray = field(repr=False, compare=False)

    @property
    def passed(self) -> bool:
        """Whether no rule is violated, in a check that could have detected a violation."""
        return self.conclusive and not self._list_failures()

    @property
    def conclusive(self) -> bool:
        """Whether a rule is violated, or the check could have detected a violation."""
        return bool(self._list_failures()) or self._has_enough_evidence()

    @property
    @abstractmethod
    def verdict(self) -> str:
        """The result in a few sentences."""

    def to_json(self) -> dict[str, Any]:
        """Return the result as `check.json` stores it."""
        names = ["passed", "conclusive", "verdict", *(item.name for item in fields(self) if item.repr)]
        return {name: getattr(self, name) for name in names} | {"accepted": stringify_keys(self.accepted)}

    @abstractmethod
    def _list_failures(self) -> list[str]:
        """List a clause for each violated rule."""

    @abstractmethod
    def _has_enough_evidence(self) -> bool:
        """Return whether the points are numerous and dense enough for a pass to be meaningful."""

    def _is_strict(self, allowed_distance: float) -> bool:
        """Return whether `allowed_distance` is small enough to reject a wrong set."""
        return allowed_distance <= max(self.tolerance, MAX_ALLOWED_DIAMETER_FRACTION * self.diameter)

    def _format_distance(self, distance: float) -> str:
        if not self.diameter:
            return f"{distance:.3g}"
        return f"{100 * distance / self.diameter:.3g}% of the diameter"

    def _describe_missing_network(self) -> list[str]:
        """Return a sentence that says why there is no φ_k, or no sentence if there is one."""
        if not self.reason:
            return []
        cause = self.reason.partition("; ")[0]  # The rest of the error message is a remedy.
        return [f"Only distances were checked, because {cause}."]


def stringify_keys(values: dict[int, float]) -> dict[str, float]:
    """Return `values` with string keys, as JSON requires."""
    return {str(key): value for key, value in values.items()}
