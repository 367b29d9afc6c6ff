"""Single residual blocks: ReLU with a deterministic selector, and softplus as ReLU with random thresholds."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ifsgen.systems.block import Block, Step
from ifsgen.systems.norms import compute_spectral_norm
from ifsgen.systems.selectors import sample_logistic


class ResNet(Block):
    """The block `x → αx + B relu(Ax + b) + e`. The branch is the sign pattern of `Ax + b`, which has probability 1.

    The contraction constant is `‖αI + BA/2‖ + ‖B‖‖A‖/2`, which is at least `α`. If it is below 1, the attractor is a
    single point.

    Args:
        dim: The size of a state.
        hidden_dim: The number of ReLU units.
        skip: The weight `α` of the skip connection.
        bias: Whether the block has the biases `b` and `e`.
    """

    # `A` and `b` are the weights of `up` times this factor, and `B` is the weight of `down` divided by it. That keeps
    # the trained weights near unit scale in a subclass whose pre-activations must be large.
    preactivation_scale = 1.0

    def __init__(self, dim: int, hidden_dim: int, skip: float = 1.0, bias: bool = True) -> None:
        super().__init__(dim)
        self.skip = skip
        self.up = nn.Linear(dim, hidden_dim, bias)
        self.down = nn.Linear(hidden_dim, dim, bias)
        with torch.no_grad():
            self.down.weight.mul_(0.1)  # The initial block is close to its skip connection.

    def noise(self, n: int, generator: torch.Generator) -> Tensor | None:
        return None

    def step(self, x: Tensor, noise: Tensor | None) -> Step:
        hidden = self.up(x).relu_()
        return Step(self._compute_output(x, hidden), hidden > 0, x.new_zeros(len(x)))

    def mean_step(self, x: Tensor) -> Tensor:
        return self.step(x, None).state

    def get_branch_indices(self, branch: Tensor) -> Tensor | None:
        return branch.unique(dim=0, return_inverse=True)[1]

    def constant(self, order: int) -> Tensor:
        up = self.preactivation_scale * self.up.weight
        down = self.down.weight / self.preactivation_scale
        # A ReLU's slope is ½ ± ½. This is the Jacobian if every slope is ½.
        half_slope_jacobian = self.skip * torch.eye(self.dim).to(up) + down @ up / 2
        return compute_spectral_norm(half_slope_jacobian) + compute_spectral_norm(up) * compute_spectral_norm(down) / 2

    def least_constant(self) -> float:
        return self.skip

    def shrink(self, factor: float) -> None:
        self.up.weight.mul_(factor)

    def _compute_output(self, x: Tensor, hidden: Tensor) -> Tensor:
        """Compute `αx + B hidden + e`."""
        return F.linear(hidden, self.down.weight / self.preactivation_scale, self.down.bias).add(x, alpha=self.skip)


class SoftplusResNet(ResNet):
    """The block `x → αx + B relu(Ax + b − τ) + e`, whose branch is a vector `τ` of standard logistic thresholds.

    Its mean step is `αx + B softplus(Ax + b) + e`.
    """

    preactivation_scale = 4.0

    def noise(self, n: int, generator: torch.Generator) -> Tensor:
        return sample_logistic(generator, n, self.up.out_features)

    def step(self, x: Tensor, noise: Tensor | None) -> Step:
        assert noise is not None
        hidden = self.up(x).mul_(self.preactivation_scale).sub_(noise).relu_()
        return Step(self._compute_output(x, hidden), noise, x.new_zeros(len(x)))

    def mean_step(self, x: Tensor) -> Tensor:
        return self._compute_output(x, F.softplus(self.preactivation_scale * self.up(x)))

    def get_branch_indices(self, branch: Tensor) -> None:
        """Return None: the thresholds are continuous, so no two chains have the same branch."""
