"""Measure how much the recursion contributes: the autocorrelation, and the scores after 1, 2, 4, … steps."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ifsgen.evaluation.bounds.kernel import GaussianKernel
from ifsgen.evaluation.duplicates import find_independent_rows
from ifsgen.evaluation.metrics.autocorrelation import estimate_autocorrelation
from ifsgen.evaluation.metrics.quality import ReferenceSet
from ifsgen.runtime.seeding import create_generator
from ifsgen.systems import Block
from ifsgen.systems.contexts import Contexts
from ifsgen.systems.sampling import advance_chains, sample_initial_states

# The size of each scored set. It is scored once for each step count, so it is smaller than in `quality`.
MAX_POINTS = 1000
MAX_STEPS = 1024
# At this autocorrelation, a linear function of an earlier state explains about 4% of the state's variance.
MAX_MEMORYLESS_AUTOCORRELATION = 0.2
# A score after one step is clearly worse than its final value if it falls short by this multiple of the sampling noise.
MAX_MEMORYLESS_SHORTFALL = 3


@dataclass(frozen=True)
class StepScores:
    """The estimated precision, recall and kernel distance of chains that have run `steps` steps from noise."""

    steps: int
    precision: float
    recall: float
    kernel: float


@dataclass(frozen=True)
class Recursion:
    """How the quality of samples depends on the number of steps.

    Attributes:
        memory: The autoregressive coefficient of the noise injection layer, or None if there is no such layer.
        autocorrelation: The autocorrelation of the state at the lags 1, 2, 4, …, or None if it is undefined.
        nearly_memoryless: Whether `autocorrelation` is at most `MAX_MEMORYLESS_AUTOCORRELATION` at every lag, and no
            score after one step is clearly worse than its final value.
        steps_needed: The fewest steps whose scores are within sampling noise of the last scores.
        by_steps: The scores after each tested number of steps.
        points: The size of each scored set.
    """

    memory: float | None
    autocorrelation: list[float] | None
    nearly_memoryless: bool
    steps_needed: int
    by_steps: list[StepScores]
    points: int


def evaluate_recursion(
    block: Block, train: Tensor, held_out: Tensor, steps: int, generator: torch.Generator
) -> Recursion:
    """Estimate the autocorrelation, and score chains against held-out data each time their step count doubles.

    Args:
        block: The system.
        train: The training latents, of shape `(train_count, dim)`, on the CPU.
        held_out: The held-out latents in random order, of shape `(held_out_count, dim)`, on the CPU.
        steps: The burn-in. It is the last step count, limited to the range from 2 to `MAX_STEPS`.
        generator: The source of the scored chains' noise. Its seed also determines the autocorrelation's generator.
    """
    contexts = Contexts(train.shape[1], block.dim)
    held_out = held_out[find_independent_rows(held_out, train)][:MAX_POINTS]
    point_count = len(held_out)
    reference = ReferenceSet(held_out)
    kernel = GaussianKernel(train)
    mean_within = kernel.compute_mean_within(held_out)

    states = sample_initial_states(block, contexts.count_states(point_count), generator)
    total_steps = min(max(2, steps), MAX_STEPS)
    completed_steps = 0
    by_steps = []
    while completed_steps < total_steps:
        additional_steps = min(max(1, completed_steps), total_steps - completed_steps)
        states = advance_chains(block, states, additional_steps, generator)
        completed_steps += additional_steps

        points = contexts.to_points(states)[:point_count].cpu()
        precision, recall = reference.compute_precision_and_recall(points)
        kernel_distance = kernel.estimate_distance(held_out, points, mean_within)
        by_steps.append(StepScores(completed_steps, precision, recall, kernel_distance))

    sampling_noise = point_count**-0.5
    steps_needed = next(
        scores.steps for scores in by_steps if _compute_shortfall(scores, by_steps[-1]) <= sampling_noise
    )

    autocorrelation_generator = create_generator(generator.initial_seed(), "autocorrelation", device=generator.device)
    autocorrelation = estimate_autocorrelation(block, contexts, steps, autocorrelation_generator)
    is_uncorrelated = autocorrelation is not None and max(autocorrelation) <= MAX_MEMORYLESS_AUTOCORRELATION
    # Maps whose matrices average to zero have no autocorrelation, but may still need many steps to draw a fractal.
    is_one_step_enough = _compute_shortfall(by_steps[0], by_steps[-1]) <= MAX_MEMORYLESS_SHORTFALL * sampling_noise

    return Recursion(
        memory=block.get_autoregressive_coefficient(),
        autocorrelation=autocorrelation,
        nearly_memoryless=is_uncorrelated and is_one_step_enough,
        steps_needed=steps_needed,
        by_steps=by_steps,
        points=point_count,
    )


def _compute_shortfall(scores: StepScores, final: StepScores) -> float:
    """Return the largest amount by which one of the `scores` is worse than its `final` value."""
    return max(final.precision - scores.precision, final.recall - scores.recall, scores.kernel - final.kernel)
