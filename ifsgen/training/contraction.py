"""The contraction constraint: keeping a block's constant at or below `contraction.target` during training."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ifsgen.systems import Block, NoBoundError
from ifsgen.systems.experts import Experts
from ifsgen.systems.selectors import Gate
from ifsgen.training.task import Task

# The approximate number of input pairs from which the contraction ratio is estimated.
RATIO_PAIR_COUNT = 256
# The standard deviation, per coordinate, of the difference between the two inputs of a pair.
PERTURBATION_STD = 0.3
# The final calibration may increase the constant, and a projection after it would partly undo it. To leave a margin,
# training uses only this fraction of the interval up to `contraction.target` from `Block.least_constant`, the lowest
# constant that shrinking the weights can reach.
TRAINING_TARGET_FRACTION = 0.96


def estimate_contraction_ratio(block: Block, states: Tensor, generator: torch.Generator) -> Tensor:
    """Estimate `E[‖w_ξ(x + δ) − w_ξ(x)‖ / ‖δ‖]` for a perturbation `δ ~ N(0, PERTURBATION_STD² I)`.

    `w_ξ` is one step of the block with the noise `ξ`, which is the same for both inputs. The result is differentiable,
    and is not an upper bound on the constant.

    Args:
        block: The system.
        states: The inputs `x`, of shape `(n, block.dim)`.
        generator: The source of the perturbations and of the block's noise.
    """
    perturbation = PERTURBATION_STD * torch.randn(states.shape, generator=generator, device=states.device)
    noise = block.noise(len(states), generator)
    difference = block.step(states + perturbation, noise).state - block.step(states, noise).state
    return (difference.norm(dim=1) / perturbation.norm(dim=1)).mean()


class ContractionConstraint:
    """The penalty and the projection that `contraction.mode` selects.

    - `none` applies neither.
    - `penalty` adds the hinge `contraction.weight · max(0, value − training_target)` to the loss. The *value* is the
      proved constant if the block is certifiable, and otherwise the result of `estimate_contraction_ratio`.
    - `project` adds the same hinge, and also shrinks the weights of a certifiable block that exceeds the target.

    Attributes:
        is_certifiable: Whether some values of the block's weights give a certificate that meets `contraction.target`.
        training_target: `contraction.target`, less a margin if the run ends with a calibration.
        rescaled_class_names: The user's own classes whose weights a projection has changed.
    """

    def __init__(self, task: Task) -> None:
        self.task = task
        self.block = task.block
        self.config = task.config.contraction

        self.is_certifiable = self.block.get_uncertifiable_reason(self.config.target) is None
        self._should_project = self.is_certifiable and self.config.mode == "project"
        # A noise certificate does not depend on the trained weights. Once a projection has established it, the steps
        # need no hinge and no further projection.
        self._relies_on_noise_certificate = bool(self.block.get_noise_certificates()) and self.config.mode == "project"

        self.training_target = self.config.target
        if task.config.train.calibrate and self.is_certifiable:
            self.training_target -= (1 - TRAINING_TARGET_FRACTION) * (self.config.target - self.block.least_constant())

        self._blocks_with_custom_penalty = [
            module
            for module in self.block.modules()
            if isinstance(module, Block) and type(module).penalty is not Block.penalty
        ]
        self._latest_constant_or_ratio: Tensor | None = None
        self._was_evaluated_this_step = False

        self.rescaled_class_names: set[str] = set()
        self._modules_with_custom_shrink = [
            module
            for module in self.block.modules()
            if isinstance(module, Block | Experts | Gate) and not module.shrink.__module__.startswith("ifsgen.")
        ]

    def add_penalty_gradients(self, step: int, generator: torch.Generator) -> None:
        """Add the gradients of the hinge, and of every overridden `Block.penalty`, to those of the loss.

        The hinge is evaluated only once in `contraction.every` steps, because the constant requires an eigenvalue
        decomposition for each expert. If the trained block itself overrides `penalty`, that replaces the hinge.
        """
        if self.config.mode == "none":
            return

        penalties = [block.penalty(self.config.target) for block in self._blocks_with_custom_penalty]
        is_hinge_due = step % (self.config.every or 1) == 0 and not self._relies_on_noise_certificate
        value = self._compute_constant_or_ratio(generator) if is_hinge_due else None
        if value is not None:
            self._latest_constant_or_ratio = value.detach()
            self._was_evaluated_this_step = True
            if self._needs_hinge(value):
                penalties.append((value - self.training_target).relu())

        differentiable_penalties = [penalty for penalty in penalties if penalty.requires_grad]
        if differentiable_penalties:
            (self.config.weight * torch.stack(differentiable_penalties).sum()).backward()

    def shrink_after_step(self) -> None:
        """Shrink the updated weights toward `training_target`, if this step evaluated a constant above it."""
        if self._was_evaluated_this_step and self._should_project:
            assert self._latest_constant_or_ratio is not None
            with self._record_rescaled_modules():
                self.block.shrink_toward(self.training_target, self._latest_constant_or_ratio)
        self._was_evaluated_this_step = False

    def project(self) -> None:
        """Shrink the weights until the float64 certificate meets `contraction.target`, in the mode `project`."""
        if self._should_project:
            self._project_to(self.config.target)

    def project_before_calibration(self) -> None:
        """Project to `training_target` instead, unless a noise certificate makes the margin unnecessary."""
        if self._should_project and not self._relies_on_noise_certificate:
            self._project_to(self.training_target)

    def get_metrics(self) -> dict[str, float]:
        """Return the latest value for the log, under the key `constant` if it is proved and `ratio` otherwise."""
        value = self._latest_constant_or_ratio
        if self._relies_on_noise_certificate:
            self._latest_constant_or_ratio = (
                None  # The steps do not update it, so it is logged once after each projection.
            )
        if value is None or not value.isfinite():
            return {}
        return {"constant" if self.is_certifiable else "ratio": float(value)}

    def _compute_constant_or_ratio(self, generator: torch.Generator) -> Tensor | None:
        """Compute the constant or the estimated ratio. Return None if only a noise certificate exists."""
        if not self.is_certifiable:
            inputs = self.task.sample_inputs(generator)
            stride = max(1, len(inputs) // RATIO_PAIR_COUNT)
            return estimate_contraction_ratio(self.block, inputs[::stride], generator)
        try:
            return self.block.constant(self.block.orders[0])
        except NoBoundError:
            return None

    def _needs_hinge(self, value: Tensor) -> bool:
        if self.block in self._blocks_with_custom_penalty:
            return False
        # A hinge that is zero needs no backward pass. All distributed processes must agree to skip it, which they do
        # for a proved constant, but not for a ratio that each estimates from its own batch.
        return not (self.is_certifiable and value <= self.training_target)

    def _project_to(self, target: float) -> None:
        with self._record_rescaled_modules():
            constant = self.block.project(target)
            if self.task.system is not self.block:  # The factor model of wide latents increases the constant.
                constant = self.task.system.project(target)
        self._latest_constant_or_ratio = torch.tensor(constant, dtype=torch.float64)

    @contextmanager
    def _record_rescaled_modules(self) -> Iterator[None]:
        """Add to `rescaled_class_names` the modules with a user's `shrink` that the `with` block changes."""
        snapshots = [
            (module, [tensor.clone() for tensor in module.state_dict().values()])
            for module in self._modules_with_custom_shrink
            if type(module).__name__ not in self.rescaled_class_names
        ]
        yield
        for module, tensors in snapshots:
            if not all(map(torch.equal, tensors, module.state_dict().values())):
                self.rescaled_class_names.add(type(module).__name__)
