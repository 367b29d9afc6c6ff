"""Operations on packed systems, the contraction constraints, and the time budget."""

import numpy as np
import pytest

from ifsgen.inverse import AffineMaps
from ifsgen.inverse.budget import TimeBudget
from ifsgen.inverse.constraints import ContractionConstraints
from ifsgen.inverse.packing import expand_to_map_count
from tests.helpers.affine_maps import FERN, make_similarity_maps, sample_attractor
from tests.helpers.clock import install_fake_clock

# The attractor is the Cantor dust, but each map swaps the axes and keeps the length along one of them.
AXIS_SWAPPING_MAPS = AffineMaps(np.array([[[0, 1 / 3], [1, 0]]] * 2), np.array([[0, 0], [2 / 3, 0]]), np.full(2, 0.5))


def compute_invariant_mean(maps):
    mean_linear = np.einsum("j,jik->ik", maps.probabilities, maps.linear)
    return np.linalg.solve(np.eye(2) - mean_linear, maps.probabilities @ maps.offset)


def test_a_slow_system_gets_a_longer_burn_in():
    # From 0, t steps of x ↦ 0.99 x + 0.01 reach 1 − 0.99ᵗ.
    assert sample_attractor(make_similarity_maps(0.99, [[0.01]]), 10) == pytest.approx(1, abs=0.002)


@pytest.mark.parametrize("map_count", [4, 5, 7, 11])
def test_expanding_to_more_maps_keeps_the_invariant_mean(map_count):
    expanded = expand_to_map_count(FERN, map_count)
    assert len(expanded.offset) == map_count
    assert compute_invariant_mean(expanded) == pytest.approx(compute_invariant_mean(FERN))


def test_the_target_is_met_by_changing_only_the_probabilities_if_possible():
    reweighted = ContractionConstraints(0.7).enforce_on_maps(FERN, max_map_count=32)
    assert reweighted.compute_contraction_constant() <= 0.7
    assert np.array_equal(reweighted.linear, FERN.linear)
    assert np.array_equal(reweighted.offset, FERN.offset)


def test_the_target_is_met_by_words_if_no_single_map_contracts():
    words = ContractionConstraints(0.9).enforce_on_maps(AXIS_SWAPPING_MAPS, max_map_count=32)
    assert words.linear == pytest.approx(np.tile(np.eye(2) / 3, (4, 1, 1)))


def test_the_target_is_met_by_scaling_if_there_would_be_too_many_words():
    scaled = ContractionConstraints(0.9).enforce_on_maps(AXIS_SWAPPING_MAPS, max_map_count=2)
    assert scaled.compute_contraction_constant() <= 0.9


def test_a_nominal_budget_counts_the_charges_of_its_children_and_ignores_the_clock(monkeypatch):
    install_fake_clock(monkeypatch, tick_seconds=100)
    budget = TimeBudget(None, nominal_seconds=10)
    budget.charge(2)
    child = budget.create_child(0.5)
    child.charge(1)
    assert child.remaining_seconds == 3
    assert budget.remaining_seconds == 7


def test_a_wall_clock_budget_ignores_charges(monkeypatch):
    install_fake_clock(monkeypatch, tick_seconds=1)
    budget = TimeBudget(10, nominal_seconds=5)
    budget.charge(100)
    assert budget.remaining_seconds == 9
