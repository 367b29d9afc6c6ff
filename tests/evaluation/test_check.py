"""The check of samples against a known system."""

import json

import numpy as np
import pytest

from ifsgen.constructor import AffineSystem, resolve
from ifsgen.errors import IfsgenError
from ifsgen.evaluation.check import check

CANTOR = resolve("cantor")
SIERPINSKI = resolve("sierpinski")
FERN = resolve("fern")


@pytest.mark.parametrize("name", ["cantor", "sierpinski", "koch"])
def test_true_samples_pass(name):
    system = resolve(name)
    result = check(system.sample(20_000, 1), system)
    stored = json.loads(json.dumps(result.to_json(), allow_nan=False))

    assert stored["passed"]
    assert stored["accepted"]["4"] > 0.999
    assert stored["covered"] == {"1": 1, "2": 1, "3": 1, "4": 1}
    assert stored["diameter"] == pytest.approx(1)
    assert stored["tolerance"] == pytest.approx(0.01)
    assert stored["hausdorff"] < stored["tolerance"]
    assert result.box_dimension == pytest.approx(result.similarity_dimension, abs=0.06)


def test_results_on_cantor_set_match_closed_forms():
    result = check(np.array([0.05, 0.15, 0.5, 0.7]), CANTOR, k=2, tolerance=0.1)

    assert result.accepted == {1: 0.75, 2: 0.5}
    assert result.covered == {1: 1, 2: 0.5}
    assert result.is_rejected.tolist() == [False, True, True, False]
    assert result.within_tolerance == 0.75
    assert result.to_attractor == pytest.approx(1 / 6, rel=0.011)
    assert result.hausdorff == pytest.approx(0.3, rel=0.011)


def test_sparse_true_samples_lie_on_the_attractor_and_pass_despite_their_gaps():
    sponge = resolve("menger")
    result = check(sponge.sample(2000, 1), sponge)

    assert result.passed
    assert result.to_attractor < 0.001 * result.diameter < result.tolerance < result.to_samples


@pytest.mark.parametrize("system", [SIERPINSKI, FERN], ids=["network", "distance"])
def test_wrong_collapsed_and_partial_samples_fail(system):
    true_samples = system.sample(3000, 1)

    wrong = check(resolve("koch").sample(3000), system)
    assert not wrong.passed
    assert "from one sample to the attractor" in wrong.verdict

    collapsed = check(np.repeat(true_samples[:1], 3000, 0), system)
    assert not collapsed.passed
    assert not collapsed.is_rejected.any()
    assert collapsed.box_dimension == 0

    heights = true_samples[:, 1]
    assert not check(true_samples[heights < np.quantile(heights, 0.9)], system).passed


@pytest.mark.parametrize(
    ("system", "reason"),
    [
        (FERN, "map 1 of fern is singular"),
        (resolve("dragon"), "maps 1 and 2 overlap"),
        (AffineSystem([[[1.1]], [[0.2]]], [[0], [1]], [1, 1]), "map 1 of system does not contract"),
    ],
)
def test_systems_without_a_network_are_checked_by_distance(system, reason):
    result = check(system.sample(5000, 1), system)

    assert result.passed
    assert result.accepted == {}
    assert reason in result.verdict


def test_too_few_samples_are_inconclusive():
    result = check(SIERPINSKI.sample(5), SIERPINSKI)

    assert not result.passed
    assert "inconclusive" in result.verdict
    assert result.box_dimension is None


def test_alignment_does_not_hide_an_error_of_a_few_pixels():
    linear = SIERPINSKI.linear * np.array([0.98, 1, 1])[:, None, None]
    distorted = AffineSystem(linear, 500 * SIERPINSKI.offset)
    result = check(distorted.sample(20_000), SIERPINSKI, align=True, pixels=True)

    assert result.tolerance == pytest.approx(3 / 500, rel=0.02)
    assert not result.passed
    assert "strictly" in result.verdict


@pytest.mark.parametrize(
    ("samples", "system", "options", "message"),
    [
        (np.zeros((9, 2)), CANTOR, {}, "1-dimensional"),
        (np.zeros((0, 1)), CANTOR, {}, "at least one row"),
        (np.full((9, 1), np.inf), CANTOR, {}, "finite"),
        (np.zeros((9, 1)), CANTOR, {"k": 40}, "exceeds the precision of float64"),
        (np.zeros((9, 1)), CANTOR, {"tolerance": -1}, "tolerance is -1"),
        (np.zeros((9, 2)), FERN, {"k": 40}, "k=40 would enumerate more than 500,000 cells; use k ≤"),
    ],
)
def test_invalid_arguments_are_rejected(samples, system, options, message):
    with pytest.raises(IfsgenError, match=message):
        check(samples, system, **options)
