"""The search for invariant convex polytopes P, those with `f_j(P) ⊂ P` for all j. They are the candidates for C₀."""

from collections.abc import Iterator
from itertools import product

import numpy as np
from scipy.linalg import qr

from ifsgen.constructor.affine import AffineSystem
from ifsgen.constructor.polytope import RELATIVE_ROUNDING_ERROR, Polytope
from ifsgen.errors import IfsgenError

MAX_POLYTOPE_DIMENSION = 6  # the cost of a convex hull grows exponentially with the dimension
MAX_FACE_COUNT = 1024  # over all cells of C₁; the network's width grows in proportion to it
MAX_SEED_WORD_COUNT = 400  # bounds the number of words of one length whose fixed points start the search
MAX_GROWTH_ITERATIONS = 200  # a hull that is still growing then is abandoned
INVARIANCE_TOLERANCE = 1e-13  # relative to the thickness of a polytope; a little above rounding error
RELATIVE_MARGINS = (0.3, 0.1, 0.03, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6)  # around the attractor, from loose to tight


class NoIndicatorError(IfsgenError):
    """The system is well formed, but no network φ_k can be built for it."""


def create_precision_error(system: AffineSystem) -> NoIndicatorError:
    """Create the error for cells that are thinner than the rounding error of their coordinates."""
    return NoIndicatorError(
        f"float64 cannot resolve the cells of {system.name}: they are too thin or too far from the origin; "
        "rescale and center its coordinates"
    )


def require_tractable_size(system: AffineSystem) -> None:
    """Raise `NoIndicatorError` if the dimension is too high, or if even simplices would have too many faces."""
    if system.dimension > MAX_POLYTOPE_DIMENSION:
        raise NoIndicatorError(
            f"{system.name} has {system.dimension} dimensions, but φ_k supports at most {MAX_POLYTOPE_DIMENSION}; "
            "compare samples by distance instead"
        )
    if system.map_count * (system.dimension + 1) > MAX_FACE_COUNT:
        raise NoIndicatorError(
            f"the cells of {system.map_count} maps have over {MAX_FACE_COUNT:,} faces, the maximum for φ_k; "
            "use fewer maps"
        )


def require_invertible_maps(system: AffineSystem) -> None:
    """Raise `NoIndicatorError` if a map is singular. Both T and the membership search apply the inverse maps."""
    is_singular = system.singular_values[:, -1] <= 1e-12 * np.maximum(system.norms, 1)
    if is_singular.any():
        raise NoIndicatorError(
            f"map {is_singular.argmax() + 1} of {system.name} is singular, and φ_k needs the inverse of every map; "
            "make it invertible, or compare samples by distance"
        )


def _compute_periodic_points(system: AffineSystem) -> np.ndarray:
    """Return the fixed points of all short words. The vertices of a polygonal attractor are images of these."""
    max_length = max(1, int(np.log(MAX_SEED_WORD_COUNT) / np.log(max(system.map_count, 2))))
    points = []
    for length in range(1, max_length + 1):
        words = system.words(length)
        word_system = AffineSystem(words.linear, words.offset)
        is_attracting = word_system.is_attracting
        if not is_attracting.all():
            map_indices = np.unravel_index(is_attracting.argmin(), [system.map_count] * length)
            composition = " ∘ ".join(f"map {index + 1}" for index in map_indices)
            raise NoIndicatorError(
                f"{composition} of {system.name} does not contract, so the sets C_k do not converge to an attractor; "
                "scale it down, or compare samples by distance"
            )
        points.append(word_system.fixed_points())
    return np.concatenate(points)


def _compute_seed_points(system: AffineSystem) -> np.ndarray:
    """Return points of the attractor, extruded along each axis in which it is flat, because cells need a volume."""
    points = np.r_[_compute_periodic_points(system), system.hutchinson(system.fixed_points())]
    # Tiling gives at least `dimension` rows, so that the SVD returns a full basis.
    differences = np.tile(points - points[0], (system.dimension, 1))
    _, singular_values, axes = np.linalg.svd(differences, full_matrices=False)
    flat_axes = axes[singular_values <= 1e-9 * singular_values[0]]

    extent = np.ptp(points, axis=0).max()
    magnitude = np.abs(points).max()
    if extent <= 1e-14 * magnitude:  # the attractor is a single point
        flat_axes = axes
        extent = max(1.0, magnitude)
    elif extent < 1e-8 * magnitude:
        raise create_precision_error(system)

    for axis in flat_axes:
        points = np.r_[points + axis * extent / 4, points - axis * extent / 4]
    return points


def _select_initial_simplex(points: np.ndarray) -> np.ndarray:
    """Select `dimension + 1` of the points that span a large volume, by a QR decomposition with pivoting."""
    outermost = points[np.linalg.norm(points - points.mean(0), axis=1).argmax()]
    _, pivots = qr((points - outermost).T, mode="r", pivoting=True)
    return np.r_[[outermost], points[pivots[: points.shape[1]]]]


def _grow_polytope(system: AffineSystem, seeds: np.ndarray, relative_tolerance: float) -> Polytope | None:
    """Grow a simplex until it contains `seeds` and its own images, to within `relative_tolerance` of its thickness.

    Returns None if the polytope is degenerate, gains too many faces, or does not stop growing.
    """
    vertices = _select_initial_simplex(seeds)
    rounding_error = RELATIVE_ROUNDING_ERROR * np.abs(seeds).max()
    for _ in range(MAX_GROWTH_ITERATIONS):
        try:
            polytope = Polytope.hull(vertices)
        except IfsgenError:  # too thin for Qhull
            return None
        # The limit is relaxed here, since an intermediate polytope can have many more faces than the final one.
        if polytope.face_count * system.map_count > MAX_FACE_COUNT * system.dimension**2:
            return None

        required_points = np.r_[seeds, system.hutchinson(polytope.vertices)]
        face_distances = polytope.compute_face_distances(required_points)
        is_violated = face_distances.min(0) < -max(relative_tolerance * polytope.thickness, rounding_error)
        if not is_violated.any():
            return polytope

        # For each violated face, add the point that is farthest beyond it.
        vertices = np.r_[polytope.vertices, required_points[np.unique(face_distances.argmin(0)[is_violated])]]
    return None


def _iter_enlarged_seeds(system: AffineSystem, seeds: np.ndarray) -> Iterator[np.ndarray]:
    """Yield point sets that enclose the attractor with decreasing margins: a box and an approximate hull for each.

    Growth from a set with a margin ends after finitely many iterations.
    """

    def enlarge(points: np.ndarray, margin: float) -> np.ndarray:
        return points + margin * (points - points.mean(0))

    for margin in RELATIVE_MARGINS:
        approximate_hull = _grow_polytope(system, seeds, margin / 4)
        points = seeds if approximate_hull is None else approximate_hull.vertices
        box_corners = np.array(list(product(*zip(points.min(0), points.max(0), strict=True))))
        yield enlarge(box_corners, margin)
        if approximate_hull is None:
            return
        yield enlarge(points, margin)


def _iter_grown_polytopes(system: AffineSystem) -> Iterator[Polytope | None]:
    """Yield the result of each attempt at growth, in order of preference."""
    seeds = _compute_seed_points(system)
    hull = _grow_polytope(system, seeds, INVARIANCE_TOLERANCE)
    # Growth also ends for a smooth hull, but with many tiny faces. Such a hull is the last resort.
    is_simple_hull = hull is not None and len(hull.vertices) <= 2 ** (system.dimension + 1)

    if is_simple_hull:
        yield hull
    for enlarged_seeds in _iter_enlarged_seeds(system, seeds):
        yield _grow_polytope(system, enlarged_seeds, INVARIANCE_TOLERANCE)
    if not is_simple_hull:
        yield hull


def iter_invariant_polytopes(system: AffineSystem) -> Iterator[Polytope]:
    """Yield invariant polytopes: the attractor's convex hull if it has few vertices, then polytopes around it.

    Raises:
        NoIndicatorError: If none is found whose images have at most `MAX_FACE_COUNT` faces in total.
    """
    require_tractable_size(system)
    has_yielded = False
    for polytope in _iter_grown_polytopes(system):
        if polytope is not None and polytope.face_count * system.map_count <= MAX_FACE_COUNT:
            has_yielded = True
            yield polytope
    if not has_yielded:
        raise NoIndicatorError(
            f"no polytope of at most {MAX_FACE_COUNT // system.map_count} faces was found that contains its own "
            f"images under {system.name}; give one as nice_set, or compare samples by distance"
        )
