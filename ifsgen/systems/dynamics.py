"""Convergence diagnostics from pilot chains, for systems that have no certificate."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from ifsgen.systems.block import Block, evaluation_mode
from ifsgen.systems.contexts import Contexts
from ifsgen.systems.sampling import DIVERGENCE_THRESHOLD, PILOT_CHAIN_COUNT, sample_initial_states

# Fewer chains, as with long contexts, would make the comparisons of distributions too noisy.
MIN_PILOT_CHAIN_COUNT = 256
MAX_PILOT_STEPS = 1024
# The chains have also diverged if the median of their largest coordinates reaches this. Whitened data has unit scale.
MEDIAN_DIVERGENCE_THRESHOLD = 1e3

# Distributions are compared at this step and at each later power of two.
FIRST_COMPARISON_STEP = 8
# The chains have settled after this many consecutive comparisons that detect no change.
MIN_STATIONARY_COMPARISONS = 2
# The number of random directions in the sliced Wasserstein distance.
SLICE_COUNT = 64
# Two samples count as equally distributed up to this multiple of the sampling noise, plus an absolute tolerance.
SAMPLING_NOISE_FACTOR = 1.5
DISTANCE_TOLERANCE = 1e-4
# A covariance counts as zero up to this many standard errors, plus an absolute tolerance.
MAX_COVARIANCE_Z_SCORE = 4
COVARIANCE_TOLERANCE = 1e-6
# Below this distance between coupled chains, float32 rounding dominates the contraction.
MIN_RESOLVED_DISTANCE = 1e-5

LYAPUNOV_CHAIN_COUNT = 128
LYAPUNOV_STEP_COUNT = 64
# These steps are excluded from the mean, because the perturbation first has to align with the dominant direction.
LYAPUNOV_WARMUP_STEPS = 16
# Small enough for the step to be linear, and large enough to be resolved in float64.
LYAPUNOV_PERTURBATION_NORM = 1e-7
# Keeps the logarithm finite if a step maps both chains to the same point.
MIN_GROWTH_FACTOR = 1e-9


@dataclass(frozen=True)
class Dynamics:
    """The behavior of pilot chains. Every value is an estimate, not a proof. The field names are keys of `bound.json`.

    Attributes:
        status: `settled` if the chains' distribution became stationary, else `unsettled` or `diverged`.
        steps: The number of steps that the pilot chains ran.
        forgets: Whether two different initial distributions converged to the same one, and the chains' states are
            uncorrelated with their earlier states.
        lyapunov: The top Lyapunov exponent, in nats per step. None if the chains diverged.
        rate: The geometric mean of the factor by which a step scaled `gaps`. None if the chains diverged.
        gaps: The mean distance between coupled chains, initially and after each step.
    """

    status: str
    steps: int
    forgets: bool
    lyapunov: float | None
    rate: float | None
    gaps: list[float]


def estimate_dynamics(block: Block, generator: torch.Generator, contexts: Contexts | None = None) -> Dynamics:
    """Run pairs of coupled chains until their distribution is stationary and independent of the initial one.

    The two chains of a pair share their noise. One starts from `N(0, I)`, and the other from `N(1, I/4)`.

    Args:
        block: The system.
        generator: The source of randomness, which also determines the device.
        contexts: The layout of points in a state. Fewer chains are run if a state holds several points.
    """
    points_per_state = 1 if contexts is None else contexts.points_per_state
    chain_count = max(MIN_PILOT_CHAIN_COUNT, PILOT_CHAIN_COUNT // points_per_state)
    half_count = chain_count // 2
    directions = F.normalize(sample_initial_states(block, SLICE_COUNT, generator), dim=1).T
    states = sample_initial_states(block, chain_count, generator)
    coupled_states = 0.5 * sample_initial_states(block, chain_count, generator) + 1

    distances = [_compute_mean_distance(states, coupled_states)]
    previous_states = states  # The states at the previous comparison.
    stationary_count = 0
    is_ergodic = False
    with evaluation_mode(block):
        for step in range(1, MAX_PILOT_STEPS + 1):
            noise = block.noise(chain_count, generator)
            states = block.step(states, noise).state
            coupled_states = block.step(coupled_states, noise).state
            if _has_diverged(torch.cat([states, coupled_states])):
                return Dynamics("diverged", step, forgets=False, lyapunov=None, rate=None, gaps=distances)
            distances.append(_compute_mean_distance(states, coupled_states))

            is_power_of_two = step.bit_count() == 1
            if step < FIRST_COMPARISON_STEP or not is_power_of_two:
                continue

            # The two halves of the chains differ only by sampling noise, which sets the scale of the comparisons.
            sampling_noise = _compute_sliced_distance(states[:half_count], states[-half_count:], directions)
            max_distance = SAMPLING_NOISE_FACTOR * sampling_noise + DISTANCE_TOLERANCE
            is_stationary = _compute_sliced_distance(states, previous_states, directions) <= max_distance
            has_same_limit = _compute_sliced_distance(states, coupled_states, directions) <= max_distance

            stationary_count = stationary_count + 1 if is_stationary else 0
            is_ergodic = has_same_limit and _is_uncorrelated(previous_states, states)
            previous_states = states
            if stationary_count >= MIN_STATIONARY_COMPARISONS and is_ergodic:
                break

    return Dynamics(
        status="settled" if stationary_count >= MIN_STATIONARY_COMPARISONS else "unsettled",
        steps=step,
        forgets=is_ergodic,
        lyapunov=_estimate_lyapunov_exponent(block, states[:LYAPUNOV_CHAIN_COUNT], generator),
        rate=_estimate_decay_rate(distances),
        gaps=distances,
    )


def _compute_mean_distance(states: Tensor, coupled_states: Tensor) -> float:
    return float((states - coupled_states).norm(dim=1).mean())


def _has_diverged(states: Tensor) -> bool:
    magnitudes = states.abs().amax(1)
    # The negation also catches NaN.
    return not (magnitudes.max() < DIVERGENCE_THRESHOLD and magnitudes.median() < MEDIAN_DIVERGENCE_THRESHOLD)


def _compute_sliced_distance(first: Tensor, second: Tensor, directions: Tensor) -> float:
    """Compute the mean `W₁` between the projections of two equally large samples onto the columns of `directions`."""
    return float(((first @ directions).sort(0).values - (second @ directions).sort(0).values).abs().mean())


def _is_uncorrelated(earlier_states: Tensor, later_states: Tensor) -> bool:
    """Test whether the chains' states at two times have zero covariance.

    This detects chains that stay in separate basins, even if both initial distributions fill the basins equally.
    """
    earlier_offsets = earlier_states - earlier_states.mean(0)
    later_offsets = later_states - later_states.mean(0)
    covariance = (earlier_offsets * later_offsets).mean()
    standard_error = (earlier_offsets.square().mean() * later_offsets.square().mean() / len(earlier_states)).sqrt()
    return bool(covariance.abs() <= MAX_COVARIANCE_Z_SCORE * standard_error + COVARIANCE_TOLERANCE)


def _estimate_decay_rate(distances: list[float]) -> float:
    """Return the geometric mean ratio of consecutive `distances`, up to the first that is dominated by rounding."""
    unresolved_steps = (step for step in range(1, len(distances)) if distances[step] < MIN_RESOLVED_DISTANCE)
    last_step = next(unresolved_steps, len(distances) - 1)
    return (distances[last_step] / distances[0]) ** (1 / last_step)


def _estimate_lyapunov_exponent(block: Block, states: Tensor, generator: torch.Generator) -> float:
    """Estimate, in float64, the mean log growth of a small perturbation that is renormalized at every step."""
    block = copy.deepcopy(block).double()
    states = states.double()
    difference = sample_initial_states(block, len(states), generator).double()

    log_growths = []
    with evaluation_mode(block):
        for _ in range(LYAPUNOV_STEP_COUNT):
            noise = block.noise(len(states), generator)
            perturbation = LYAPUNOV_PERTURBATION_NORM * F.normalize(difference, dim=1, eps=1e-300)
            perturbed_states = block.step(states + perturbation, noise).state
            states = block.step(states, noise).state
            difference = perturbed_states - states
            growth_factors = difference.norm(dim=1) / LYAPUNOV_PERTURBATION_NORM
            log_growths.append(growth_factors.clamp(min=MIN_GROWTH_FACTOR).log().mean())
    return float(torch.stack(log_growths[LYAPUNOV_WARMUP_STEPS:]).mean())
