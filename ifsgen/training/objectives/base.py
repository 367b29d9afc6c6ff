"""The base class of objectives."""

import torch
from torch import Tensor, nn

from ifsgen.training.calibration import calibrate_output_moments
from ifsgen.training.task import Task


class Objective(nn.Module):
    """The loss that training minimizes.

    A subclass implements `loss`, and takes its options as keyword-only arguments. Its parameters are trained together
    with the block's, and its parameters and buffers are saved in checkpoints.

    Attributes:
        task: The block and the data. `task.step` samples the block's outputs, and `task.draw` samples the data.
        active_fraction: The fraction of the steps in which any one weight receives a gradient.

    >>> class MatchMeans(Objective):
    ...     def loss(self, step, progress, generator):
    ...         outputs = self.task.step(generator).state
    ...         data = self.task.draw(generator)
    ...         return (outputs.mean(0) - data.mean(0)).square().sum()
    """

    active_fraction = 1.0

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task

    def begin(self) -> None:
        """Prepare for the first step, after the initializer has set the weights.

        A resumed run does not call this method, so an override must store its results in buffers.
        """

    def loss(self, step: int, progress: float, generator: torch.Generator) -> Tensor:
        """Compute a scalar whose gradient updates the weights and whose value is logged.

        Args:
            step: The index of the step, from 0.
            progress: The used fraction of the step budget or the time budget, in `[0, 1]`.
            generator: The only source of randomness that the loss may use, so that runs are reproducible.
        """
        raise NotImplementedError

    def count_cost_entries(self) -> int:
        """Return the number of pairwise transport costs that a step holds at once, for the memory estimate."""
        return self.task.batch_size**2

    def calibrate(self) -> None:
        """Correct the mean and the covariance of the outputs after the last step, if `train.calibrate` is true."""
        calibrate_output_moments(self.task)
