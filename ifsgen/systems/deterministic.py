"""The wrapper that removes a block's randomness, which leaves the ordinary network block."""

from typing import Any

import torch
from torch import Tensor

from ifsgen.systems.block import Block, Step


class Deterministic(Block):
    """The system whose only map is the mean step of `block`.

    By Jensen's inequality, the contraction constant of `block` also bounds its mean step.

    Args:
        block: A block that implements `mean_step`.
        sample_branches: Whether to take the stochastic step of `block` in evaluation mode. Training mode always takes
            the mean step.
    """

    def __init__(self, block: Block, sample_branches: bool = False) -> None:
        super().__init__(block.dim)
        self.block = block
        self.sample_branches = sample_branches
        self.orders = block.orders

    def noise(self, n: int, generator: torch.Generator) -> Any:
        if self.sample_branches and not self.training:
            return self.block.noise(n, generator)
        return None

    def step(self, x: Tensor, noise: Any) -> Step:
        if noise is None:
            return Step(self.mean_step(x), None, x.new_zeros(len(x)))
        return self.block.step(x, noise)

    def mean_step(self, x: Tensor) -> Tensor:
        return self.block.mean_step(x)

    def get_branch_indices(self, branch: Any) -> Tensor | None:
        return None if branch is None else self.block.get_branch_indices(branch)

    def get_autoregressive_coefficient(self) -> float | None:
        return self.block.get_autoregressive_coefficient()

    def constant(self, order: int) -> Tensor:
        return self.block.constant(order)

    def least_constant(self) -> float:
        return self.block.least_constant()

    def shrink(self, factor: float) -> None:
        self.block.shrink(factor)
