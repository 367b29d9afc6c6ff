"""φ_k for learned maps, which seldom have a nice set and may be singular."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from ifsgen.constructor.affine import AffineSystem
from ifsgen.constructor.build import Plan, plan
from ifsgen.constructor.invariant_polytopes import NoIndicatorError, iter_invariant_polytopes
from ifsgen.constructor.membership import lift_points
from ifsgen.constructor.nice_sets import lift
from ifsgen.constructor.polytope import Polytope, compute_diameter

MAX_PREFERRED_FACE_COUNT = 160  # over all cells of C₁; the cost of the network is quadratic in it


@dataclass(frozen=True, eq=False)
class LearnedPlan:
    """The result of `plan_learned_maps`.

    Attributes:
        system: The learned maps after thickening.
        plan: The plan of `system` if its cells are separated, and otherwise of its lift.
        thickened: For each thickened map, numbered from 1, the largest displacement of the image of a data point.
    """

    system: AffineSystem
    plan: Plan
    thickened: dict[int, float]

    @property
    def lifted(self) -> bool:
        """Whether φ_k tests pairs `(x, t)`."""
        return self.plan.system is not self.system

    def to_network_inputs(self, points: np.ndarray, k: int) -> np.ndarray:
        """Return the inputs of φ_k for `points`: pairs `(x, t)` if the system is lifted, or else the points."""
        return lift_points(self.plan.system, points, k) if self.lifted else points


def _thicken_maps(
    system: AffineSystem, points: np.ndarray, max_displacement: float
) -> tuple[AffineSystem, dict[int, float]]:
    """Make nearly singular maps invertible, by raising all singular values to a common minimum.

    Returns:
        The new system, and `LearnedPlan.thickened`. No image of `points` moves by more than `max_displacement`.
    """
    center = (points.min(0) + points.max(0)) / 2
    centered_points = points - center
    radius = np.linalg.norm(centered_points, axis=1).max()
    min_singular_value = max_displacement / max(radius, 100 * max_displacement)  # at most 0.01

    left_vectors, singular_values, right_vectors = np.linalg.svd(system.linear)
    corrections = left_vectors * np.maximum(min_singular_value - singular_values, 0)[:, None] @ right_vectors
    displacements = {
        int(index) + 1: float(np.linalg.norm(centered_points @ corrections[index].T, axis=1).max())
        for index in np.flatnonzero(corrections.any((1, 2)))
    }

    offset = system.offset - corrections @ center  # leaves the image of the center unchanged
    return AffineSystem(system.linear + corrections, offset, system.probabilities, system.name), displacements


def _select_tight_polytope(system: AffineSystem) -> Polytope:
    """Select the smallest invariant polytope with few faces. A loose C₀ is valid too, but its C_k accepts more."""
    polytopes = list(iter_invariant_polytopes(system))
    min_face_count = min(polytope.face_count for polytope in polytopes)
    max_face_count = max(MAX_PREFERRED_FACE_COUNT // system.map_count, min_face_count)
    simple_polytopes = [polytope for polytope in polytopes if polytope.face_count <= max_face_count]
    return min(simple_polytopes, key=lambda polytope: compute_diameter([polytope]))


def plan_learned_maps(system: AffineSystem, points: np.ndarray, max_displacement: float, k: int) -> LearnedPlan:
    """Plan an exact φ_k (Theorem 1) for learned maps. They are lifted unless their cells are separated enough for `k`.

    Args:
        system: The learned maps.
        points: The data that they were fitted to, of shape `(point_count, dimension)`.
        max_displacement: How far making a map invertible may move the image of one of the points.
        k: The requested level.

    Raises:
        NoIndicatorError: If even the lifted system has no φ_k.
    """
    system, displacements = _thicken_maps(system, points, max_displacement)
    with suppress(NoIndicatorError):
        unlifted_plan = plan(system)
        if unlifted_plan.exact and unlifted_plan.max_k >= k:
            return LearnedPlan(system, unlifted_plan, displacements)

    polytope = _select_tight_polytope(system)
    system_with_set = AffineSystem(system.linear, system.offset, system.probabilities, system.name, [polytope.vertices])
    lifted_system = lift(system_with_set, height=compute_diameter([polytope]))
    return LearnedPlan(system, plan(lifted_system), displacements)
