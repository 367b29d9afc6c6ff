"""The mixture of experts, as an independent or a place-dependent IFS."""

import torch
from torch import Tensor

from ifsgen.systems.block import PROJECTION_SAFETY_FACTOR, Step
from ifsgen.systems.certificate import NoBoundError
from ifsgen.systems.experts import Experts, MlpExperts
from ifsgen.systems.mixture import MixtureBlock
from ifsgen.systems.norms import compute_pairwise_distances, project_onto_ball
from ifsgen.systems.selectors import MIN_LOGIT, ConstantGate, Gate, sample_uniform, select_categorical


class MixtureOfExperts(MixtureBlock):
    """A block that applies expert `k` with the probability `softmax(gate(x))[k]`. The branch is `k`.

    Args:
        dim: The size of a state.
        experts: The branch maps.
        gate: The selector. The default is a `ConstantGate`.
        radius: The radius of the ball that inputs are projected onto, if any. A gate that depends on the state needs
            one for its constant `max_k L_k + L_p D`, where `L_k` is the Lipschitz bound of expert `k`, `L_p` is the
            gate's sensitivity, and `D` bounds the distance between the outputs of two experts on the ball.

    Attributes:
        is_independent: Whether the gate ignores the state.
    """

    def __init__(self, dim: int, experts: Experts, gate: Gate | None = None, radius: float | None = None) -> None:
        super().__init__(dim)
        self.experts = experts
        self.gate = ConstantGate(experts.count) if gate is None else gate
        self.radius = radius
        self.is_independent = isinstance(self.gate, ConstantGate)
        self.orders = (2, 1) if self.is_independent else (1,)

    def noise(self, n: int, generator: torch.Generator) -> Tensor:
        return sample_uniform(generator, n)

    def step(self, x: Tensor, noise: Tensor) -> Step:
        x = project_onto_ball(x, self.radius)
        branch, log_prob = select_categorical(self.gate(x).log_softmax(-1), noise)
        return Step(self.experts(x, branch), branch, log_prob)

    def mean_step(self, x: Tensor) -> Tensor:
        outputs = self.experts.apply_each(project_onto_ball(x, self.radius).expand(self.experts.count, -1, -1))
        return (self.compute_probabilities(x).T[:, :, None] * outputs).sum(0)

    def compute_probabilities(self, x: Tensor) -> Tensor:
        """Compute `p(k | x)`, of shape `(n, expert_count)`, for states `x` of shape `(n, dim)`."""
        return self.gate(project_onto_ball(x, self.radius)).softmax(-1).expand(len(x), -1)

    @torch.no_grad()
    def set_probabilities(self, weights: Tensor) -> None:
        """Set the bias of a built-in gate so that `p(k | 0)` is proportional to `weights[k]`."""
        self.gate.get_parameter("bias").copy_(weights.log().clamp(min=MIN_LOGIT))

    def get_branch_indices(self, branch: Tensor) -> Tensor:
        return branch

    # The mixture components, which are the experts.

    @property
    def component_count(self) -> int:
        return self.experts.count

    def get_component_indices(self, branch: Tensor) -> Tensor:
        return branch

    def get_logits(self) -> Tensor | None:
        return self.gate.get_parameter("bias") if self.is_independent else None

    def transform_output(self, matrix: Tensor, shift: Tensor) -> bool:
        return self.experts.transform_output(matrix, shift)

    # Contraction.

    def constant(self, order: int) -> Tensor:
        if isinstance(self.gate, ConstantGate):
            return self.experts.compute_contraction_constant(self.gate.bias.softmax(0), order)
        if self.radius is None:
            raise NoBoundError("the distance between experts is unbounded on unbounded inputs (set model.radius)")

        lipschitz_bounds = self.experts.compute_lipschitz_bounds()
        outputs_at_origin = self.experts.apply_each(lipschitz_bounds.new_zeros(self.experts.count, 1, self.dim))[:, 0]
        distances_at_origin = compute_pairwise_distances(outputs_at_origin)
        distance_bounds = distances_at_origin + self.radius * self.experts.compute_difference_bounds(lipschitz_bounds)
        diameter = distance_bounds.triu(1).max()
        return lipschitz_bounds.max() + self.gate.compute_sensitivity() * diameter

    def compute_subset_constant(self, component_indices: Tensor, order: int) -> Tensor:
        if not (isinstance(self.gate, ConstantGate) and isinstance(self.experts, MlpExperts)):
            return super().compute_subset_constant(component_indices, order)
        probabilities = self.gate.bias.index_select(0, component_indices).softmax(0)
        return self.experts.compute_contraction_constant(probabilities, order, component_indices)

    def shrink(self, factor: float) -> None:
        self.experts.shrink(factor)
        self.gate.shrink(factor)

    @torch.no_grad()
    def shrink_toward(self, target: float, current_constant: float | Tensor) -> None:
        """Clip the gains of an independent mixture first, which preserves more output variance than `shrink`."""
        if current_constant > target and self.is_independent:
            self.experts.clip_gains(self.gate.get_parameter("bias").softmax(0), PROJECTION_SAFETY_FACTOR * target)
            current_constant = self.constant(self.orders[0])
        super().shrink_toward(target, current_constant)
