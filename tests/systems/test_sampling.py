"""Sampling and the estimates from pilot chains, against closed forms."""

import math

import numpy as np
import pytest
import torch

from ifsgen import systems
from ifsgen.systems.contexts import Contexts
from ifsgen.systems.dynamics import estimate_dynamics
from ifsgen.systems.sampling import compute_burn_in, iter_sample_chunks, sample_final_step
from ifsgen.systems.words import compose_steps
from tests.helpers.affine_blocks import make_affine_block


def compute_invariant_moments(linear, offset, probabilities):
    """Solve the fixed-point equations for the mean and the covariance of a planar affine system."""
    mean = np.linalg.solve(np.eye(2) - np.einsum("k,kij->ij", probabilities, linear), probabilities @ offset)
    displacements = linear @ mean + offset - mean
    displacement_covariance = np.einsum("k,ki,kj->ij", probabilities, displacements, displacements)
    operator = sum(weight * np.kron(matrix, matrix) for weight, matrix in zip(probabilities, linear, strict=True))
    covariance = np.linalg.solve(np.eye(4) - operator, displacement_covariance.ravel()).reshape(2, 2)
    return mean, covariance


def test_sampling_by_words_has_the_moments_of_the_invariant_distribution(generator):
    block = systems.MixtureOfExperts(2, systems.MlpExperts(2, 3, hidden_dim=0))
    linear = 0.3 * torch.randn(3, 2, 2)
    offset = torch.randn(3, 2)
    probabilities = torch.tensor([0.6, 0.3, 0.1])
    block.experts.set_affine_maps(linear, offset)
    block.set_probabilities(probabilities)
    assert compose_steps(block, 40).step_count > 1
    assert compose_steps(block, 2).step_count == 2

    samples = torch.cat(list(iter_sample_chunks(block, 200_000, 40, generator))).double().numpy()

    mean, covariance = compute_invariant_moments(*(part.double().numpy() for part in (linear, offset, probabilities)))
    np.testing.assert_allclose(samples.mean(0), mean, atol=0.015)
    np.testing.assert_allclose(np.cov(samples.T), covariance, atol=0.03)


def test_burn_in_reaches_the_tolerance_without_excess_steps(generator):
    block = make_affine_block([[[0.8]]], [[1.0]])
    fixed_point = 5

    step_count = compute_burn_in(block, block.certificate(), 1e-3, generator)

    states = sample_final_step(block, 5000, step_count, generator).state
    assert 0.5e-3 < (states - fixed_point).square().mean().sqrt() <= 1.01e-3


def test_pilot_chains_estimate_the_lyapunov_exponent_and_the_decay_rate(generator):
    dynamics = estimate_dynamics(make_affine_block([[[1.2]], [[0.3]]], [[1.0], [-1.0]]), generator)

    assert dynamics.status == "settled"
    assert dynamics.forgets
    assert dynamics.lyapunov == pytest.approx(math.log(1.2 * 0.3) / 2, abs=0.04)
    assert 0.55 < dynamics.rate < 0.8  # The mean slope is 0.75.


@pytest.mark.parametrize(
    ("slope", "offset", "expected_status"),
    [(1.5, 0.0, "diverged"), (1.0, 0.1, "unsettled"), (1.0, 0.0, "settled")],
    ids=["expansion", "translation", "identity"],
)
def test_pilot_chains_classify_maps_that_do_not_contract(slope, offset, expected_status, generator):
    dynamics = estimate_dynamics(make_affine_block([[[slope]]], [[offset]]), generator)

    assert dynamics.status == expected_status
    assert not dynamics.forgets


def test_pilot_chains_detect_two_basins_that_both_initial_distributions_fill_equally(generator):
    class TwoFixedPoints(systems.Block):
        def noise(self, n, generator):
            return None

        def step(self, x, noise):
            return systems.Step(torch.where(x.abs() == 1, x, (1000 * x).sin().sign()), None, torch.zeros(len(x)))

    dynamics = estimate_dynamics(TwoFixedPoints(1), generator)

    assert dynamics.status == "settled"
    assert not dynamics.forgets


def test_pilot_chains_support_a_context_length_that_gives_an_odd_chain_count(generator):
    block = systems.NoiseInjection(5, codebook_size=0, autoregressive_coefficient=0.5)

    dynamics = estimate_dynamics(block, generator, Contexts(point_dim=1, state_dim=5))

    assert dynamics.status == "settled"
    assert dynamics.lyapunov == pytest.approx(math.log(0.5), abs=1e-4)
