"""The objective `loss=experts`: the minibatch energy distance between each expert and its own cluster of the data."""

import torch
from torch import Tensor

from ifsgen.errors import IfsgenError
from ifsgen.runtime.devices import get_chunk_size
from ifsgen.runtime.seeding import create_generator
from ifsgen.systems import MixtureOfExperts, MlpExperts, get_component_labels, sample_last_layer_inputs
from ifsgen.systems.block import evaluation_mode
from ifsgen.systems.experts import select_rows
from ifsgen.systems.stored_names import set_stored_names
from ifsgen.training.clustering import assign_to_mixture, assign_within_labels
from ifsgen.training.moments import Moments, compute_moment_matching_map, compute_moments
from ifsgen.training.objectives.base import Objective
from ifsgen.training.objectives.estimators import (
    LOSS_INTERVAL,
    Epsilon,
    IterationCount,
    combine_gradient_and_value,
    estimate_epsilon,
)
from ifsgen.training.smoothing import smooth_clusters
from ifsgen.training.task import Task
from ifsgen.transport import compute_energy_gradient

# Transport between fewer points is mostly noise. If a batch has fewer than this per expert, the steps train subsets of
# the experts in round-robin order, with ROUND_ROBIN_POINTS_PER_EXPERT points for each.
MIN_POINTS_PER_EXPERT = 48
ROUND_ROBIN_POINTS_PER_EXPERT = 64
# The number of query points per expert from which the default ε is estimated.
EPSILON_QUERY_COUNT = 64

# The moments of the experts' outputs are estimated on a small sample of inputs, the *probes*. The probes are
# transformed to have the moments of a large reference sample, which removes most of the sampling noise.
MIN_PROBE_COUNT = 2048
MIN_PROBES_PER_DIMENSION = 8
REFERENCE_SAMPLE_COUNT = 2**17
# The number of output values that are computed at once, so that they fit in the CPU cache.
CHUNK_ELEMENT_COUNT = 2**19


class PerExpertEnergyDistance(Objective):
    """An upper bound on the squared collage error that separates into one small transport problem per expert.

    The data is partitioned as `μ_n = Σ_k p_k μ_k`, with one cluster `μ_k` for each expert `w_k` of the last layer. If
    `ν` is the distribution of the experts' input, the joint convexity of the squared Wasserstein distance gives

        W²(μ_n, T*μ_n) ≤ Σ_k p_k W²(μ_k, w_k # ν),

    where `w_k # ν` is the distribution of the expert's output. Each `p_k` is set to the fraction of the rows in its
    cluster, and is not trained. Each term is computed in its expert's frame (see `MlpExperts`), so one ε suits both
    narrow and wide clusters. Only the logged value weights the terms by `p_k`: the gradient weights them equally.

    Args:
        task: The block and the data.
        epsilon: The entropic regularization ε. By default it is estimated from the distances between neighbors.
        iterations: The number of Sinkhorn iterations.

    Attributes:
        points_per_expert: The size of each of the four batches in one expert's transport problem.
        active_expert_count: The number of experts that one step trains.

    Raises:
        IfsgenError: If the last layer is not an independent mixture of `MlpExperts`, or if `train.pool` is not 0.
    """

    epsilon: Tensor  # (1,). It stays on the CPU, because every step reads it.

    # The fields of `SmoothedClusters`, with each cluster transformed into its expert's frame.
    cluster_sizes: Tensor  # (expert_count, 1)
    row_means: Tensor  # (row_count, dim)
    noise_stds: Tensor  # (row_count, 2 · dim)
    noise_maps: Tensor  # (expert_count, 2 · dim, dim)

    # The moments of the smoothed clusters, in the same frames.
    cluster_means: Tensor  # (expert_count, 1, dim)
    cluster_covariances: Tensor  # (expert_count, dim, dim)

    def __init__(self, task: Task, *, epsilon: Epsilon = None, iterations: IterationCount = 3) -> None:
        super().__init__(task)
        # As attributes, these modules would become submodules, and be trained and saved twice. A tuple prevents that.
        self._mixture_and_experts = task.get_mixture("loss=experts")
        if not self.mixture.is_independent or len(task.pool):
            raise IfsgenError("loss=experts needs a gate that ignores the state, and train.pool=0; use loss=batches.")
        self.configured_epsilon = epsilon
        self.iteration_count = iterations
        self.latest_loss: Tensor | None = None

        experts = self.experts
        if task.batch_size >= MIN_POINTS_PER_EXPERT * experts.count:
            self.points_per_expert = task.batch_size // experts.count
        else:
            self.points_per_expert = min(task.batch_size, ROUND_ROBIN_POINTS_PER_EXPERT)
        self.active_expert_count = min(experts.count, task.batch_size // self.points_per_expert)
        self.active_fraction = self.active_expert_count / experts.count

        self.register_buffer("epsilon", torch.zeros(1, dtype=torch.float64))
        self.register_buffer("cluster_sizes", task.data.new_zeros(experts.count, 1, dtype=torch.long))
        self.register_buffer("row_means", torch.zeros_like(task.data))
        self.register_buffer("noise_stds", torch.zeros_like(task.data).repeat(1, 2))
        self.register_buffer("noise_maps", torch.zeros_like(experts.frame).repeat(1, 2, 1))
        self.register_buffer("cluster_means", torch.zeros_like(experts.center, dtype=torch.float64))
        self.register_buffer("cluster_covariances", torch.zeros_like(experts.frame, dtype=torch.float64))
        set_stored_names(
            self,
            cluster_sizes="counts",
            row_means="members",
            noise_stds="blur",
            noise_maps="into_frame",
            cluster_means="means",
            cluster_covariances="covariances",
        )

    @property
    def mixture(self) -> MixtureOfExperts:
        """The block's last layer."""
        return self._mixture_and_experts[0]

    @property
    def experts(self) -> MlpExperts:
        """The experts of `mixture`."""
        return self._mixture_and_experts[1]

    @torch.no_grad()
    def begin(self) -> None:
        """Smooth the clusters, store them in the experts' frames, and set the experts' probabilities and ε."""
        task = self.task
        if task.cluster_assignments is None:
            assignments = self._assign_rows_to_experts()
        else:
            assignments = task.cluster_assignments.cpu()

        # This runs on the CPU, because on a GPU it would synchronize several times per expert.
        clusters = smooth_clusters(task.data.cpu(), assignments, self.experts.count)
        self.mixture.set_probabilities(clusters.sizes)

        # A point y has the coordinates (y − center) @ frame⁻¹ in an expert's frame.
        centers = self.experts.center.cpu()
        inverse_frames = self.experts.frame.cpu().double().inverse()
        cluster_rows = clusters.row_means.split(clusters.sizes.tolist())
        rows_in_frames = [
            (rows.double() - center) @ inverse_frame
            for rows, center, inverse_frame in zip(cluster_rows, centers, inverse_frames, strict=True)
        ]
        self.cluster_sizes.copy_(clusters.sizes[:, None])
        self.row_means.copy_(torch.cat(rows_in_frames))
        self.noise_stds.copy_(clusters.noise_stds)
        self.noise_maps.copy_(clusters.noise_maps.double() @ inverse_frames)

        means, covariances = clusters.compute_moments()
        self.cluster_means.copy_((means - centers) @ inverse_frames)
        self.cluster_covariances.copy_(inverse_frames.mT @ covariances @ inverse_frames)

        queries, references = self._sample_targets(task.create_generator("epsilon"))
        self.epsilon.fill_(self.configured_epsilon or estimate_epsilon(queries[:, :EPSILON_QUERY_COUNT], references))

    def loss(self, step: int, progress: float, generator: torch.Generator) -> Tensor:
        expert_indices = self._select_active_experts(step, generator.device)

        # The experts' transport problems are separate, so they can all use the same inputs.
        inputs = self._sample_inputs(2 * self.points_per_expert, generator).expand(self.active_expert_count, -1, -1)
        outputs = _split_into_two_batches(self.experts.apply_each_in_frame(inputs, expert_indices))
        targets = self._sample_targets(generator, expert_indices)

        is_loss_due = step % LOSS_INTERVAL == 0 or self.latest_loss is None
        gradient, _, expert_losses = compute_energy_gradient(
            outputs, targets, self.epsilon.item(), self.iteration_count, is_loss_due
        )
        if expert_losses is not None:
            weights = select_rows(self.cluster_sizes, expert_indices)[:, 0].float()
            self.latest_loss = expert_losses @ weights / weights.sum().clamp(min=1)

        assert self.latest_loss is not None
        surrogate = gradient.flatten() @ outputs.flatten() / (2 * self.task.batch_size)
        return combine_gradient_and_value(surrogate, self.latest_loss)

    def count_cost_entries(self) -> int:
        return self.points_per_expert**2

    def calibrate(self) -> None:
        """Give each expert the mean and covariance of its cluster, which gives the mixture those of the data."""
        cluster_moments = Moments(self.cluster_means, self.cluster_covariances)
        matrices, shifts = compute_moment_matching_map(self._estimate_output_moments(), cluster_moments)
        self.experts.transform_frame_outputs(matrices.float(), shifts.float())

    def _select_active_experts(self, step: int, device: torch.device) -> Tensor | None:
        """Return the indices of the experts that this `step` trains, or None if it trains all of them."""
        if self.active_expert_count == self.experts.count:
            return None
        first_index = step * self.active_expert_count
        return (first_index + torch.arange(self.active_expert_count, device=device)) % self.experts.count

    def _sample_inputs(self, sample_count: int, generator: torch.Generator) -> Tensor:
        """Sample from `ν`: states of the data after all layers but the last, of shape `(sample_count, dim)`."""
        return sample_last_layer_inputs(self.task.block, self.task.draw(generator, sample_count), generator)

    def _sample_targets(self, generator: torch.Generator, expert_indices: Tensor | None = None) -> Tensor:
        """Sample two batches from each expert's smoothed cluster, of shape `(2, experts, points_per_expert, dim)`."""
        sizes = select_rows(self.cluster_sizes, expert_indices)
        first_rows = select_rows(self.cluster_sizes.cumsum(0) - self.cluster_sizes, expert_indices)
        shape = (len(sizes), 2 * self.points_per_expert)

        # `randint` has no separate upper bound per row, so reduce large integers modulo the cluster sizes. An empty
        # cluster gets a row of another cluster, which is harmless because its expert has a negligible probability.
        random_integers = torch.randint(2**62, shape, generator=generator, device=generator.device)
        row_indices = random_integers.remainder_(sizes.clamp(min=1)).add_(first_rows).flatten()
        row_indices.clamp_(max=len(self.row_means) - 1)

        targets = self.row_means.index_select(0, row_indices).unflatten(0, shape)
        noise = self.noise_stds.index_select(0, row_indices).unflatten(0, shape)
        noise *= torch.randn(noise.shape[1:], generator=generator, device=generator.device)  # Shared by all experts.
        targets.baddbmm_(noise, select_rows(self.noise_maps, expert_indices))
        return _split_into_two_batches(targets)

    def _assign_rows_to_experts(self) -> Tensor:
        """Assign each row by Gaussian fits to the experts' current outputs, if the initializer made no clusters."""
        task = self.task
        frame_means, frame_covariances = self._estimate_output_moments()
        frames = self.experts.frame.double()
        means = (self.experts.center + frame_means @ frames).cpu()
        covariances = (frames.mT @ frame_covariances @ frames).cpu()
        probabilities = self.mixture.compute_probabilities(task.data[:1])[0].cpu()

        data = task.data.cpu()
        cpu_generator = create_generator(task.config.seed, "owners")  # The random stream of the assignments.

        def assign_rows(row_indices: Tensor | slice, expert_indices: Tensor | slice) -> Tensor:
            moments = Moments(means[expert_indices], covariances[expert_indices])
            return assign_to_mixture(data[row_indices], moments, probabilities[expert_indices], cpu_generator)

        component_labels = get_component_labels(task.block)
        if task.labels is None or component_labels is None:
            return assign_rows(slice(None), slice(None))
        return assign_within_labels(task.labels.cpu(), component_labels.cpu(), assign_rows)

    def _estimate_output_moments(self) -> Moments:
        """Estimate the moments of each expert's output in its frame, with the batch shape `(expert_count,)`."""
        with evaluation_mode(self.task.block):
            reference = self._sample_inputs(REFERENCE_SAMPLE_COUNT, self.task.create_generator("probes"))
            probes = reference[: max(MIN_PROBE_COUNT, MIN_PROBES_PER_DIMENSION * reference.shape[1])]
            matrix, shift = compute_moment_matching_map(compute_moments(probes), compute_moments(reference))
            probes = (probes.double() @ matrix + shift).to(reference)

            experts_per_chunk = max(1, get_chunk_size(CHUNK_ELEMENT_COUNT, probes.device) // probes.numel())
            chunk_moments = []
            for expert_indices in torch.arange(self.experts.count, device=probes.device).split(experts_per_chunk):
                outputs = self.experts.apply_each_in_frame(probes.expand(len(expert_indices), -1, -1), expert_indices)
                chunk_moments.append(compute_moments(outputs))

        means, covariances = zip(*chunk_moments, strict=True)
        return Moments(torch.cat(means), torch.cat(covariances))


def _split_into_two_batches(points: Tensor) -> Tensor:
    """Reshape `(expert_count, 2 · batch_size, dim)` to `(2, expert_count, batch_size, dim)`."""
    return points.unflatten(1, (2, -1)).transpose(0, 1).contiguous()
