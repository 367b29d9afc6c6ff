"""Sampling from the attractor: Markov chains that start from Gaussian noise, and the length of their burn-in."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ifsgen.errors import IfsgenError
from ifsgen.runtime.devices import get_chunk_size
from ifsgen.systems.block import Block, Step, evaluation_mode
from ifsgen.systems.certificate import Certificate, count_decay_steps, get_constant
from ifsgen.systems.contexts import Contexts
from ifsgen.systems.words import compose_steps

# The number of pilot chains: chains that are run only to estimate the burn-in.
PILOT_CHAIN_COUNT = 2048
# A longer burn-in is refused, because sampling would appear to hang.
MAX_BURN_IN = 10**6
# A chain with a coordinate of this magnitude has diverged. Whitened data has unit scale.
DIVERGENCE_THRESHOLD = 1e10

# The number of state coordinates in a chunk of chains, so that a step's tensors fit in the CPU cache.
CHUNK_ELEMENT_COUNT = 2**19
MIN_CHAINS_PER_CHUNK = 256
MAX_CHAINS_PER_CHUNK = 2**16

# Low-dimensional attractors can have very fine structure, so their chains run to the precision of float32.
MAX_LOW_DIMENSION = 3
LOW_DIMENSION_TOLERANCE = 1e-6
HIGH_DIMENSION_TOLERANCE = 1e-3


def get_default_tolerance(block: Block) -> float:
    """Return the default `tolerance` of `compute_burn_in` for the dimension of `block`."""
    return LOW_DIMENSION_TOLERANCE if block.dim <= MAX_LOW_DIMENSION else HIGH_DIMENSION_TOLERANCE


def sample_initial_states(block: Block, chain_count: int, generator: torch.Generator) -> Tensor:
    """Sample standard Gaussian states, of shape `(chain_count, block.dim)`."""
    return torch.randn(chain_count, block.dim, generator=generator, device=generator.device)


def advance_chains(block: Block, states: Tensor, step_count: int, generator: torch.Generator) -> Tensor:
    """Apply `step_count` steps of `block`, in evaluation mode, to `states` of shape `(chain_count, block.dim)`."""
    if step_count <= 0:
        return states

    # A step reads only the coordinates of the core, so only the last step has to compute the others.
    core = block.get_core()
    with evaluation_mode(block):
        for _ in range(step_count - 1):
            states = core(states if core is block else states[:, : core.dim], generator).state
        return block(states, generator).state


def compute_burn_in(block: Block, certificate: Certificate, tolerance: float, generator: torch.Generator) -> int:
    """Count the steps that bring chains within the Wasserstein distance `tolerance · √dim` of the attractor.

    The result is proved if a ball confines the chains. Otherwise it is the minimum `t` for which
    `cᵗ W(ν, T*ν) / (1 − c)` is below that distance, where `c` is the contraction constant and `ν` is the standard
    Gaussian. `W(ν, T*ν)` is then estimated by the root mean square length of one step of pilot chains.

    Args:
        block: The system.
        certificate: A certificate of `block` that has a constant.
        tolerance: The distance per coordinate.
        generator: The source of randomness for the pilot chains.

    Raises:
        IfsgenError: If the result exceeds `MAX_BURN_IN`.
    """
    constant = get_constant(certificate)
    distance = tolerance * block.dim**0.5

    step_count = certificate.count_steps_to_distance(distance)
    if step_count is None:
        states = sample_initial_states(block, PILOT_CHAIN_COUNT, generator)
        step_length = float((advance_chains(block, states, 1, generator) - states).square().sum(1).mean().sqrt())
        step_count = max(1, count_decay_steps(step_length / (1 - constant) / distance, constant))

    if step_count > MAX_BURN_IN:
        raise IfsgenError(
            f"a contraction constant of {constant} needs {step_count:,} steps of burn-in for tolerance={tolerance:g}; "
            "increase tolerance, or set steps."
        )
    return step_count


def sample_final_step(block: Block, chain_count: int, step_count: int, generator: torch.Generator) -> Step:
    """Run `chain_count` chains from noise for `step_count` steps, and return the last step with its branches."""
    with evaluation_mode(block):
        states = advance_chains(block, sample_initial_states(block, chain_count, generator), step_count - 1, generator)
        return block(states, generator)


def iter_sample_chunks(
    block: Block,
    chain_count: int,
    step_count: int,
    generator: torch.Generator,
    contexts: Contexts | None = None,
    final_block: Block | None = None,
) -> Iterator[Tensor]:
    """Run independent chains from noise, and yield their final states in chunks of shape `(chunk_size, block.dim)`.

    Args:
        block: The system.
        chain_count: The total number of states to yield.
        step_count: The length of each chain.
        generator: The source of randomness, which also determines the device.
        contexts: The layout of points in a state. Chunks are smaller if a state holds several points.
        final_block: A block that takes the last step instead of `block`, such as a copy restricted to one label.

    Raises:
        IfsgenError: If a chain diverges.
    """
    state_dim = block.dim if final_block is None else final_block.dim
    if final_block is not None:
        block = block.get_core()
        step_count -= 1

    stride_block, stride = compose_steps(block, step_count)
    stride_count, remainder = divmod(step_count, stride)
    remainder_block = compose_steps(block, remainder).block

    points_per_state = 1 if contexts is None else contexts.points_per_state
    cpu_chunk_size = CHUNK_ELEMENT_COUNT // state_dim // points_per_state
    chunk_size = get_chunk_size(max(MIN_CHAINS_PER_CHUNK, min(MAX_CHAINS_PER_CHUNK, cpu_chunk_size)), generator.device)

    for start in range(0, chain_count, chunk_size):
        states = sample_initial_states(block, min(chunk_size, chain_count - start), generator)
        states = advance_chains(stride_block, states, stride_count, generator)
        if remainder:
            states = advance_chains(remainder_block, states, 1, generator)
        if final_block is not None:
            states = advance_chains(final_block, states, 1, generator)

        if not states.abs().max() < DIVERGENCE_THRESHOLD:  # The negation also catches NaN.
            raise IfsgenError(
                "the chains diverge, so there are no samples; train a certifiable model, or lower contraction.target."
            )
        yield states
