"""Nice sets: validating a given one, searching for one, and lifting a system so that it has one."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from ifsgen.constructor.affine import AffineSystem
from ifsgen.constructor.catalog import SystemLike, resolve
from ifsgen.constructor.invariant_polytopes import (
    MAX_FACE_COUNT,
    NoIndicatorError,
    iter_invariant_polytopes,
    require_invertible_maps,
    require_tractable_size,
)
from ifsgen.constructor.polytope import Polytope, compute_diameter, compute_overlap, stack_vertices, union_contains
from ifsgen.constructor.validation import validate_number
from ifsgen.errors import IfsgenError

# These four lengths are relative to the diameter of C₀. δ is the width of the gates of T.
TOUCHING_TOLERANCE = 1e-9  # a gap or an overlap up to this counts as touching; ten times the solver's tolerance
DEFAULT_DELTA = 1e-6  # a larger δ misclassifies more points, and a smaller δ supports fewer levels
MIN_DELTA = 1e-12  # the rounding error must stay below δ/4
MAX_DELTA = 0.05  # a wider gate misclassifies a large fraction of the attractor

SUGGESTED_DELTA_RATIO = 1.1  # to the overlap; the suggestion must still exceed it after rounding to two digits
MAX_REFINED_POLYTOPES = 3  # bounds the time of the search among unions


@dataclass(frozen=True, eq=False)
class NiceSet:
    """An invariant union of convex polytopes, with the separation of its images.

    Attributes:
        parts: The polytopes.
        overlap: The largest overlap between cells of different maps, relative to the diameter of the set. If it is
            negative, its magnitude is a lower bound on the gap between them.
        closest_maps: The two maps whose cells have that overlap, numbered from 1.
    """

    parts: list[Polytope]
    overlap: float
    closest_maps: tuple[int, int]

    @property
    def is_totally_disconnected(self) -> bool:
        return self.overlap < -TOUCHING_TOLERANCE

    @property
    def is_overlapping(self) -> bool:
        return self.overlap > TOUCHING_TOLERANCE

    @property
    def kind(self) -> str:
        """One of "totally disconnected", "just touching" and "overlapping"."""
        if self.is_totally_disconnected:
            return "totally disconnected"
        return "overlapping" if self.is_overlapping else "just touching"

    def describe_overlap(self) -> str:
        """Return a clause for error messages that names the overlapping cells."""
        first, second = self.closest_maps
        return f"the cells of maps {first} and {second} overlap by {self.overlap:.2g} of the diameter"


def compute_cells(system: AffineSystem, parts: Sequence[Polytope]) -> list[Polytope]:
    """Apply the Hutchinson operator to a union of polytopes. The images under the first map come first."""
    maps = zip(system.linear, system.offset, strict=True)
    return [part.transform(linear, offset) for linear, offset in maps for part in parts]


def _count_cell_faces(system: AffineSystem, parts: Sequence[Polytope]) -> int:
    return system.map_count * sum(part.face_count for part in parts)


def _normalize_polytopes(polytopes: Sequence[Polytope], reference: Sequence[Polytope]) -> list[Polytope]:
    """Change to coordinates in which `reference` has diameter 1, because the solver's tolerances are absolute."""
    origin = stack_vertices(reference).min(0)
    diameter = compute_diameter(reference)
    return [polytope.transform(np.eye(len(origin)) / diameter, -origin / diameter) for polytope in polytopes]


def _bound_overlaps(cells: list[Polytope], first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Bound from above the overlap of each pair `cells[first[i]], cells[second[i]]`, without a linear program.

    A negative result is minus a lower bound on the gap between the two cells.
    """
    vertices = stack_vertices(cells)
    start_indices = np.cumsum([0] + [len(cell.vertices) for cell in cells[:-1]])
    # clearance[a, b] is the distance by which cell b lies beyond the face of cell a that separates them best.
    clearance = np.array(
        [-np.maximum.reduceat(cell.compute_face_distances(vertices), start_indices).min(1) for cell in cells]
    )
    min_clearance, max_clearance = np.sort([clearance[first, second], clearance[second, first]], axis=0)
    return np.where(min_clearance > TOUCHING_TOLERANCE, -min_clearance, np.maximum(-max_clearance / 2, 0))


def _measure_overlap(system: AffineSystem, parts: list[Polytope], stop_above: float) -> NiceSet:
    """Find the largest overlap between cells of different maps, or the first that exceeds `stop_above`."""
    cells = _normalize_polytopes(compute_cells(system, parts), parts)
    map_indices = np.arange(len(cells)) // len(parts)
    first, second = np.nonzero(map_indices[:, None] < map_indices)
    upper_bounds = _bound_overlaps(cells, first, second)

    # In order of decreasing upper bound, most pairs need no linear program.
    max_overlap = -1.0
    closest_maps = (1, 1)
    for pair_index in np.argsort(-upper_bounds, kind="stable"):
        upper_bound = float(upper_bounds[pair_index])
        if upper_bound <= max_overlap + TOUCHING_TOLERANCE / 100 or max_overlap > stop_above:
            break
        first_index = first[pair_index]
        second_index = second[pair_index]
        overlap = upper_bound if upper_bound < 0 else compute_overlap(cells[first_index], cells[second_index])
        if overlap > max_overlap:
            max_overlap = overlap
            closest_maps = (int(map_indices[first_index]) + 1, int(map_indices[second_index]) + 1)
    return NiceSet(parts, max_overlap, closest_maps)


def _validate_invariant_set(system: AffineSystem, vertex_arrays: list[np.ndarray]) -> list[Polytope]:
    """Convert the user's `nice_set` to polytopes, and check that their union contains its own images."""
    vertex_count = sum(map(len, vertex_arrays))
    if not 0 < vertex_count <= MAX_FACE_COUNT:
        raise IfsgenError(f"nice_set has {vertex_count:,} vertices; give 1 to {MAX_FACE_COUNT:,}")

    parts = []
    for part_number, vertices in enumerate(vertex_arrays, 1):
        try:
            parts.append(Polytope.hull(vertices))
        except IfsgenError as error:
            raise IfsgenError(f"in part {part_number} of nice_set, {error}") from error
        if _count_cell_faces(system, parts) > MAX_FACE_COUNT:
            raise IfsgenError(f"the cells of nice_set have over {MAX_FACE_COUNT:,} faces; give a simpler set")

    normalized_parts = _normalize_polytopes(parts, parts)
    for cell_index, cell in enumerate(_normalize_polytopes(compute_cells(system, parts), parts)):
        if not union_contains(normalized_parts, cell, TOUCHING_TOLERANCE):
            map_index, part_index = divmod(cell_index, len(parts))
            raise IfsgenError(
                f"nice_set is not nice: map {map_index + 1} takes part {part_index + 1} outside the set; "
                "enlarge it, or omit nice_set to search for one"
            )
    return parts


def _iter_candidates(system: AffineSystem) -> Iterator[NiceSet]:
    """Yield invariant convex sets P, then the unions `Hʳ P`, which are invariant too and closer to the attractor."""
    convex_candidates = []
    for polytope in iter_invariant_polytopes(system):
        candidate = _measure_overlap(system, [polytope], stop_above=MAX_DELTA)
        convex_candidates.append(candidate)
        yield candidate

    # Of the polytopes with equal face counts, only the one with the least overlap is refined.
    convex_candidates.sort(key=lambda candidate: candidate.overlap)
    parts_by_face_count = {
        _count_cell_faces(system, candidate.parts): candidate.parts for candidate in reversed(convex_candidates)
    }
    unions = list(parts_by_face_count.values())[-MAX_REFINED_POLYTOPES:]

    while unions:
        unions = [
            compute_cells(system, parts)
            for parts in unions
            if _count_cell_faces(system, parts) * system.map_count <= MAX_FACE_COUNT
        ]
        for parts in unions:
            # The measurement stops at the first overlap, which need not be the largest, so only a success is yielded.
            candidate = _measure_overlap(system, parts, stop_above=TOUCHING_TOLERANCE)
            if not candidate.is_overlapping:
                yield candidate


def _create_overlap_error(system: AffineSystem, best_candidate: NiceSet) -> NoIndicatorError:
    """Create the error for a failed search. Only an excess of volume proves that no nice set exists."""
    volume_ratio = system.singular_values.prod(1).sum()
    if volume_ratio > 1 + TOUCHING_TOLERANCE:
        cause = f"{system.name} has no nice set, as its cells have {volume_ratio:.10g} times the volume of the set"
    else:
        cause = f"no nice set was found for {system.name}"

    remedy = "use lift=true for an exact network in one more dimension"
    suggested_delta = SUGGESTED_DELTA_RATIO * best_candidate.overlap
    if suggested_delta < MAX_DELTA:
        remedy += f", or delta={suggested_delta:.2g} for an approximate one"
    return NoIndicatorError(f"{cause}: for the best convex set tried, {best_candidate.describe_overlap()}; {remedy}")


def nice_set(system: SystemLike, max_overlap: float = 0.0) -> NiceSet:
    """Validate the system's own `nice_set`, or search for a nice set if it has none.

    Args:
        system: An `AffineSystem`, or a name or path that `resolve` accepts.
        max_overlap: The overlap of the cells, relative to the diameter, that is accepted if no nice set is found.

    Raises:
        IfsgenError: If the system's own set is not nice.
        NoIndicatorError: If the search fails.

    >>> nice_set("cantor").kind
    'totally disconnected'
    """
    system = resolve(system)
    require_tractable_size(system)
    require_invertible_maps(system)

    if system.nice_set is not None:
        given_set = _measure_overlap(system, _validate_invariant_set(system, system.nice_set), stop_above=MAX_DELTA)
        if given_set.overlap > max(max_overlap, TOUCHING_TOLERANCE):
            raise IfsgenError(
                f"nice_set is not nice: {given_set.describe_overlap()}; shrink it, or omit nice_set to search for one"
            )
        return given_set

    overlapping_candidates = []
    for candidate in _iter_candidates(system):
        if not candidate.is_overlapping:
            return candidate
        overlapping_candidates.append(candidate)

    acceptable_candidates = [candidate for candidate in overlapping_candidates if candidate.overlap <= max_overlap]
    if acceptable_candidates:
        return min(acceptable_candidates, key=lambda candidate: _count_cell_faces(system, candidate.parts))
    raise _create_overlap_error(system, min(overlapping_candidates, key=lambda candidate: candidate.overlap))


def _find_invariant_set(system: AffineSystem) -> list[Polytope]:
    """Return the system's own set, or else the first invariant polytope. The images may overlap."""
    if system.nice_set is None:
        return [next(iter_invariant_polytopes(system))]
    require_tractable_size(system)
    require_invertible_maps(system)
    return _validate_invariant_set(system, system.nice_set)


def base_set(system: SystemLike) -> list[Polytope]:
    """Return the polytopes of the C₀ that φ_k uses, or if there is none, of an invariant set whose images overlap.

    >>> (interval,) = base_set("cantor")
    >>> np.allclose(interval.vertices, [[0], [1]])
    True
    """
    system = resolve(system)
    if system.nice_set is None:
        with suppress(NoIndicatorError):
            return nice_set(system, max_overlap=DEFAULT_DELTA).parts
    return _find_invariant_set(system)


def lift(system: SystemLike, height: float = 1.0) -> AffineSystem:
    """Add a coordinate `t` that separates the cells, as in the paper's appendix C.

    With J maps, map `j` becomes `(x, t) → (f_j(x), t / (3 (J + 1)) + height · j / (J + 1))`. For any invariant set P,
    the prism `P × [0, height]` is a nice set of the lifted system, which stores it as its `nice_set`.

    Args:
        system: An `AffineSystem` with invertible maps, or a name or path that `resolve` accepts.
        height: The range of `t`. A height near the diameter of P lets float64 resolve the most levels.

    >>> lift("cantor")
    AffineSystem('cantor_lifted', maps=2, dimension=2)
    """
    system = resolve(system)
    height = validate_number("height", height, 1e-100, 1e100)
    require_invertible_maps(system)
    parts = _find_invariant_set(system)
    cap_count = 2 * system.map_count * len(parts)  # each prism adds a top and a bottom face
    if _count_cell_faces(system, parts) + cap_count > MAX_FACE_COUNT:
        raise NoIndicatorError(f"the lifted cells of {system.name} have over {MAX_FACE_COUNT:,} faces; use fewer maps")

    slot_count = system.map_count + 1
    linear = np.pad(system.linear, [(0, 0), (0, 1), (0, 1)])
    linear[:, -1, -1] = 1 / (3 * slot_count)
    offset = np.c_[system.offset, height * np.arange(1, slot_count) / slot_count]
    prisms = [np.c_[np.tile(part.vertices, (2, 1)), np.repeat([0, height], len(part.vertices))] for part in parts]
    return AffineSystem(linear, offset, system.probabilities, f"{system.name}_lifted", prisms)
