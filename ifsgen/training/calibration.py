"""Calibration: an affine correction of a trained block's outputs, so that they have the data's mean and covariance.

Noisy gradients leave these moments slightly wrong, and usually inflate the variance.
"""

import math

import torch
from torch import Tensor

from ifsgen.systems import MixtureBlock
from ifsgen.systems.block import evaluation_mode
from ifsgen.systems.norms import project_onto_ball
from ifsgen.training.moments import compute_moment_matching_map, compute_moments
from ifsgen.training.task import Task

# The minimum number of outputs from which the final correction is estimated.
MIN_OUTPUT_COUNT = 2**16
# The maximum number of rows from which the data's moments are estimated.
MAX_ROW_COUNT = 4 * MIN_OUTPUT_COUNT
STATES_PER_CHUNK = 2**12
# The burn-in for a block that is calibrated on its own chains. It needs less precision than the final correction.
BURN_IN_STEP_COUNT = 6
BURN_IN_CHAIN_COUNT = MIN_OUTPUT_COUNT // 8
# Norms are clipped to this quantile of the data's norms, so that outliers cannot dominate the moments.
CLIPPING_QUANTILE = 0.995
# A model that needs a correction of this spectral norm has collapsed. Rescaling it would only hide the failure.
MAX_CORRECTION_NORM = 3


def calibrate_output_moments(task: Task) -> None:
    """Transform the outputs of `task.block` so that a step from the data has the data's mean and covariance.

    The block is left unchanged if it is not a `MixtureBlock`, if it has diverged or collapsed, or if its weights cannot
    represent the correction.
    """
    block = task.block
    if not isinstance(block, MixtureBlock):
        return

    generator = task.create_generator("calibration")
    data = task.draw(generator, MIN_OUTPUT_COUNT) if task.contexts.points_per_state > 1 else task.data[:MAX_ROW_COUNT]
    clipping_radius = float(data.norm(dim=1).quantile(CLIPPING_QUANTILE))
    data_moments = compute_moments(project_onto_ball(data, clipping_radius))

    if block.get_autoregressive_coefficient() is None:
        # Without noise injection, the error of one step accumulates along a chain. So the correction is estimated on
        # the block's own chains, with a provisional correction after each step.
        chain_counts = [BURN_IN_CHAIN_COUNT] * BURN_IN_STEP_COUNT + [MIN_OUTPUT_COUNT]
    else:
        chain_counts = [max(MIN_OUTPUT_COUNT, len(data))]

    states = data
    with evaluation_mode(block):
        for chain_count in chain_counts:
            inputs = repeat_rows(states, chain_count)
            outputs = torch.cat([block(chunk, generator).state for chunk in inputs.split(STATES_PER_CHUNK)])
            output_moments = compute_moments(project_onto_ball(outputs, clipping_radius))
            if not output_moments.covariance.isfinite().all():
                return

            matrix, shift = compute_moment_matching_map(output_moments, data_moments)
            matrix = matrix.to(data)
            shift = shift.to(data)
            if torch.linalg.matrix_norm(matrix, 2) >= MAX_CORRECTION_NORM:
                return
            states = outputs @ matrix + shift

        block.transform_output(matrix, shift[0])


def repeat_rows(rows: Tensor, row_count: int) -> Tensor:
    """Repeat `rows` cyclically, or truncate them, to exactly `row_count` rows."""
    return rows.repeat(math.ceil(row_count / len(rows)), 1)[:row_count]
