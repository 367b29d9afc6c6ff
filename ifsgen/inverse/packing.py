"""Affine systems packed into arrays, so that one NumPy call can update a whole batch of them.

A *packed system*, called `system` throughout this package, is an array of shape `(map_count, dim * (dim + 1) + 1)`.
Row `j` holds the entries of the matrix `[A_j | b_j]` in row-major order, followed by the probability `p_j`. Leading
axes make a batch, called `systems`. The name `maps` always refers to the unpacked form, `AffineMaps`.
"""

import math

import numpy as np
from numpy.typing import NDArray

from ifsgen.systems.affine import AffineMaps, run_chaos_game

type FloatArray = NDArray[np.float64]

CHAIN_COUNT = 256  # chaos-game chains that run in parallel
# This many steps reduce the error of the starting point by 0.9⁶⁴ ≈ 0.001 at the reference contraction constant.
MIN_BURN_IN_STEPS = 64
REFERENCE_CONSTANT = 0.9
# A system with a larger constant gets as many steps as give the same reduction, up to these limits.
MAX_BURN_IN_STEPS = 1024
MAX_BURN_IN_CONSTANT = 0.999


def pack_maps(maps: AffineMaps) -> FloatArray:
    """Return `maps` as a new packed system. Leading batch axes are kept, and a single map gives a single row."""
    matrices = np.concatenate([maps.linear, maps.offset[..., None]], axis=-1)
    entries = matrices.reshape(*matrices.shape[:-2], math.prod(matrices.shape[-2:]))
    return np.concatenate([entries, maps.probabilities[..., None]], axis=-1, dtype=np.float64)


def unpack_maps(systems: FloatArray) -> AffineMaps:
    """Return the parts of `systems` as views: writing to them modifies `systems`."""
    matrices = get_affine_matrices(systems)
    return AffineMaps(matrices[..., :-1], matrices[..., -1], get_probabilities(systems))


def get_affine_matrices(systems: FloatArray) -> FloatArray:
    """Return a view of the matrices `[A_j | b_j]`, of shape `(..., map_count, dim, dim + 1)`."""
    dim = math.isqrt(systems.shape[-1] - 1)
    return systems[..., :-1].reshape(*systems.shape[:-1], dim, dim + 1)


def get_probabilities(systems: FloatArray) -> FloatArray:
    """Return a view of the probabilities `p_j`, of shape `(..., map_count)`."""
    return systems[..., -1]


def replace_map(system: FloatArray, index: int | np.integer, replacements: AffineMaps) -> FloatArray:
    """Return a new system without the map at `index`, and with `replacements` appended."""
    return np.concatenate([np.delete(system, index, 0), pack_maps(replacements)])


def expand_to_map_count(maps: AffineMaps, map_count: int) -> AffineMaps:
    """Return a system of `map_count` maps that has the same attractor and invariant measure as `maps`.

    The most probable map `f` is replaced by its compositions `f ∘ f_j` with all original maps, repeatedly. When that
    would exceed `map_count`, it is replaced by two duplicates of half its probability. `map_count` must be at least the
    number of `maps`.
    """
    original_count = len(maps.offset)
    system = pack_maps(maps)
    while len(system) < map_count:
        index = get_probabilities(system).argmax()
        linear, offset, probability = unpack_maps(system[index])
        if original_count > 1 and len(system) - 1 + original_count <= map_count:
            replacements = AffineMaps(
                linear @ maps.linear, maps.offset @ linear.T + offset, probability * maps.probabilities
            )
        else:
            replacements = AffineMaps(
                np.array([linear, linear]), np.array([offset, offset]), np.full(2, probability / 2)
            )
        system = replace_map(system, index, replacements)
    return unpack_maps(system)


def sample_attractor(system: FloatArray, sample_count: int, rng: np.random.Generator) -> FloatArray:
    """Sample the invariant measure of one packed system by the chaos game, with shape `(sample_count, dim)`."""
    maps = unpack_maps(system)
    constant = np.clip(maps.compute_contraction_constant(), REFERENCE_CONSTANT, MAX_BURN_IN_CONSTANT)
    required_steps = math.ceil(MIN_BURN_IN_STEPS * math.log(REFERENCE_CONSTANT) / math.log(constant))
    burn_in_steps = min(MAX_BURN_IN_STEPS, required_steps)
    recorded_steps = math.ceil(sample_count / CHAIN_COUNT)

    # The steps beyond MIN_BURN_IN_STEPS are drawn last but applied first. With equal seeds, systems with different
    # burn-ins then take their last steps with the same random numbers, which makes their samples comparable.
    choices = rng.choice(len(system), (MIN_BURN_IN_STEPS + recorded_steps, CHAIN_COUNT), p=maps.probabilities)
    extra_choices = rng.choice(len(system), (burn_in_steps - MIN_BURN_IN_STEPS, CHAIN_COUNT), p=maps.probabilities)

    initial_states = np.zeros((CHAIN_COUNT, maps.offset.shape[-1]))
    states = list(run_chaos_game(maps, initial_states, [*extra_choices, *choices]))
    return np.concatenate(states[burn_in_steps:])[:sample_count]
