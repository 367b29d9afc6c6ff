"""The scores after each number of steps, and the criterion for a nearly memoryless model."""

import pytest
import torch

from ifsgen.evaluation.metrics.recursion import evaluate_recursion
from ifsgen.systems import Cascade, NoiseInjection
from ifsgen.systems.sampling import sample_final_step
from tests.helpers.affine_blocks import make_affine_block


def test_chain_that_starts_far_from_the_data_needs_several_steps(generator):
    train, held_out = 5 + torch.rand(2, 500, 1)
    block = make_affine_block([[[0.5]], [[0.5]]], [[2.5], [3.0]])  # Its invariant measure is uniform on [5, 6].
    result = evaluate_recursion(block, train, held_out, 20, generator)

    assert [scores.steps for scores in result.by_steps] == [1, 2, 4, 8, 16, 20]
    assert result.steps_needed in (8, 16)
    assert result.by_steps[0].precision < 0.05
    assert result.by_steps[-1].precision > 0.9
    assert result.memory is None
    assert not result.nearly_memoryless


def evaluate_on_own_samples(block, generator):
    train, held_out = sample_final_step(block, 1000, 20, generator).state.chunk(2)
    return evaluate_recursion(block, train, held_out, 20, generator)


def test_model_without_noise_layer_is_memoryless_if_its_maps_ignore_the_state(generator):
    block = make_affine_block(torch.full((5000, 1, 1), 0.01), torch.linspace(-1, 1, 5000)[:, None])
    result = evaluate_on_own_samples(block, generator)

    assert result.memory is None
    assert result.nearly_memoryless


def test_small_coefficient_is_not_memoryless_if_a_later_layer_amplifies_the_state(generator):
    block = Cascade([NoiseInjection(1, 0, 0.1), make_affine_block([[[6.0]]], [[0.0]])])
    result = evaluate_on_own_samples(block, generator)

    assert result.memory == pytest.approx(0.1)
    assert result.autocorrelation[0] == pytest.approx(0.6, abs=0.04)
    assert not result.nearly_memoryless


def test_fractal_without_autocorrelation_is_not_memoryless(generator):
    block = make_affine_block([[[1 / 3]], [[-1 / 3]]], [[0.0], [1.0]])  # The Cantor set, with one map reflected.
    result = evaluate_on_own_samples(block, generator)

    assert max(result.autocorrelation) < 0.05
    assert not result.nearly_memoryless
