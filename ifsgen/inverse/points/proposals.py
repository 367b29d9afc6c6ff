"""Starting points for descent: new systems, mutations of good ones, and systems with one map more or fewer.

The data is centered and has the covariance `Σ`, so its copy under `x ↦ Ax + b` has the mean `b` and the covariance
`AΣAᵀ`. Low frequencies determine those moments but not the copy's orientation: `A Σ^½ Q Σ^−½` gives the same moments
for every orthogonal `Q`. Descent cannot reflect a copy, rotate it far or move it across the data, so mutations do that.
"""

import warnings
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np
from scipy.cluster.vq import kmeans2
from scipy.linalg import cholesky
from scipy.spatial import KDTree

from ifsgen.inverse.budget import TimeBudget
from ifsgen.inverse.constraints import ContractionConstraints
from ifsgen.inverse.packing import (
    FloatArray,
    get_probabilities,
    pack_maps,
    replace_map,
    sample_attractor,
    unpack_maps,
)
from ifsgen.systems.affine import AffineMaps


class Mutation(IntEnum):
    """The kinds of mutation. To *reorient* a copy is to rotate or reflect it at random while keeping its moments."""

    REORIENT_ONE = auto()
    REORIENT_TWO = auto()
    SHARE_LINEAR_WITH_RAREST = auto()  # the least probable map takes the linear part and the probability of another
    # All maps take the linear part of one, and equal probabilities. If the true maps share their linear part, this
    # repairs all wrong orientations at once.
    SHARE_LINEAR_WITH_ALL = auto()
    RESAMPLE_RAREST = auto()
    MERGE_AND_SPLIT = auto()
    CROSSOVER = auto()  # a map of another good system replaces a map near it


MUTATION_PROBABILITIES = {
    Mutation.REORIENT_ONE: 0.3,
    Mutation.REORIENT_TWO: 0.1,
    Mutation.SHARE_LINEAR_WITH_RAREST: 0.05,
    Mutation.SHARE_LINEAR_WITH_ALL: 0.1,
    Mutation.RESAMPLE_RAREST: 0.15,
    Mutation.MERGE_AND_SPLIT: 0.15,
    Mutation.CROSSOVER: 0.15,
}
# Noise on the log-probabilities and on the distances, so that the "rarest" and the "nearest" map vary between children.
RAREST_MAP_NOISE_STD = 0.7
NEAREST_MAP_MAX_NOISE = 0.5

# Proposals use a subsample of POINTS_PER_MAP points for each map, with the number of maps clipped to this range.
POINTS_PER_MAP = 128
SUBSAMPLE_MAP_COUNT_RANGE = (4, 20)
# Added to covariances, to keep them invertible for data on a line or a plane.
DATA_COVARIANCE_RIDGE = 1e-2
MERGED_COVARIANCE_RIDGE = 1e-6

# Random maps: singular values relative to those of equal copies that tile the data, and offsets relative to a data
# point. The centers of the true copies lie further inside than typical points.
RELATIVE_SCALE_RANGE = (0.5, 1.3)
OFFSET_FACTOR = 0.8

SYSTEMS_PER_CLUSTERED_SYSTEM = 8  # one new system in this many is built from k-means clusters
KMEANS_ITERATION_COUNT = 16
MAPS_PER_KMEANS_RESTART = 6  # with more clusters, k-means ends in a poor local minimum more often
KMEANS_OVERHEAD_SECONDS = 5e-4
KMEANS_SECONDS_PER_PAIR = 6e-8  # for each pair of a point and a cluster


class SplitShape(NamedTuple):
    """How a copy is split in two along an axis, in units of its standard deviation along that axis.

    Each half is scaled by `1 − shrinkage` along the axis, and moved by `±shift`. `(1 − shrinkage)² + shift² ≈ 1`, so
    the two halves together keep about the variance of the whole.
    """

    shrinkage: float
    shift: float


RANDOM_AXIS_SPLIT = SplitShape(shrinkage=0.35, shift=0.75)
LONGEST_AXIS_SPLIT = SplitShape(shrinkage=0.4, shift=0.7)
MAX_SPLIT_PROPOSAL_COUNT = 4

# A new *rare* (low-probability) map is centered on one of the UNCOVERED_POINT_COUNT data points that are farthest
# from the attractor.
RARE_MAP_DATA_POINT_COUNT = 4096
RARE_MAP_ATTRACTOR_SAMPLE_COUNT = 8192
UNCOVERED_POINT_COUNT = 16
RARE_MAP_LINEAR_STD = 0.05
RARE_MAP_PROBABILITY = 0.01


class Clustering(NamedTuple):
    """The result of one run of k-means."""

    within_cluster_std: float
    centers: FloatArray
    fractions: FloatArray  # of the points, in each cluster


class ProposalSampler:
    """Draws batches of feasible packed systems of `map_count` maps, at the scale of `points`.

    `points` must be in random order, because only a leading slice of them is used.
    """

    def __init__(
        self,
        points: FloatArray,
        map_count: int,
        rng: np.random.Generator,
        budget: TimeBudget,
        constraints: ContractionConstraints,
    ) -> None:
        self._points = points[: POINTS_PER_MAP * np.clip(map_count, *SUBSAMPLE_MAP_COUNT_RANGE)]
        self._dim = points.shape[1]
        self._map_count = map_count
        self._rng = rng
        self._budget = budget
        self._constraints = constraints

        covariance = self._points.T @ self._points / len(self._points)
        self._covariance_root = cholesky(covariance + DATA_COVARIANCE_RIDGE * np.eye(self._dim), lower=True)
        self._whitening = np.linalg.inv(self._covariance_root)

    def sample_new_systems(self, system_count: int) -> FloatArray:
        """Return at least one system built from k-means clusters, followed by random systems."""
        clustered_count = max(1, system_count // SYSTEMS_PER_CLUSTERED_SYSTEM)
        clustered_systems = [self._sample_clustered_system() for _ in range(clustered_count)]
        random_systems = self._sample_random_maps(system_count - clustered_count, self._map_count)
        return self._constraints.project(np.concatenate([clustered_systems, random_systems]))

    def mutate_systems(self, parents: FloatArray, donors: FloatArray) -> FloatArray:
        """Return one child of each of `parents`, by a random `Mutation`. Crossover takes its maps from `donors`."""
        rng = self._rng
        children = parents.copy()
        linear, offset, probabilities = unpack_maps(children)
        mutations = rng.choice(list(MUTATION_PROBABILITIES), len(parents), p=list(MUTATION_PROBABILITIES.values()))

        # For each child: the indices of two random maps, which differ unless there is only one, and of its rarest map.
        permutations = rng.random(children.shape[:2]).argsort(1)
        first = permutations[:, 0]
        second = permutations[:, 1 % self._map_count]
        rarest = (probabilities * rng.lognormal(0, RAREST_MAP_NOISE_STD, probabilities.shape)).argmin(1)

        rows = np.flatnonzero((mutations == Mutation.REORIENT_ONE) | (mutations == Mutation.REORIENT_TWO))
        linear[rows, first[rows]] = self._reorient_copies(linear[rows, first[rows]])
        rows = np.flatnonzero(mutations == Mutation.REORIENT_TWO)
        linear[rows, second[rows]] = self._reorient_copies(linear[rows, second[rows]])

        rows = np.flatnonzero(mutations == Mutation.SHARE_LINEAR_WITH_RAREST)
        linear[rows, rarest[rows]] = linear[rows, first[rows]]
        probabilities[rows, rarest[rows]] = probabilities[rows, first[rows]]

        rows = np.flatnonzero(mutations == Mutation.SHARE_LINEAR_WITH_ALL)
        linear[rows] = linear[rows, first[rows], None]
        probabilities[rows] = 1 / self._map_count

        rows = np.flatnonzero(mutations == Mutation.RESAMPLE_RAREST)
        children[rows, rarest[rows]] = self._sample_random_maps(len(rows), 1)[:, 0]

        rows = np.flatnonzero(mutations == Mutation.MERGE_AND_SPLIT)
        self._merge_maps(children, rows, first[rows], second[rows])
        self._split_random_map(children, rows, free_indices=second[rows])

        rows = np.flatnonzero(mutations == Mutation.CROSSOVER)
        donated_maps = donors[rng.integers(len(donors), size=len(rows)), first[rows]]
        distances = np.linalg.norm(offset[rows] - unpack_maps(donated_maps).offset[:, None], axis=-1)
        nearest = (distances + NEAREST_MAP_MAX_NOISE * rng.random(distances.shape)).argmin(1)
        children[rows, nearest] = donated_maps

        return self._constraints.project(children)

    def _merge_maps(self, systems: FloatArray, rows: np.ndarray, first: np.ndarray, second: np.ndarray) -> None:
        """In each of `systems[rows]`, give map `first` the joint moments of both, and map `second` probability 0."""
        linear, offset, probabilities = unpack_maps(systems)
        pair = (rows[:, None], np.stack([first, second], 1))
        total_probability = probabilities[pair].sum(1)
        weights = probabilities[pair] / total_probability[:, None]
        mean = np.einsum("nj,nji->ni", weights, offset[pair])

        # A mixture's covariance is Σ w_j F_j F_jᵀ, with F_j = [A_j Σ^½ | b_j − mean].
        factors = np.concatenate([linear[pair] @ self._covariance_root, (offset[pair] - mean[:, None])[..., None]], -1)
        covariance = np.einsum("nj,njik,njlk->nil", weights, factors, factors)
        covariance += MERGED_COVARIANCE_RIDGE * np.eye(self._dim)

        merged_linear = self._reorient_copies(np.linalg.cholesky(covariance) @ self._whitening)
        systems[rows, first] = pack_maps(AffineMaps(merged_linear, mean, total_probability))
        probabilities[rows, second] = 0

    def _split_random_map(self, systems: FloatArray, rows: np.ndarray, free_indices: np.ndarray) -> None:
        """In each of `systems[rows]`, split a copy along a random axis, and store one half at `free_indices`."""
        random_weights = get_probabilities(systems)[rows] * self._rng.random((len(rows), self._map_count))
        split_indices = random_weights.argmax(1)
        linear, offset, probability = unpack_maps(systems[rows, split_indices])

        axis = self._sample_orthogonal_matrices(len(rows))[..., :1]  # a unit column vector in whitened coordinates
        shift = RANDOM_AXIS_SPLIT.shift * (linear @ self._covariance_root @ axis)[..., 0]
        shrink_along_axis = np.eye(self._dim) - RANDOM_AXIS_SPLIT.shrinkage * axis * axis.swapaxes(1, 2)
        half_linear = linear @ self._covariance_root @ shrink_along_axis @ self._whitening
        for sign, indices in (1, split_indices), (-1, free_indices):
            half = AffineMaps(self._reorient_copies(half_linear), offset + sign * shift, probability / 2)
            systems[rows, indices] = pack_maps(half)

    def _sample_random_maps(self, system_count: int, maps_per_system: int) -> FloatArray:
        """Return packed maps, centered near random points, at about the scale at which `map_count` tile the data."""
        total_count = system_count * maps_per_system
        tiling_scale = max(self._map_count, 2) ** (-1 / self._dim)
        singular_values = self._rng.uniform(*RELATIVE_SCALE_RANGE, (total_count, 1, self._dim)) * tiling_scale
        left = self._sample_orthogonal_matrices(total_count)
        right = self._sample_orthogonal_matrices(total_count)
        offset = OFFSET_FACTOR * self._rng.choice(self._points, total_count)

        probabilities = np.full(total_count, 1 / self._map_count)
        packed_maps = pack_maps(AffineMaps(left * singular_values @ right, offset, probabilities))
        return packed_maps.reshape(system_count, maps_per_system, packed_maps.shape[-1])

    def _sample_clustered_system(self) -> FloatArray:
        """Return a system with one unrotated copy on each k-means cluster.

        Many fractals have only unrotated copies, and random orientations would almost never align many of them at once.
        """
        clusterings = [self._run_kmeans()]
        while len(clusterings) <= self._map_count // MAPS_PER_KMEANS_RESTART and self._budget.remaining_seconds > 0:
            clusterings.append(self._run_kmeans())
        best = min(clusterings, key=lambda clustering: clustering.within_cluster_std)

        # The data has a standard deviation of 1, so that of the clusters is the scale of the maps.
        linear = np.tile(best.within_cluster_std * np.eye(self._dim), (self._map_count, 1, 1))
        return pack_maps(AffineMaps(linear, best.centers, best.fractions))

    def _run_kmeans(self) -> Clustering:
        points = self._points
        initial_centers = self._rng.choice(points, self._map_count, replace=self._map_count > len(points))
        # SciPy warns of an empty cluster. Here it only gives a map with the minimum probability.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            centers, labels = kmeans2(points, initial_centers, KMEANS_ITERATION_COUNT, minit="matrix")
        self._budget.charge(KMEANS_OVERHEAD_SECONDS + KMEANS_SECONDS_PER_PAIR * len(points) * self._map_count)

        fractions = np.bincount(labels, minlength=self._map_count) / len(points)
        return Clustering(float((points - centers[labels]).std()), centers, fractions)

    def _reorient_copies(self, linear: FloatArray) -> FloatArray:
        """Return `A Σ^½ Q Σ^−½` for each matrix `A` in `linear`, with a random orthogonal `Q`."""
        return linear @ self._covariance_root @ self._sample_orthogonal_matrices(len(linear)) @ self._whitening

    def _sample_orthogonal_matrices(self, matrix_count: int) -> FloatArray:
        """Sample uniformly from the rotations and reflections."""
        orthogonal, triangular = np.linalg.qr(self._rng.standard_normal((matrix_count, self._dim, self._dim)))
        return orthogonal * np.sign(np.einsum("nii->ni", triangular))[:, None]


def propose_map_removals(system: FloatArray, max_proposal_count: int) -> FloatArray:
    """Return a batch of systems that each lack one map of `system`, starting with the one without the rarest map."""
    indices = np.argsort(get_probabilities(system))[:max_proposal_count]
    return np.array([np.delete(system, index, 0) for index in indices])


def propose_map_splits(system: FloatArray) -> FloatArray:
    """Return a batch of systems in each of which one of the longest copies is split in two along its longest axis."""
    linear, offset, probabilities = unpack_maps(system)
    axes, singular_values, _ = np.linalg.svd(linear)
    shrinkage, shift = LONGEST_AXIS_SPLIT

    proposals = []
    for index in np.argsort(-singular_values[:, 0])[:MAX_SPLIT_PROPOSAL_COUNT]:
        axis = axes[index, :, 0]
        half_linear = linear[index] - shrinkage * np.outer(axis, axis @ linear[index])
        half_offsets = offset[index] + np.outer([-shift, shift], singular_values[index, 0] * axis)
        halves = AffineMaps(np.array([half_linear, half_linear]), half_offsets, np.full(2, probabilities[index] / 2))
        proposals.append(replace_map(system, index, halves))
    return np.array(proposals)


def add_rare_map(system: FloatArray, points: FloatArray, rng: np.random.Generator) -> FloatArray:
    """Return `system` with one more map, whose small copy lies on a data point that is far from the attractor.

    The probabilities of the result sum to slightly more than 1; `ContractionConstraints.project` normalizes them.
    """
    points = points[:RARE_MAP_DATA_POINT_COUNT]
    dim = points.shape[1]
    system = system.copy()
    probabilities = get_probabilities(system)
    probabilities /= probabilities.sum()

    distances, _ = KDTree(sample_attractor(system, RARE_MAP_ATTRACTOR_SAMPLE_COUNT, rng)).query(points)
    center = points[rng.choice(distances.argsort()[-UNCOVERED_POINT_COUNT:])]
    rare_map = AffineMaps(rng.normal(0, RARE_MAP_LINEAR_STD, (dim, dim)), center, np.array(RARE_MAP_PROBABILITY))
    return np.vstack([system, pack_maps(rare_map)])
