"""The objective `loss=batches`: the minibatch energy distance between the outputs of any block and the data."""

from typing import Annotated

import torch
from torch import Tensor
from torch.nn import functional as F

from ifsgen.runtime.registry import Range
from ifsgen.systems import MixtureBlock, get_component_labels
from ifsgen.systems.norms import project_onto_ball
from ifsgen.training.objectives.base import Objective
from ifsgen.training.objectives.estimators import (
    LOSS_INTERVAL,
    Epsilon,
    IterationCount,
    combine_gradient_and_value,
    compute_group_size,
    compute_grouped_gradient,
    estimate_epsilon,
)
from ifsgen.training.task import Task

# The sample sizes from which the default ε is estimated.
EPSILON_QUERY_COUNT = 256
MAX_EPSILON_REFERENCE_COUNT = 1024
# The floor on ε per dimension if there is a pool. With a smaller ε, transport moves no mass between separate clusters,
# and the pool's chains accumulate in one of them.
MIN_POOL_EPSILON_PER_DIMENSION = 0.01
# Annealing starts from this ε per dimension, which is comparable to the variance of whitened data.
INITIAL_EPSILON_PER_DIMENSION = 0.25
# The size of the random vector that represents a class label.
LABEL_EMBEDDING_DIM = 16
# Displacements are clipped at this multiple of `√dim`, the typical norm of a point, so that a single outlier cannot
# dominate the gradient of its batch.
MAX_RELATIVE_DISPLACEMENT = 4


class BatchEnergyDistance(Objective):
    """The minibatch energy distance between two batches of one-step outputs and two batches of the data.

    If a state is a context of several points, the distance is computed on whole contexts and on single points. Both
    have zero mean for a model that matches the data, and the second resolves much finer structure.

    If each mixture component generates one class label, an embedding of the label is appended to every point. Transport
    then matches each component's outputs with rows of its own label.

    Args:
        task: The block and the data.
        epsilon: The entropic regularization ε. By default it is estimated from the distances between neighbors.
        iterations: The number of Sinkhorn iterations.
        block: The maximum number of points in one transport problem (unrelated to `Block`). Larger batches are split
            into groups.
        annealing: The initial fraction of the budget over which ε decays to its final value. After a random
            initialization, a small ε would not move mass between distant regions.

    Attributes:
        transport_dims: The sizes of the vectors that are transported, in ascending order: that of a point, and that of
            a context if it differs.
    """

    epsilon: Tensor  # One value for each of `transport_dims`. It stays on the CPU, because every step reads it.

    def __init__(
        self,
        task: Task,
        *,
        epsilon: Epsilon = None,
        iterations: IterationCount = 3,
        block: Annotated[int, Range(2, 2**15)] = 512,
        annealing: Annotated[float, Range(0, 1)] = 0.0,
    ) -> None:
        super().__init__(task)
        self.configured_epsilon = epsilon
        self.iteration_count = iterations
        self.max_group_size = block
        self.annealing_fraction = annealing

        self.transport_dims = sorted({task.contexts.point_dim, task.contexts.state_dim})
        self.register_buffer("epsilon", torch.zeros(len(self.transport_dims), dtype=torch.float64))
        self.label_embeddings = _create_label_embeddings(task)
        self.latest_loss: Tensor | None = None

    def begin(self) -> None:
        task = self.task
        generator = task.create_generator("epsilon")
        queries = task.draw(generator, EPSILON_QUERY_COUNT)
        references = task.draw(generator, min(task.batch_size, MAX_EPSILON_REFERENCE_COUNT))

        estimates = []
        for dim in self.transport_dims:
            query_vectors = queries.view(-1, dim)[:EPSILON_QUERY_COUNT]
            reference_vectors = references.view(-1, dim)[:MAX_EPSILON_REFERENCE_COUNT]
            estimates.append(estimate_epsilon(query_vectors, reference_vectors))
        if len(task.pool):
            estimates[-1] = max(estimates[-1], MIN_POOL_EPSILON_PER_DIMENSION * task.block.dim)
        self.epsilon.copy_(torch.tensor([self.configured_epsilon or estimate for estimate in estimates]))

    def loss(self, step: int, progress: float, generator: torch.Generator) -> Tensor:
        outputs, log_prob, targets = self._sample_batches(generator)
        state_count = len(outputs)
        point_dim = self.transport_dims[0]
        state_dim = self.transport_dims[-1]
        is_loss_due = step % LOSS_INTERVAL == 0 or self.latest_loss is None

        surrogate = outputs.new_zeros(())
        for dim, final_epsilon in zip(self.transport_dims, self.epsilon.tolist(), strict=True):
            vectors_per_batch = state_count * state_dim // dim // 2
            gradient, potential, group_losses = compute_grouped_gradient(
                outputs.reshape(2, vectors_per_batch, -1),
                targets.view(2, vectors_per_batch, -1),
                self.max_group_size,
                self._anneal_epsilon(final_epsilon, dim, progress),
                self.iteration_count,
                generator,
                compute_loss=is_loss_due and dim == state_dim,
            )
            if group_losses is not None:
                self.latest_loss = group_losses.mean()

            # The gradient is twice a displacement, and the dual potential is a squared distance. The clipping is
            # symmetric about 0, so the gradient still has zero mean when the model matches the data.
            max_displacement = MAX_RELATIVE_DISPLACEMENT * dim**0.5
            gradient = project_onto_ball(gradient, 2 * max_displacement).view(outputs.shape)
            state_potentials = potential.clamp(-(max_displacement**2), max_displacement**2).view(state_count, -1).sum(1)

            # The pathwise term trains the branch maps, and the score-function term trains the selector.
            pathwise_term = (gradient * outputs).sum()
            score_function_term = state_potentials @ log_prob
            weight = (point_dim / dim) ** 2 / state_count  # Whole contexts get less weight than single points.
            surrogate = surrogate + weight * (pathwise_term + score_function_term)

        assert self.latest_loss is not None
        return combine_gradient_and_value(surrogate, self.latest_loss)

    def count_cost_entries(self) -> int:
        point_count = self.task.batch_size * self.task.contexts.points_per_state
        return compute_group_size(point_count, self.max_group_size) ** 2

    def _sample_batches(self, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        """Return two batches of outputs, their log-probabilities, and two batches of the data, each concatenated."""
        task = self.task
        outputs, branch, log_prob = task.step(generator, batch_count=2)
        row_indices = task.sample_row_indices(generator, len(outputs))
        targets = task.contexts.to_states(task.data.index_select(0, row_indices))

        if task.labels is not None:
            component_labels = get_component_labels(task.block)
            assert component_labels is not None
            assert isinstance(task.block, MixtureBlock)
            output_labels = component_labels.index_select(0, task.block.get_component_indices(branch))
            outputs = self._append_label_embeddings(outputs, output_labels)
            targets = self._append_label_embeddings(targets, task.labels.index_select(0, row_indices))
        return outputs, log_prob, targets

    def _append_label_embeddings(self, points: Tensor, labels: Tensor) -> Tensor:
        assert self.label_embeddings is not None
        return torch.cat([points, self.label_embeddings.index_select(0, labels)], 1)

    def _anneal_epsilon(self, final_epsilon: float, dim: int, progress: float) -> float:
        """Interpolate geometrically from the initial ε to `final_epsilon` over `annealing_fraction` of the budget."""
        if progress >= self.annealing_fraction:
            return final_epsilon
        initial_ratio = max(1, INITIAL_EPSILON_PER_DIMENSION * dim / final_epsilon)
        return final_epsilon * initial_ratio ** (1 - progress / self.annealing_fraction)


def _create_label_embeddings(task: Task) -> Tensor | None:
    """Create for each class label a random vector whose norm is half the typical norm of a state."""
    if task.labels is None:
        return None
    label_count = int(task.labels.max()) + 1
    generator = task.create_generator("tags")  # The random stream of the label embeddings.
    directions = torch.randn(label_count, LABEL_EMBEDDING_DIM, generator=generator, device=task.data.device)
    return task.block.dim**0.5 / 2 * F.normalize(directions, dim=1)
