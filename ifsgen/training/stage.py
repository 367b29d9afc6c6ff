"""The training stage of the IFS, which connects the parts of a recipe to the generic training loop."""

import torch
from torch import Tensor

from ifsgen.config import Config
from ifsgen.runtime.loop import Stage
from ifsgen.runtime.memory import require_memory
from ifsgen.runtime.optimizer import Optimizer
from ifsgen.systems import Block, MixtureOfExperts, PrincipalSubspaceBlock, get_last_layer
from ifsgen.training.contraction import ContractionConstraint
from ifsgen.training.factor_model import calibrate_factor_model, fit_factor_model
from ifsgen.training.initializers import INITIALIZERS
from ifsgen.training.objectives import OBJECTIVES
from ifsgen.training.schedules import SCHEDULES
from ifsgen.training.task import Task

# The loss is a squared distance. It has diverged if it exceeds the squared scale of the data by this factor.
DIVERGENCE_FACTOR = 1e4

# Rough sizes for the memory estimate, which include temporary tensors and gradients.
BYTES_PER_COST_ENTRY = 8
BYTES_PER_ACTIVATION = 24
# The number of tensors of a state's size that a step allocates in addition to its hidden activations.
STATE_COPY_COUNT = 4


class CollageStage(Stage):
    """The stage that minimizes the objective plus the contraction penalty.

    The training loop calls `begin` once, then `backward` and `after_step` around each optimizer step, and then `end`.
    A resumed run loads the `state_dict` instead of calling `begin`.

    Args:
        block: The whole model.
        latents: The shuffled training rows, of shape `(row_count, latent_dim)`.
        config: The run's configuration, with every default resolved.
        labels: The label index of each row, of shape `(row_count,)`, if the data has class labels.

    Raises:
        IfsgenError: If a part of the recipe does not support the model, or if a batch does not fit in memory.
    """

    name = "ifs"
    learning_rate_setting = "train.rate"

    def __init__(self, block: Block, latents: Tensor, config: Config, labels: Tensor | None = None) -> None:
        super().__init__()
        assert config.train.rate
        self.block = block
        task = Task(block, latents, config, labels)
        self.task = task
        self.learning_rate = config.train.rate
        self.loss_limit = DIVERGENCE_FACTOR * (task.block.dim + float(task.data.norm(dim=1).max()) ** 2)

        self.initializer = INITIALIZERS.create(config.train.start, task)
        self.objective = OBJECTIVES.create(config.loss, task)
        self.schedule = SCHEDULES.create(config.train.schedule)
        self.contraction = ContractionConstraint(task)

        parameters = [*task.block.parameters(), *self.objective.parameters()]
        self.optimiser = Optimizer(parameters, muon=config.train.optimiser == "muon")
        self.register_buffer("pool", task.pool)  # This saves the pool in checkpoints.

        require_memory(
            self._estimate_step_bytes(), f"a batch of {task.batch_size:,}", "lower train.batch", latents.device
        )

    def begin(self, seconds: float | None) -> None:
        self.task.pool.normal_(generator=self.task.create_generator("pool"))
        self.initializer.initialize_stage(self, self._prepare_first_step, seconds)

    def backward(self, step: int, progress: float, generator: torch.Generator) -> Tensor:
        loss = self.objective.loss(step, progress, generator)
        loss.backward()
        self.contraction.add_penalty_gradients(step, generator)
        return loss.detach()

    def get_learning_rate_factor(self, step: int, progress: float) -> float:
        """Evaluate the schedule, with a correction for weights that receive a gradient in only some of the steps.

        For such a weight, the schedule counts only its active steps. The steps with zero gradient also lower Adam's
        second moment by the factor `active_fraction`, which would multiply the updates by `1 / √active_fraction`.
        """
        active_fraction = self.objective.active_fraction
        return self.schedule(int(step * active_fraction), progress) * active_fraction**0.5

    def after_step(self) -> None:
        self.contraction.shrink_after_step()

    def get_reserved_time_fraction(self) -> float:
        return self.initializer.finish_time_fraction

    def end(self, seconds: float | None) -> None:
        self.initializer.finish(seconds)
        if self.task.config.train.calibrate:
            self.contraction.project_before_calibration()
            self.objective.calibrate()
            if isinstance(self.block, PrincipalSubspaceBlock):
                # "rest" is the stored name of the factor model.
                calibrate_factor_model(self.block, self.task.latents, self.task.create_generator("rest"))
        self.contraction.project()

    def get_metrics(self) -> dict[str, float]:
        return self.contraction.get_metrics()

    def _prepare_first_step(self) -> None:
        """Compute everything that depends on the initial weights, after an initializer has set them."""
        # With `train.from_run`, the factor model was loaded with the other weights.
        if isinstance(self.block, PrincipalSubspaceBlock) and not self.task.config.train.from_run:
            fit_factor_model(self.block, self.task.latents, self.task.cluster_assignments)
        self.contraction.project()
        self.objective.begin()

    def _estimate_step_bytes(self) -> float:
        """Estimate the peak memory of one training step."""
        block = self.task.block
        last_layer = get_last_layer(block)
        expert_count = last_layer.experts.count if isinstance(last_layer, MixtureOfExperts) else 1

        # A point passes through only one expert. A layer with `dim` inputs has one activation for every `dim` weights.
        weights_per_point = sum(parameter.numel() for parameter in block.parameters()) / expert_count
        activations_per_point = weights_per_point / block.dim + STATE_COPY_COUNT * block.dim
        point_count = self.task.batch_size * self.task.contexts.points_per_state

        cost_bytes = BYTES_PER_COST_ENTRY * self.objective.count_cost_entries()
        return cost_bytes + BYTES_PER_ACTIVATION * point_count * activations_per_point
