"""The initializer `train.start=moments`, which gives each expert the mean and covariance of one cluster of the data."""

import math
from typing import Annotated

import torch
from torch import Tensor

from ifsgen.errors import IfsgenError
from ifsgen.runtime.registry import Range
from ifsgen.systems import LinearGate
from ifsgen.training.initializers.base import Start, scale_time_limit
from ifsgen.training.initializers.mixture_fit import cluster_data, sample_mixture_inputs
from ifsgen.training.moments import Moments, compute_matrix_power, compute_moments, decompose_covariance, stack_moments
from ifsgen.training.smoothing import SmoothedClusters
from ifsgen.training.task import Task

# The minimum standard deviation of a cluster, in any direction, in its expert's frame. Entropic transport does not
# resolve a direction that is much narrower than the others.
MIN_FRAME_STD = 0.1
# The fraction of `contraction.target` that randomly rotated experts may use initially. Training needs the remainder.
INITIAL_TARGET_FRACTION = 0.85
# The offsets of the experts that share a cluster supply at most this fraction of its variance in any direction, so
# that the remaining covariance stays positive definite.
MAX_OFFSET_VARIANCE_FRACTION = 0.99

# The bias of a state-dependent gate is fitted to this many inputs, in this many fixed-point iterations.
GATE_SAMPLE_COUNT = 2**14
GATE_ITERATION_COUNT = 4
# The target probability of an empty cluster, and the floor on an estimated probability. Both keep logits finite.
MIN_TARGET_PROBABILITY = 1e-13
MIN_ESTIMATED_PROBABILITY = 1e-30


class MomentMatching(Start):
    """An initializer that clusters the data, and sets each expert of the last layer to a moment-matching affine map.

    The map of expert `k` transforms the mean and covariance of the layer's input into those of cluster `k`, and the
    expert's probability is the fraction of the rows in that cluster.

    Args:
        task: The block and the data.
        turn: Whether to give each expert a random rotation of its whitened input. The experts then expand different
            directions, which lowers the contraction constant of a mixture that has no noise injection.
        lean: The initial scale of a `LinearGate`'s weights, and so approximately the standard deviation of each logit.
            The gate then prefers the experts whose cluster means point in the direction of the state.

    Raises:
        IfsgenError: If the last layer is not a mixture of `MlpExperts`, or if `lean` is set without a `LinearGate`.
    """

    def __init__(self, task: Task, *, turn: bool = False, lean: Annotated[float, Range(0, 100)] = 0.0) -> None:
        super().__init__(task)
        self.mixture, self.experts = task.get_mixture("train.start=moments")
        self.use_random_rotations = turn
        self.gate_scale = lean
        if lean and not isinstance(self.mixture.gate, LinearGate):
            raise IfsgenError("train.start.lean does nothing unless the model ends in gated_moe; remove it.")

    @torch.no_grad()
    def apply(self, seconds: float | None) -> None:
        generator = self.task.create_generator("start")
        cpu_generator = torch.Generator().manual_seed(generator.initial_seed())
        inputs = sample_mixture_inputs(self.task, generator)
        input_moments = compute_moments(inputs).to_cpu()

        mixture_weights, target_moments = self._compute_expert_targets(input_moments, cpu_generator, seconds)
        self.mixture.set_probabilities(mixture_weights)
        if self.gate_scale:
            input_means = self._initialize_gate(target_moments.mean[:, 0], mixture_weights, inputs[:GATE_SAMPLE_COUNT])
        else:
            input_means = input_moments.mean

        # These matrices multiply row vectors from the right.
        whitening = compute_matrix_power(input_moments.covariance, -0.5)
        rotations = self._sample_rotations(cpu_generator)
        matrices = whitening @ rotations @ compute_matrix_power(target_moments.covariance, 0.5)
        offsets = (target_moments.mean - input_means @ matrices)[:, 0]
        self.experts.set_affine_maps(matrices.mT, offsets, _compute_frames(target_moments.covariance))

    def _compute_expert_targets(
        self, input_moments: Moments, generator: torch.Generator, seconds: float | None
    ) -> tuple[Tensor, Moments]:
        """Cluster the data, and return the unnormalized probability and the target moments of each expert."""
        task = self.task
        # With rotations, the data may have to be clustered a second time.
        clustering_seconds = scale_time_limit(seconds, 0.5) if self.use_random_rotations else seconds
        assignments, clusters = cluster_data(task, self.experts.count, generator, clustering_seconds)

        max_variance_ratio = (INITIAL_TARGET_FRACTION * task.config.contraction.target) ** 2
        can_share_clusters = self.use_random_rotations and task.labels is None
        if can_share_clusters and _compute_variance_ratio(clusters, input_moments) > max_variance_ratio:
            return self._compute_shared_cluster_targets(1 - max_variance_ratio, generator, clustering_seconds)

        task.cluster_assignments = assignments.to(task.data.device)
        return clusters.sizes.double(), clusters.compute_moments()

    def _compute_shared_cluster_targets(
        self, offset_variance_fraction: float, generator: torch.Generator, seconds: float | None
    ) -> tuple[Tensor, Moments]:
        """Compute the experts' targets if the clusters have more variance than a contraction of the input can give.

        The data is divided into fewer clusters, and several experts share each one. Their means are offset from the
        cluster's mean to the vertices of a simplex, so the random choice among them supplies the fraction
        `offset_variance_fraction` of the cluster's variance. The input has to supply only the remainder.
        """
        dim = self.task.block.dim
        # The simplex spans enough directions that the offsets supply about half of the variance in each of them.
        experts_per_cluster = 1 + min(dim, math.ceil(2 * offset_variance_fraction * dim))
        cluster_count = max(1, self.experts.count // experts_per_cluster)
        _, clusters = cluster_data(self.task, cluster_count, generator, seconds)
        means, covariances = clusters.compute_moments()

        mixture_weights = []
        expert_moments = []
        for cluster_index, expert_indices in enumerate(torch.arange(self.experts.count).tensor_split(cluster_count)):
            vertex_count = len(expert_indices)
            vertices = _sample_simplex(vertex_count, dim, offset_variance_fraction, generator)
            offsets = vertices @ compute_matrix_power(covariances[cluster_index], 0.5)
            remaining_covariance = covariances[cluster_index] - offsets.T @ offsets / vertex_count
            for offset in offsets:
                mixture_weights.append(float(clusters.sizes[cluster_index]) / vertex_count)
                expert_moments.append(Moments(means[cluster_index] + offset, remaining_covariance))
        return torch.tensor(mixture_weights, dtype=torch.float64), stack_moments(expert_moments)

    def _sample_rotations(self, generator: torch.Generator) -> Tensor:
        """Sample a uniformly random orthogonal matrix for each expert, or return the identity without `turn`."""
        dim = self.task.block.dim
        if not self.use_random_rotations:
            return torch.eye(dim, dtype=torch.float64)
        gaussian_matrices = torch.randn(self.experts.count, dim, dim, generator=generator, dtype=torch.float64)
        orthogonal, triangular = torch.linalg.qr(gaussian_matrices)
        return orthogonal * triangular.diagonal(dim1=1, dim2=2).sign()[:, None]

    def _initialize_gate(self, cluster_means: Tensor, mixture_weights: Tensor, inputs: Tensor) -> Tensor:
        """Align the gate's weight matrix with `cluster_means`, and fit its bias to the unnormalized `mixture_weights`.

        Returns:
            The mean of the `inputs` that the gate sends to each expert, of shape `(expert_count, 1, dim)`.
        """
        gate = self.mixture.gate
        norms = cluster_means.norm(dim=1, keepdim=True).clamp(min=1)
        gate.get_parameter("weight").copy_(self.gate_scale * cluster_means / norms)

        target_probabilities = (mixture_weights / mixture_weights.sum()).clamp(min=MIN_TARGET_PROBABILITY).to(inputs)
        for _ in range(GATE_ITERATION_COUNT):
            probabilities = self.mixture.compute_probabilities(inputs)
            mean_probabilities = probabilities.mean(0).clamp(min=MIN_ESTIMATED_PROBABILITY)
            gate.get_parameter("bias").add_((target_probabilities / mean_probabilities).log())

        input_means = probabilities.T @ inputs / probabilities.sum(0).clamp(min=MIN_ESTIMATED_PROBABILITY)[:, None]
        return input_means.cpu().double()[:, None]


def _compute_variance_ratio(clusters: SmoothedClusters, input_moments: Moments) -> float:
    """Divide the mean total variance within `clusters` by that of the input.

    For randomly rotated experts, this is approximately the square of the contraction constant.
    """
    total_variances = clusters.compute_moments().covariance.diagonal(dim1=1, dim2=2).sum(1)
    mean_total_variance = total_variances @ clusters.sizes.double() / clusters.sizes.sum()
    return float(mean_total_variance / input_moments.covariance.trace())


def _sample_simplex(vertex_count: int, dim: int, mean_variance: float, generator: torch.Generator) -> Tensor:
    """Sample the vertices of a randomly oriented regular simplex with zero mean, of shape `(vertex_count, dim)`.

    Their variance, averaged over all `dim` directions, is `mean_variance` if MAX_OFFSET_VARIANCE_FRACTION permits.
    More than `dim + 1` vertices form no simplex, but have the same variance in every direction.
    """
    points = torch.randn(vertex_count, dim, generator=generator, dtype=torch.float64)
    left_vectors, _, right_vectors = torch.linalg.svd(points - points.mean(0), full_matrices=False)
    rank = min(dim, vertex_count - 1)
    variance = min(MAX_OFFSET_VARIANCE_FRACTION, mean_variance * dim / max(1, rank))  # In each spanned direction.
    return (variance * vertex_count) ** 0.5 * left_vectors[:, :rank] @ right_vectors[:rank]


def _compute_frames(covariances: Tensor) -> Tensor:
    """Compute the experts' frames (see `MlpExperts`) from their target `covariances`, with the same shape.

    A frame is the identity times the cluster's root mean variance, so transport in it is Euclidean. In directions
    where the cluster is very narrow the frame is narrower too, so that the cluster's width in it is MIN_FRAME_STD.
    """
    variances, axes = decompose_covariance(covariances)
    frame_variances = variances.mean(-1, keepdim=True).minimum(MIN_FRAME_STD**-2 * variances)
    return (axes * frame_variances.sqrt()) @ axes.mT
