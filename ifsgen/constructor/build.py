"""The entry points from a system to φ_k: choose C₀ and δ, and determine how many levels float64 supports."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ifsgen.constructor import nice_sets
from ifsgen.constructor.affine import AffineSystem
from ifsgen.constructor.catalog import SystemLike, resolve
from ifsgen.constructor.invariant_polytopes import create_precision_error
from ifsgen.constructor.level_weights import compute_level_weights
from ifsgen.constructor.network import Indicator
from ifsgen.constructor.nice_sets import DEFAULT_DELTA, MAX_DELTA, MIN_DELTA, NiceSet, compute_cells
from ifsgen.constructor.polytope import RELATIVE_ROUNDING_ERROR, Polytope, compute_diameter, stack_vertices
from ifsgen.constructor.validation import MAX_LEVEL, validate_level, validate_number
from ifsgen.errors import IfsgenError


def estimate_rounding_errors(system: AffineSystem, parts: list[Polytope], max_error: float = np.inf) -> np.ndarray:
    """Estimate from above the rounding error of `φ₁(Tᵏ⁻¹x)` for k = 1, 2, …, relative to the diameter of C₀.

    Each inverse map amplifies the accumulated error and adds its own: `e_{k+1} = e_k · max ‖f_j⁻¹‖ + e_1`.

    Args:
        system: Invertible maps.
        parts: The polytopes of C₀.
        max_error: The largest acceptable error. 1% of the thinnest cell's thickness is a second limit.

    Returns:
        The acceptable errors `e_1, e_2, …`. Their count is the deepest level that float64 supports.
    """
    diameter = compute_diameter(parts)
    min_thickness = min(cell.thickness for cell in compute_cells(system, parts))
    max_error = min(max_error, min_thickness / diameter / 100)

    error_per_level = RELATIVE_ROUNDING_ERROR * (1 + np.abs(stack_vertices(parts)).max() / diameter)
    amplification = 1 / system.singular_values.min()
    errors = [error_per_level]
    while errors[-1] <= max_error and len(errors) <= MAX_LEVEL:
        errors.append(errors[-1] * amplification + error_per_level)
    return np.array(errors[:-1])


def require_supported_level(system: AffineSystem, k: int, max_k: int, extra_remedy: str = "") -> None:
    """Raise an `IfsgenError` that names the limiting map if `k` exceeds `max_k`. `extra_remedy` ends the message."""
    if validate_level(k) <= max_k:
        return
    min_singular_values = system.singular_values[:, -1]
    raise IfsgenError(
        f"k={k} exceeds the precision of float64: inverting map {min_singular_values.argmin() + 1} of {system.name} "
        f"multiplies the rounding error by {1 / min_singular_values.min():.3g} at each level; "
        f"use k ≤ {max_k}{extra_remedy}"
    )


@dataclass(frozen=True, eq=False)
class Plan:
    """The part of the construction of φ_k that does not depend on k.

    Attributes:
        system: The maps.
        nice: The set C₀.
        delta: The width δ of the gates of T, relative to the diameter of C₀.
        rounding_errors: The result of `estimate_rounding_errors`.
    """

    system: AffineSystem
    nice: NiceSet
    delta: float
    rounding_errors: np.ndarray

    @property
    def max_k(self) -> int:
        """The deepest level that float64 supports."""
        return len(self.rounding_errors)

    @property
    def exact(self) -> bool:
        """Whether Theorem 1 applies. If not, the sign can be wrong where an orbit comes within δ of two cells."""
        return self.nice.is_totally_disconnected

    def network(self, k: int, recurrent: bool = True) -> Indicator:
        """Build φ_k, for a `k` of at most `max_k`. If `recurrent` is true, all levels share their weights."""
        can_increase_delta = not self.exact and self.delta < MAX_DELTA
        require_supported_level(self.system, k, self.max_k, " or a larger delta" if can_increase_delta else "")

        weights = compute_level_weights(self.system, self.nice.parts, self.delta)
        # C_k is closed and its boundary contains points of the attractor, which rounding must not reject.
        weights.head[0, -1] += self.rounding_errors[k - 1]
        return Indicator(weights, k, recurrent, self._describe_network(int(k)))

    def _describe_network(self, k: int) -> dict[str, Any]:
        """Return `Indicator.facts`. Its keys are stored in `phi.safetensors` and `construct.json`."""
        map_count = self.system.map_count
        dimension = self.system.dimension
        part_count = len(self.nice.parts)
        max_face_count = max(part.face_count for part in self.nice.parts)

        # The paper's equation 31, with ⌈log₂ n⌉ = (n − 1).bit_length().
        faces_per_map = max_face_count * part_count
        width_bound = map_count * max(dimension + faces_per_map, 2 * dimension) + map_count * faces_per_map
        depth_bound = k * ((max_face_count - 1).bit_length() + (map_count * part_count - 1).bit_length() + 2)
        return {
            "system": self.system.name,
            "kind": self.nice.kind,
            "exact": self.exact,
            "delta": self.delta,
            "rounding": float(self.rounding_errors[k - 1]),
            "max_k": self.max_k,
            "width_bound": width_bound,
            "depth_bound": depth_bound,
            "nice_set": [part.vertices.tolist() for part in self.nice.parts],
        }


def plan(system: SystemLike, delta: float = DEFAULT_DELTA) -> Plan:
    """Find C₀ once, for networks of any depth. `system` and `delta` are as for `indicator`.

    Raises:
        NoIndicatorError: If no φ_k can be built for the system.

    >>> cantor_plan = plan("cantor")
    >>> cantor_plan.exact, cantor_plan.network(k=3).k
    (True, 3)
    """
    delta = validate_number("delta", delta, MIN_DELTA, MAX_DELTA)
    system = resolve(system)
    nice = nice_sets.nice_set(system, max_overlap=delta)
    if nice.is_totally_disconnected:
        delta = -nice.overlap  # the gap between the cells

    # A gate stays fully open up to δ/4 outside its cell, so the rounding error must stay below that.
    rounding_errors = estimate_rounding_errors(system, nice.parts, max_error=delta / 4)
    if not len(rounding_errors):
        raise create_precision_error(system)
    return Plan(system, nice, delta, rounding_errors)


def indicator(
    system: SystemLike, k: int, *, recurrent: bool = True, delta: float = DEFAULT_DELTA, lift: bool = False
) -> Indicator:
    """Build the ReLU network `φ_k(x) = min(φ₁(x), φ₁(Tx), …, φ₁(Tᵏ⁻¹x))`, which is ≥ 0 on `C_k = Hᵏ C₀`.

    Args:
        system: An `AffineSystem`, or a name or path that `resolve` accepts.
        k: The level, from 1 to `plan(system).max_k`.
        recurrent: Whether all levels share one set of weights.
        delta: The width of the gates of T, relative to the diameter of C₀. It applies if the cells touch or overlap;
            otherwise the gap between them is used.
        lift: Whether to build the network of the lifted system, which tests pairs `(x, t)` and allows the cells of
            `system` to overlap.

    Returns:
        A module that maps points of shape `(..., dimension)` to values of shape `(...)`.

    Raises:
        NoIndicatorError: If no φ_k can be built for the system.

    >>> (indicator("cantor", k=8)([0.25, 0.5]) >= 0).tolist()
    [True, False]
    """
    validate_level(k)
    if lift:
        system = nice_sets.lift(system)
    return plan(system, delta).network(k, recurrent)
