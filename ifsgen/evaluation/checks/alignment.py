"""Estimate the affine map that takes an attractor onto a set of samples, from the two point sets alone.

The steps are:

1. Whiten the convex hull of each set, after which two affine copies differ only by a rotation or a reflection.
2. Score many orthogonal matrices, and run iterative closest point (ICP) from the best ones.
3. Refine the distinct results by Gauss–Newton steps on the distances to the attractor, and select one.

A *transform* here is an affine map on row vectors, stored as one matrix of shape `(dim + 1, dim)`: the linear part,
followed by the offset in the last row.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import polar
from scipy.spatial import cKDTree
from scipy.stats import ortho_group

from ifsgen.constructor import Polytope
from ifsgen.constructor.distances import Attractor
from ifsgen.errors import IfsgenError

# The number of orthogonal matrices to try grows too quickly with the dimension.
MAX_DIMENSION = 3

# A set is degenerate if the ratio of its smallest singular value to its largest is at most this.
MIN_SINGULAR_VALUE_RATIO = 1e-6
# The uniform points from which the mean and covariance of a hull are estimated.
HULL_SAMPLE_COUNT = 2**14
# Subsampling keeps one point in each grid cell, of side `dim` divided by this. Whitened sets span a few hundred cells,
# so digits in the base `CELL_KEY_BASE` identify a cell.
GRID_RESOLUTION = 50
CELL_KEY_BASE = 4096.0

PLANAR_ANGLE_STEP_DEGREES = 6
SPATIAL_ROTATION_COUNT = 2000
SCORING_POINT_COUNT = 64

ICP_START_COUNT = 16
ICP_POINT_COUNT = 400
ICP_STEPS = 20

# A fit is as good as the best one if its error is at most this multiple of the best error, plus an absolute tolerance.
EQUIVALENT_ERROR_RATIO = 1.5
ICP_ERROR_TOLERANCE = 0.02
# Two whitened transforms are distinct if some entries differ by more than this.
MIN_TRANSFORM_DIFFERENCE = 0.2
MAX_CANDIDATE_COUNT = 8
SELECTION_POINT_COUNT = 100
SELECTION_STEPS = 8
FINAL_POINT_COUNT = 600
FINAL_STEPS = 30

# A displaced point of a fractal is often near another part of it, so its distance understates the displacement.
# Gauss–Newton steps are therefore lengthened at first, and halved whenever the error does not decrease enough.
INITIAL_STEP_SIZE = 1.7
MIN_STEP_SIZE = 0.4
MAX_ERROR_RATIO = 0.995
# Distances are computed to these fractions of the diameter, at first and at best.
INITIAL_RELATIVE_PRECISION = 1e-4
MIN_RELATIVE_PRECISION = 1e-7
# A step above this fraction of the diameter is no refinement, and shows that the two sets are different.
MAX_RELATIVE_STEP = 0.02


@dataclass(frozen=True, eq=False)
class Frame:
    """An affine change of coordinates: the point `x` of a system lies at `linear @ x + offset` among the samples."""

    linear: np.ndarray
    offset: np.ndarray

    def apply_inverse(self, samples: np.ndarray) -> np.ndarray:
        """Return `samples`, of shape `(count, dim)`, in the system's coordinates."""
        return np.linalg.solve(self.linear, (samples - self.offset).T).T

    def to_json(self) -> dict[str, Any]:
        """Return the value of the key `frame` in `check.json`."""
        return {"linear": self.linear.tolist(), "offset": self.offset.tolist()}

    def __str__(self) -> str:
        # The largest entry of `linear` gets four significant digits. Adding 0.0 turns −0.0 into 0.0.
        decimals = 3 - int(np.floor(np.log10(np.abs(self.linear).max())))
        linear = self.linear.round(decimals) + 0.0
        offset = self.offset.round(decimals) + 0.0
        return f"x → {linear.tolist()} x + {offset.tolist()}"


class _Fit(NamedTuple):
    """A transform, and the root mean square distance that remains after applying it."""

    error: float
    transform: np.ndarray


def find_frame(samples: np.ndarray, attractor: Attractor) -> Frame:
    """Find the frame in which `attractor` best matches `samples`, of shape `(count, dim)`.

    A symmetric attractor has several equally good frames. The one with the smallest rotation is returned.

    Raises:
        IfsgenError: If `dim` exceeds `MAX_DIMENSION`, or one of the sets lies in a hyperplane.
    """
    dim = samples.shape[1]
    if dim > MAX_DIMENSION:
        raise IfsgenError(f"align supports at most {MAX_DIMENSION} dimensions, got {dim}; check without align")

    sample_frame = _fit_hull_frame(samples, "the samples")
    attractor_frame = _fit_hull_frame(attractor.points, "the attractor's points")
    source = cKDTree(_subsample_on_grid(sample_frame.apply_inverse(samples)))
    target = cKDTree(_subsample_on_grid(attractor_frame.apply_inverse(attractor.points)))

    def to_frame(transform: np.ndarray) -> Frame:
        """Convert a transform from the whitened samples to the attractor's coordinates."""
        linear = sample_frame.linear @ np.linalg.pinv(transform[:-1].T)
        return Frame(linear, sample_frame.offset - linear @ transform[-1])

    def measure_similarity_to_identity(transform: np.ndarray) -> float:
        orthogonal_part, _ = polar(to_frame(transform).linear)
        return float(np.trace(orthogonal_part))

    candidates = [_compose(transform, attractor_frame) for transform in _find_candidate_transforms(source, target)]
    candidates.sort(key=measure_similarity_to_identity, reverse=True)
    selected = _select_candidate(source.data[:SELECTION_POINT_COUNT], attractor, candidates)
    return to_frame(_refine_gauss_newton(source.data[:FINAL_POINT_COUNT], attractor, selected, FINAL_STEPS).transform)


def _fit_hull_frame(points: np.ndarray, description: str) -> Frame:
    """Return the frame in which the uniform distribution on the convex hull of `points` is whitened.

    The hull does not depend on the density of the points, and so not on the probabilities of the maps.
    """
    center = points.mean(0)
    _, singular_values, axes = np.linalg.svd(points - center, full_matrices=False)
    if len(singular_values) < len(center) or singular_values[-1] <= MIN_SINGULAR_VALUE_RATIO * singular_values[0]:
        raise IfsgenError(f"cannot align, because {description} lie in a hyperplane; check without align")

    # Sample the hull by rejection. In the basis of principal axes, its bounding box is tight even if it is elongated.
    basis = singular_values[:, None] * axes
    hull = Polytope.hull((points - center) @ np.linalg.inv(basis))
    rng = np.random.default_rng(0)
    proposals = rng.uniform(hull.vertices.min(0), hull.vertices.max(0), (HULL_SAMPLE_COUNT, len(center)))
    interior = proposals[hull.depth(proposals) >= 0] @ basis

    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(interior.T)))
    return Frame(axes * np.sqrt(variances) @ axes.T, center + interior.mean(0))


def _subsample_on_grid(points: np.ndarray) -> np.ndarray:
    """Keep one of the whitened `points` in each grid cell, in random order, so that all parts have equal weight."""
    dim = points.shape[1]
    cell_keys = np.floor(points * GRID_RESOLUTION / dim) @ CELL_KEY_BASE ** np.arange(dim)
    _, first_indices = np.unique(cell_keys, return_index=True)
    return points[np.random.default_rng(0).permutation(first_indices)]


def _list_orthogonal_matrices(dim: int) -> np.ndarray:
    """Return rotations and reflections a few degrees apart, of shape `(count, dim, dim)`. The identity is first."""
    if dim == 2:
        angles = np.radians(np.arange(0, 360, PLANAR_ANGLE_STEP_DEGREES))
        rotations = np.stack([np.cos(angles), -np.sin(angles), np.sin(angles), np.cos(angles)], 1).reshape(-1, 2, 2)
        return np.concatenate([rotations, rotations * [1, -1]])

    signed_identities = np.stack([np.eye(dim), -np.eye(dim)])
    if dim == 1:
        return signed_identities
    return np.concatenate([signed_identities, ortho_group.rvs(dim, SPATIAL_ROTATION_COUNT, random_state=0)])


def _find_candidate_transforms(source: cKDTree, target: cKDTree) -> list[np.ndarray]:
    """Return the distinct transforms between two whitened point sets that ICP finds about equally good."""
    rotations = _list_orthogonal_matrices(source.m)
    forward_distances, _ = target.query(source.data[:SCORING_POINT_COUNT] @ rotations)
    backward_distances, _ = source.query(target.data[:SCORING_POINT_COUNT] @ rotations.swapaxes(1, 2))
    costs = (forward_distances**2).sum(1) + (backward_distances**2).sum(1)

    start_indices = {0, *np.argsort(costs)[:ICP_START_COUNT]}  # The identity is always tried.
    fits = sorted((_run_icp(source, target, rotations[index]) for index in start_indices), key=lambda fit: fit.error)

    max_error = EQUIVALENT_ERROR_RATIO * fits[0].error + ICP_ERROR_TOLERANCE
    candidates: list[np.ndarray] = []
    for error, transform in fits:
        is_distinct = all(np.abs(transform - other).max() > MIN_TRANSFORM_DIFFERENCE for other in candidates)
        if error <= max_error and is_distinct:
            candidates.append(transform)
    return candidates


def _run_icp(source: cKDTree, target: cKDTree, rotation: np.ndarray) -> _Fit:
    """Fit a transform from `source` to `target` by iterative closest point, starting from `rotation`.

    Points are paired in both directions. Otherwise the transform would shrink the source to a single point.
    """
    source_points = source.data[:ICP_POINT_COUNT]
    target_points = target.data[:ICP_POINT_COUNT]
    transform = np.vstack([rotation, np.zeros(len(rotation))])

    for _ in range(ICP_STEPS):
        _, target_indices = target.query(_apply_transform(source_points, transform))
        _, source_indices = source.query((target_points - transform[-1]) @ np.linalg.pinv(transform[:-1]))
        inputs = np.concatenate([source_points, source.data[source_indices]])
        outputs = np.concatenate([target.data[target_indices], target_points])
        transform = np.linalg.lstsq(_append_ones(inputs), outputs, rcond=None)[0]

    error = np.linalg.norm(_apply_transform(inputs, transform) - outputs) / len(outputs) ** 0.5
    return _Fit(float(error), transform)


def _select_candidate(points: np.ndarray, attractor: Attractor, candidates: list[np.ndarray]) -> np.ndarray:
    """Return the first of the `candidates` that is still as good as the best after refinement.

    ICP is too coarse to tell a symmetric attractor from a nearly symmetric one.
    """
    if len(candidates) == 1:
        return candidates[0]
    fits = [
        _refine_gauss_newton(points, attractor, candidate, SELECTION_STEPS)
        for candidate in candidates[:MAX_CANDIDATE_COUNT]
    ]
    best_error = min(fit.error for fit in fits)
    max_error = EQUIVALENT_ERROR_RATIO * best_error + INITIAL_RELATIVE_PRECISION * attractor.diameter
    return next(fit.transform for fit in fits if fit.error <= max_error)


def _refine_gauss_newton(points: np.ndarray, attractor: Attractor, transform: np.ndarray, max_steps: int) -> _Fit:
    """Minimize the distances from the transformed `points` to the attractor itself, which has no sampling gaps."""
    best = _Fit(np.inf, transform)
    step = np.zeros_like(transform)
    step_size = INITIAL_STEP_SIZE
    precision = INITIAL_RELATIVE_PRECISION * attractor.diameter

    for _ in range(max_steps):
        transform = best.transform + step_size * step
        transformed = _apply_transform(points, transform)
        residuals = attractor.find_nearest_points(transformed, precision) - transformed
        distances = np.linalg.norm(residuals, axis=1)
        error = float(np.sqrt(np.mean(distances**2)))

        if error > MAX_ERROR_RATIO * best.error:
            step_size /= 2
            if step_size < MIN_STEP_SIZE:
                break
            continue

        best = _Fit(error, transform)
        precision = max(error / 10, MIN_RELATIVE_PRECISION * attractor.diameter)
        directions = residuals / distances.clip(1e-300)[:, None]
        jacobian = (_append_ones(points)[:, :, None] * directions[:, None]).reshape(len(points), -1)
        step = np.linalg.lstsq(jacobian, distances, rcond=None)[0].reshape(transform.shape)
        if np.abs(step).max() > MAX_RELATIVE_STEP * attractor.diameter:
            break
    return best


def _apply_transform(points: np.ndarray, transform: np.ndarray) -> np.ndarray:
    return points @ transform[:-1] + transform[-1]


def _compose(transform: np.ndarray, hull_frame: Frame) -> np.ndarray:
    """Return the transform that applies `transform` and then `hull_frame`, whose linear part is symmetric."""
    return np.vstack([transform[:-1] @ hull_frame.linear, transform[-1] @ hull_frame.linear + hull_frame.offset])


def _append_ones(points: np.ndarray) -> np.ndarray:
    return np.column_stack([points, np.ones(len(points))])
