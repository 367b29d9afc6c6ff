"""Convex polytopes, their unions, and the linear programs that compare them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.optimize import linprog
from scipy.spatial import ConvexHull, QhullError, cKDTree
from scipy.spatial.distance import pdist

from ifsgen.errors import IfsgenError

RELATIVE_ROUNDING_ERROR = 16 * np.finfo(float).eps  # a generous estimate for evaluating an affine map in float64
MAX_REGION_COUNT = 2000  # bounds the number of linear programs in `union_contains`
_SOLVER_OPTIONS = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}
_FLAT_POLYTOPE_MESSAGE = "the polytope is flat; give vertices that enclose a volume"


@dataclass(frozen=True, eq=False)
class Polytope:
    """The convex hull of `vertices`, which is also the set where `normals @ x + offsets ≥ 0`.

    Attributes:
        vertices: An array of shape `(vertex_count, dimension)`.
        normals: The inward unit normals of the faces, of shape `(face_count, dimension)`.
        offsets: An array of shape `(face_count,)`.

    >>> Polytope.hull(np.array([[0.0], [1.0]])).depth(np.array([[0.25], [2.0]])).tolist()
    [0.25, -1.0]
    """

    vertices: np.ndarray
    normals: np.ndarray
    offsets: np.ndarray

    @classmethod
    def _from_normals(cls, vertices: np.ndarray, normals: np.ndarray) -> Self:
        """Choose the offsets so that each face passes through its outermost vertex."""
        return cls(vertices, normals, -(vertices @ normals.T).min(0))

    @classmethod
    def hull(cls, points: np.ndarray) -> Self:
        """Compute the convex hull of `points`, of shape `(point_count, dimension)`.

        Raises:
            IfsgenError: If all points lie in one hyperplane.
        """
        extent = np.ptp(points, axis=0).max()
        if extent == 0:
            raise IfsgenError(_FLAT_POLYTOPE_MESSAGE)
        if points.shape[1] == 1:
            return cls._from_normals(np.array([points.min(0), points.max(0)]), np.array([[1.0], [-1.0]]))

        try:
            hull = ConvexHull((points - points.mean(0)) / extent)
        except QhullError as error:
            raise IfsgenError(_FLAT_POLYTOPE_MESSAGE) from error
        # Qhull triangulates each face, so it repeats the face's normal, exactly or up to rounding.
        normals = np.unique(-hull.equations[:, :-1], axis=0)
        duplicate_indices = cKDTree(normals).query_pairs(1e-12, output_type="ndarray")[:, 1]
        return cls._from_normals(points[hull.vertices], np.delete(normals, duplicate_indices, axis=0))

    @property
    def face_count(self) -> int:
        return len(self.normals)

    @property
    def thickness(self) -> float:
        """The radius of the largest inscribed ball that is centered at the mean of the vertices."""
        return float(self.depth(self.vertices.mean(0)))

    def compute_face_distances(self, points: np.ndarray) -> np.ndarray:
        """Return the signed distances to each face's hyperplane, positive inside, of shape `(..., face_count)`."""
        return points @ self.normals.T + self.offsets

    def depth(self, points: np.ndarray) -> np.ndarray:
        """Evaluate the indicator of the paper's section 3.1, the minimum face distance. It is ≥ 0 exactly inside."""
        return self.compute_face_distances(points).min(-1)

    def transform(self, linear: np.ndarray, offset: np.ndarray) -> Self:
        """Return the image of the polytope under the invertible map `x → linear @ x + offset`."""
        normals = np.linalg.solve(linear.T, self.normals.T).T
        normals /= np.linalg.norm(normals, axis=1, keepdims=True)
        return self._from_normals(self.vertices @ linear.T + offset, normals)


def stack_vertices(union: Sequence[Polytope]) -> np.ndarray:
    """Return the vertices of all polytopes as one array."""
    return np.concatenate([part.vertices for part in union])


def compute_diameter(union: Sequence[Polytope]) -> float:
    """Return the largest distance between two points of a union of polytopes."""
    return float(pdist(stack_vertices(union)).max())


def compute_union_depth(union: Sequence[Polytope], points: np.ndarray) -> np.ndarray:
    """Return the maximum of `Polytope.depth` over a union of polytopes, which is ≥ 0 exactly on the union."""
    return np.max([part.depth(points) for part in union], axis=0)


class _Region(NamedTuple):
    """The convex set where `normals @ x + offsets ≥ 0`. Unlike a `Polytope`, it may be empty and has no vertices."""

    normals: np.ndarray
    offsets: np.ndarray

    def intersect(self, normals: np.ndarray, offsets: np.ndarray) -> "_Region":
        """Return the intersection with one half-space or with several."""
        return _Region(np.vstack([self.normals, normals]), np.r_[self.offsets, offsets])

    def compute_inradius(self) -> float:
        """Solve `max_x min(normals @ x + offsets)`: the radius of the largest inscribed ball, negative if empty."""
        # The variables are x and the radius r. Minimize −r subject to −normals @ x + r ≤ offsets.
        cost = np.r_[np.zeros(self.normals.shape[1]), -1]
        constraints = np.c_[-self.normals, np.ones(len(self.normals))]
        result = linprog(cost, constraints, self.offsets, bounds=(None, None), options=_SOLVER_OPTIONS)
        if not result.success:
            raise IfsgenError(f"a linear program on the cells failed ({result.message}); give a simpler nice_set")
        return float(-result.fun)


def compute_overlap(first: Polytope, second: Polytope) -> float:
    """Return the radius of the largest ball in both polytopes: 0 if they only touch, negative if they are disjoint."""
    return _Region(first.normals, first.offsets).intersect(second.normals, second.offsets).compute_inradius()


def _subtract_polytope(region: _Region, polytope: Polytope, tolerance: float) -> list[_Region]:
    """Partition `region` minus `polytope` into convex regions, omitting those with an inradius up to `tolerance`."""
    if region.intersect(polytope.normals, polytope.offsets).compute_inradius() <= tolerance:
        return [region]

    remainders = []
    for normal, offset in zip(polytope.normals, polytope.offsets, strict=True):
        beyond_face = region.intersect(-normal, -offset)
        if beyond_face.compute_inradius() > tolerance:
            remainders.append(beyond_face)
        region = region.intersect(normal, offset)
    return remainders


def union_contains(union: Sequence[Polytope], polytope: Polytope, tolerance: float) -> bool:
    """Return whether `polytope` is a subset of `union`, up to the distance `tolerance`."""
    if any(part.depth(polytope.vertices).min() >= -tolerance for part in union):
        return True
    if compute_union_depth(union, polytope.vertices).min() < -tolerance:
        return False

    # The polytope straddles several parts. Subtract each in turn, and test whether any volume remains.
    regions = [_Region(polytope.normals, polytope.offsets)]
    region_count = 0
    for part in union:
        regions = [remainder for region in regions for remainder in _subtract_polytope(region, part, tolerance)]
        region_count += len(regions)
        if region_count > MAX_REGION_COUNT:
            raise IfsgenError(f"testing nice_set splits it into over {MAX_REGION_COUNT:,} regions; use fewer polytopes")
    return not regions
