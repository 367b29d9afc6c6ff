"""The training task: the block, the data and the batches that initializers and objectives work on."""

import torch
from torch import Tensor

from ifsgen.config import Config
from ifsgen.errors import IfsgenError
from ifsgen.runtime.seeding import create_generator
from ifsgen.systems import Block, MixtureOfExperts, MlpExperts, Step, get_component_labels, get_last_layer
from ifsgen.systems.contexts import Contexts

# The probability that a chain of the pool restarts from Gaussian noise after a step.
POOL_RESTART_PROBABILITY = 0.02
# A chain of the pool also restarts if a coordinate exceeds this magnitude. Whitened data has unit scale.
MAX_POOL_COORDINATE = 10


class Task:
    """The problem of fitting `system` to `latents`.

    Args:
        system: The whole model.
        latents: The shuffled training rows, of shape `(row_count, latent_dim)`.
        config: The run's configuration, with every default resolved.
        labels: The label index of each row, of shape `(row_count,)`, if the data has class labels.

    Attributes:
        block: The part of `system` that is trained by gradient descent. It differs from `system` only for wide
            latents, where it acts on the leading coordinates.
        data: The coordinates of `latents` that `block` acts on, of shape `(row_count, point_dim)`.
        labels: The argument `labels` if each mixture component of `block` generates one label, and otherwise None.
        contexts: The conversion between rows of `data` and states of `block`.
        batch_size: The number of states in a batch.
        pool: The states of persistent Markov chains, of shape `(pool_size, block.dim)`. They make up the fraction
            `train.pool` of each batch of inputs, so that an uncertified block is also trained on the states that its
            own chains visit.
        cluster_assignments: The mixture component of each row, of shape `(row_count,)`, if the initializer clustered
            the data.
    """

    def __init__(self, system: Block, latents: Tensor, config: Config, labels: Tensor | None = None) -> None:
        assert config.train.batch
        self.system = system
        self.latents = latents
        self.config = config

        self.block = system.get_core()
        self.data = latents[:, : self.block.dim].contiguous()
        self.labels = None if get_component_labels(self.block) is None else labels
        self.contexts = Contexts(self.data.shape[1], self.block.dim)

        self.batch_size = config.train.batch
        pool_size = round((config.train.pool or 0) * self.batch_size)
        self.pool = self.data.new_zeros(pool_size, self.block.dim)
        self.cluster_assignments: Tensor | None = None

    def create_generator(self, purpose: str, *counters: int) -> torch.Generator:
        """Create a generator on the data's device, seeded only by the run's seed, `purpose` and `counters`.

        `purpose` is an arbitrary label of a random stream. Changing it changes the results for a given seed.
        """
        return create_generator(self.config.seed, purpose, *counters, device=self.data.device)

    def draw(self, generator: torch.Generator, n: int | None = None) -> Tensor:
        """Sample `n` states from the data with replacement, of shape `(n, block.dim)`. The default is `batch_size`."""
        return self.contexts.to_states(self.data.index_select(0, self.sample_row_indices(generator, n)))

    def sample_row_indices(self, generator: torch.Generator, state_count: int | None = None) -> Tensor:
        """Sample row indices of `data` with replacement, enough for `state_count` states (default: `batch_size`)."""
        if state_count is None:
            state_count = self.batch_size
        row_count = state_count * self.contexts.points_per_state
        return torch.randint(len(self.data), (row_count,), generator=generator, device=generator.device)

    def sample_inputs(self, generator: torch.Generator) -> Tensor:
        """Sample a batch of inputs, of shape `(batch_size, block.dim)`: the pool, followed by states from the data."""
        return torch.cat([self.pool, self.draw(generator, self.batch_size - len(self.pool))])

    def step(self, generator: torch.Generator, batch_count: int = 1) -> Step:
        """Apply one differentiable step of the block to `batch_count` concatenated batches of inputs.

        This also advances the chains of the pool by that step.
        """
        inputs = torch.cat([self.sample_inputs(generator) for _ in range(batch_count)])
        step = self.block(inputs, generator)
        if len(self.pool):
            self._update_pool(step.state.detach()[: len(self.pool)], generator)
        return step

    def get_mixture(self, setting: str) -> tuple[MixtureOfExperts, MlpExperts]:
        """Return the block's last layer and its experts, for an initializer or objective that requires them.

        Args:
            setting: The setting that selected the caller, such as `loss=experts`, for the error message.

        Raises:
            IfsgenError: If the last layer is not a mixture of `MlpExperts` on single points.
        """
        layer = get_last_layer(self.block)
        acts_on_points = self.contexts.points_per_state == 1
        if isinstance(layer, MixtureOfExperts) and isinstance(layer.experts, MlpExperts) and acts_on_points:
            return layer, layer.experts
        raise IfsgenError(
            f"{setting} needs a model that ends in moe, affine or gated_moe; change that setting or the model."
        )

    def _update_pool(self, new_states: Tensor, generator: torch.Generator) -> None:
        """Store `new_states` in the pool, and restart random and diverging chains from Gaussian noise."""
        noise = torch.randn(self.pool.shape, generator=generator, device=generator.device)
        uniform = torch.rand(len(self.pool), 1, generator=generator, device=generator.device)
        is_diverging = new_states.abs().amax(1, keepdim=True) > MAX_POOL_COORDINATE
        should_restart = (uniform < POOL_RESTART_PROBABILITY) | is_diverging
        self.pool.copy_(torch.where(should_restart, noise, new_states))
