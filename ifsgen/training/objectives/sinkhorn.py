"""The objective `loss=sinkhorn`: the estimator of the collage error in Vacher's paper (see `docs/theory.md`)."""

from typing import Annotated

import torch
from torch import Tensor

from ifsgen.runtime.registry import Range
from ifsgen.training.objectives.base import Objective
from ifsgen.training.task import Task
from ifsgen.transport import compute_sinkhorn_divergence

# The approximate number of cost matrices that geomloss holds at once, including temporary ones.
COST_MATRIX_COUNT = 6


class SinkhornDivergence(Objective):
    """The Sinkhorn divergence of geomloss, between one step from a batch and an independent batch of the data.

    Args:
        task: The block and the data.
        blur: The length scale of the entropic regularization, as in geomloss.
    """

    def __init__(self, task: Task, *, blur: Annotated[float, Range(1e-6, 1e6)] = 0.05) -> None:
        super().__init__(task)
        self.blur = blur

    def loss(self, step: int, progress: float, generator: torch.Generator) -> Tensor:
        outputs, _, log_prob = self.task.step(generator)
        # The points' weights are uniform in value, but differentiable in `log_prob`. The divergence's gradient with
        # respect to a weight is the dual potential at that point, so the selector gets its score-function gradient.
        weights = (log_prob - log_prob.detach()).softmax(0)
        return compute_sinkhorn_divergence(outputs, self.task.draw(generator), self.blur, weights)

    def count_cost_entries(self) -> int:
        return COST_MATRIX_COUNT * self.task.batch_size**2
