"""The minibatch energy distance and its gradient are unbiased at the invariant measure."""

from typing import NamedTuple

import numpy as np
import pytest
import torch

from ifsgen.training.objectives.estimators import compute_grouped_gradient

TRIAL_COUNT = 400
EPSILON = 0.5
SINKHORN_ITERATIONS = 3


class ZScores(NamedTuple):
    """The mean of each statistic over the trials, divided by its standard error."""

    slope_gradient: float
    potential_moment: float
    loss: float


def compute_z_scores(slope, group_size, generator):
    """Compare the uniform distribution on a cube with its image under the random maps `x → slope · x ± ½`."""
    statistics = []
    for _ in range(TRIAL_COUNT):
        inputs, data = 2 * torch.rand(2, 2, 64, 8, generator=generator) - 1
        samples = slope * inputs + torch.randint(2, inputs.shape, generator=generator) - 0.5
        gradient, potential, loss = compute_grouped_gradient(
            samples, data, group_size, EPSILON, SINKHORN_ITERATIONS, generator
        )
        slope_gradient = gradient.flatten() @ inputs.flatten()
        potential_moment = potential @ samples.square().sum(2).flatten()
        statistics.append([slope_gradient, potential_moment, loss.mean()])
    return ZScores(*(np.mean(statistics, 0) / np.std(statistics, 0) * TRIAL_COUNT**0.5))


@pytest.mark.parametrize("group_size", [64, 16])
def test_gradient_and_loss_have_zero_mean_only_at_the_invariant_measure(group_size, generator):
    """The uniform distribution is invariant for the slope ½."""
    assert np.abs(compute_z_scores(0.5, group_size, generator)).max() < 3.5

    too_narrow = compute_z_scores(0.3, group_size, generator)
    too_wide = compute_z_scores(0.7, group_size, generator)
    assert too_narrow.slope_gradient < -10
    assert too_wide.slope_gradient > 10
    assert too_narrow.loss > 4
    assert too_wide.loss > 4
