"""The autocorrelation of the latent state, against closed forms."""

import pytest
import torch

from ifsgen.evaluation.metrics.autocorrelation import estimate_autocorrelation
from ifsgen.systems import Cascade, NoiseInjection
from ifsgen.systems.contexts import Contexts
from tests.helpers.affine_blocks import make_affine_block

BURN_IN = 32
LAGS = [1, 2, 4, 8, 16, 32]
TOLERANCE = 0.04  # The sampling error is about 0.015.


def estimate(block, generator, burn_in=BURN_IN):
    return estimate_autocorrelation(block, Contexts(block.dim, block.dim), burn_in, generator)


def approximate_geometric_decay(decay_rate):
    return pytest.approx([decay_rate**lag for lag in LAGS], abs=TOLERANCE)


@pytest.mark.parametrize(("dim", "coefficient"), [(1, 0.8), (1, -0.8), (3, 0.1), (64, 0.6)])
def test_ar1_process_gives_the_powers_of_its_coefficient(generator, dim, coefficient):
    assert estimate(NoiseInjection(dim, 0, coefficient), generator) == approximate_geometric_decay(abs(coefficient))


def test_ar1_process_with_a_quarter_turn_keeps_its_autocorrelation(generator):
    quarter_turn = make_affine_block([[[0.0, -1.0], [1.0, 0.0]]], [[0.0, 0.0]])
    block = Cascade([NoiseInjection(2, 0, 0.8), quarter_turn])

    assert estimate(block, generator) == approximate_geometric_decay(0.8)


def test_sierpinski_maps_give_the_powers_of_one_half(generator):
    block = make_affine_block(0.5 * torch.eye(2).expand(3, 2, 2), [[0.0, 0.0], [2.0, 0.0], [1.0, 2.0]])

    assert estimate(block, generator) == approximate_geometric_decay(0.5)


def test_heighway_dragon_gives_the_powers_of_one_half(generator):
    # The mean of the two matrices is half a quarter turn, whose trace is 0.
    block = make_affine_block([[[0.5, -0.5], [0.5, 0.5]], [[-0.5, -0.5], [0.5, -0.5]]], [[0.0, 0.0], [1.0, 0.0]])

    assert estimate(block, generator) == approximate_geometric_decay(0.5)


@pytest.mark.parametrize(("dim", "points_per_state"), [(200, 1), (600, 8)])
def test_independent_states_have_no_bias_in_high_dimension(generator, dim, points_per_state):
    contexts = Contexts(dim // points_per_state, dim)
    autocorrelation = estimate_autocorrelation(NoiseInjection(dim, 0, 0.0), contexts, 1, generator)

    assert len(autocorrelation) == 3
    assert max(autocorrelation) < 0.1  # The sample covariances give √(dim / chain_count): 0.22 and 0.73.


def test_single_point_has_no_autocorrelation(generator):
    assert estimate(make_affine_block([[[0.5]]], [[1.0]]), generator, burn_in=12) is None
