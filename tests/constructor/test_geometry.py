"""Words, sampling, nice sets, the lift, the membership search and distances to an attractor."""

import subprocess
import sys
from itertools import product

import numpy as np
import pytest
import torch
from scipy.spatial import cKDTree

from ifsgen.constructor import (
    AffineSystem,
    NoIndicatorError,
    base_set,
    collage_bound,
    contains,
    indicator,
    lift,
    nice_set,
    resolve,
    similarity_dimension,
)
from ifsgen.constructor.contraction import compute_collage_factor
from ifsgen.constructor.distances import Attractor
from ifsgen.errors import IfsgenError
from ifsgen.systems.affine import AffineMaps, run_chaos_game
from tests.helpers.fractal_images import transform_system


def create_1d_system(ratios, offsets, **options):
    return AffineSystem(np.reshape(ratios, (-1, 1, 1)), np.reshape(offsets, (-1, 1)), **options)


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor], ids=["arrays", "tensors"])
def test_word_equals_the_chaos_game_on_its_reversed_indices(convert):
    maps = resolve("fern").arrays
    point = np.array([[0.3, -0.7]])
    map_indices = np.array(list(product(range(4), repeat=3)))
    *_, expected = run_chaos_game(maps, point.repeat(len(map_indices), 0), map_indices.T[::-1])

    words = AffineMaps(*map(convert, maps)).compose_words(3)
    np.testing.assert_allclose(words.map_points(convert(point))[:, 0], expected, atol=1e-14)
    np.testing.assert_allclose(words.probabilities, maps.probabilities[map_indices].prod(1))


def test_contraction_constant_matches_the_closed_form():
    assert resolve("koch").arrays.compute_contraction_constant() == pytest.approx(1 / 3)
    # Each projection has norm 1, but a difference along one axis is preserved only by the projection onto that axis.
    projections = AffineMaps(np.array([np.diag([1, 0]), np.diag([0, 1])]), np.zeros((2, 2)), np.array([0.64, 0.36]))
    assert projections.compute_contraction_constant() == pytest.approx(0.8)


def compute_invariant_moments(system):
    """Solve the linear equations for the mean and the coordinate variances of the invariant measure."""
    linear, offset, probabilities = system.arrays
    dimension = system.dimension
    mean = np.linalg.solve(np.eye(dimension) - np.tensordot(probabilities, linear, 1), probabilities @ offset)

    shifts = linear @ mean + offset - mean
    shift_covariance = (probabilities * shifts.T) @ shifts
    operator = sum(weight * np.kron(matrix, matrix) for weight, matrix in zip(probabilities, linear, strict=True))
    covariance = np.linalg.solve(np.eye(dimension**2) - operator, shift_covariance.ravel())
    return mean, covariance.reshape(dimension, dimension).diagonal()


@pytest.mark.parametrize(
    "system",
    [resolve("fern"), resolve("menger"), create_1d_system([1.1, 0.2], [0, 1], probabilities=[1, 1])],
    ids=["singular", "3-D", "contracts on average"],
)
def test_samples_are_independent_and_have_the_invariant_moments(system):
    mean, variance = compute_invariant_moments(system)
    samples = system.sample(40_000, seed=3)
    assert (np.abs(samples.mean(0) - mean) < 4 * np.sqrt(variance / len(samples))).all()
    np.testing.assert_allclose(samples.var(0), variance, rtol=0.08)
    assert abs(np.corrcoef(samples[1:, 0], samples[:-1, 0])[0, 1]) < 0.02
    assert np.array_equal(system.sample(9, seed=3), system.sample(9, seed=3))


def test_sampling_rejects_an_expanding_system():
    with pytest.raises(IfsgenError, match=r"does not contract on average.*map 2"):
        create_1d_system([0.9, 2], [0, 1]).sample(10)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[[0.5]]], [[0, 0]]), "shape"),
        (([[[np.nan]]], [[0]]), "finite"),
        (([[["a"]]], [[0]]), "real numbers"),
        (([[[0.5]], [[0.5]]], [[0], [1]], [1, -1]), "map 2 has probability -1"),
        ((np.zeros((5000, 1, 1)), np.zeros((5000, 1))), "number of maps"),
    ],
)
def test_affine_system_rejects_invalid_arrays(arguments, message):
    with pytest.raises(IfsgenError, match=message):
        AffineSystem(*arguments)


def test_sampling_does_not_import_matplotlib():
    code = "import sys, ifsgen.constructor as c; c.resolve('fern').sample(9); sys.exit('matplotlib' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("name", "kind", "face_count", "dimension"),
    [
        ("cantor", "totally disconnected", 2, np.log(2) / np.log(3)),
        ("cantor_dust", "totally disconnected", 4, np.log(4) / np.log(3)),
        ("sierpinski", "just touching", 3, np.log(3) / np.log(2)),
        ("sierpinski_carpet", "just touching", 4, np.log(8) / np.log(3)),
        ("koch", "just touching", 3, np.log(4) / np.log(3)),
        ("menger", "just touching", 6, np.log(20) / np.log(3)),
    ],
)
def test_classical_fractals_have_their_known_nice_sets_and_dimensions(name, kind, face_count, dimension):
    result = nice_set(name)
    assert result.kind == kind
    assert [part.face_count for part in result.parts] == [face_count]
    assert similarity_dimension(resolve(name)) == pytest.approx(dimension)


@pytest.mark.parametrize(
    ("system", "message"),
    [
        ("fern", "map 1 of fern is singular"),
        ("dragon", "no nice set was found.*maps 1 and 2 overlap.*lift=true"),
        (create_1d_system([0.7, 0.7], [0, 0.3]), "has no nice set.*1.4 times the volume"),
        (create_1d_system([0.1, 1.1], [0, 1]), "map 2 .* does not contract"),
        (create_1d_system([0.3, 0.3], [1e12, 1e12 + 1]), "float64 cannot resolve"),
        (AffineSystem([np.eye(7) / 2], np.zeros((1, 7))), "at most 6"),
    ],
)
def test_no_indicator_error_names_the_cause(system, message):
    with pytest.raises(NoIndicatorError, match=message):
        indicator(system, 2)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([[0, 0.9]], "map 2 takes part 1 outside"),
        ([[-1, 2.5]], "cells of maps 1 and 2 overlap"),
        ([[0, 0.1], [0.15, 1]], "map 1 takes part 2 outside"),  # the cell's endpoints are inside, but it spans the gap
        ([[0, 1], [2, 2]], "part 2 .* flat"),
    ],
)
def test_invalid_nice_set_is_rejected(parts, message):
    with pytest.raises(IfsgenError, match=message):
        nice_set(create_1d_system([1 / 3, 1 / 3], [0, 2 / 3], nice_set=parts))


def test_cell_may_straddle_two_parts():
    assert nice_set(create_1d_system([1 / 3, 1 / 3], [0, 2 / 3], nice_set=[[0, 0.2], [0.2, 1]])).overlap < 0


def test_collinear_attractor_has_an_indicator():
    phi = indicator(AffineSystem([np.eye(2) / 3] * 2, [[0, 0], [2 / 3, 2 / 3]]), 5)
    assert (phi([[0.25, 0.25], [0.5, 0.5], [0.25, 0.3]]) >= 0).tolist() == [True, False, False]


def test_composing_a_map_with_a_symmetry_preserves_the_sign_of_the_network():
    original = resolve("sierpinski")
    rotation = np.array([[-1, -(3**0.5)], [3**0.5, -1]]) / 2  # by 120°
    center = np.array([1 / 2, 3**0.5 / 6])
    rotated = AffineSystem(
        [rotation / 2, *original.linear[1:]], [(center - rotation @ center) / 2, *original.offset[1:]]
    )

    points = np.random.default_rng(0).random((2000, 2))
    assert torch.equal(indicator(rotated, 4)(points) >= 0, indicator(original, 4)(points) >= 0)


def test_both_suggested_remedies_work_for_slightly_overlapping_maps():
    original = resolve("sierpinski")
    noise = 1e-4 * np.random.default_rng(0).normal(size=(3, 2, 2))
    learned = AffineSystem(original.linear * 1.002 + noise, original.offset)
    with pytest.raises(NoIndicatorError, match=r"lift=true.*delta=") as error:
        indicator(learned, 4)

    suggested_delta = float(str(error.value).split("delta=")[1].split()[0])
    phi = indicator(learned, 4, delta=suggested_delta)
    assert not phi.facts["exact"]
    assert (phi(learned.sample(2000)) >= 0).double().mean() > 0.97

    lifted = lift(learned)
    assert (indicator(lifted, 4)(lifted.sample(2000)) >= 0).all()


def test_membership_search_and_lifted_network_agree_with_enumeration():
    system = create_1d_system([0.4, 0.3, -0.2], [0, 0.2, 1])
    k = 4
    endpoints = base_set(system)[0].vertices[:, 0]
    points = np.random.default_rng(0).uniform(-0.5, 1.5, 2000)
    lifted_phi = indicator(lift(system), k)

    is_in_cell = np.zeros(len(points), bool)
    is_accepted = np.zeros(len(points), bool)
    for word in product(range(3), repeat=k):
        cell = endpoints
        height = 0.5
        for map_index in word:
            cell = system.linear[map_index, 0] * cell + system.offset[map_index]
            height = height / 12 + (map_index + 1) / 4
        is_in_cell |= (cell.min() <= points) & (points <= cell.max())
        is_accepted |= lifted_phi(np.c_[points, np.full(len(points), height)]).numpy() >= 0

    assert 0 < is_in_cell.mean() < 1
    assert np.array_equal(contains(system, points, k), is_in_cell)
    assert np.array_equal(is_accepted, is_in_cell)


def test_collage_bound_matches_the_closed_form():
    # For K = {0, 1}, H K adds 1/3 and 2/3, so the bound is (1/3) / (1 − 1/3).
    assert collage_bound("cantor", [0, 1]) == pytest.approx(1 / 2)


def test_collage_bound_exceeds_the_measured_distance():
    points = np.random.default_rng(0).random((200, 2))
    distances, _ = cKDTree(resolve("koch").sample(20_000)).query(points)
    assert collage_bound("koch", points) >= distances.max()


def test_collage_bound_rejects_a_map_that_does_not_contract():
    with pytest.raises(IfsgenError, match="map 2 has norm 1"):
        collage_bound(create_1d_system([0.5, 1], [0, 1]), [0])


def test_collage_factor_bounds_the_sum_of_norms_along_every_word():
    system = transform_system(resolve("dragon"), (8, 1))
    norm_sums = np.ones(1)
    for length in range(1, 13):
        norm_sums = norm_sums.repeat(2) + np.linalg.norm(system.words(length).linear, 2, axis=(1, 2))
    assert norm_sums.max() <= compute_collage_factor(system) <= 1.5 * norm_sums.max()


def test_nilpotent_maps_with_an_expanding_product_have_no_collage_factor():
    assert compute_collage_factor(AffineSystem([[[0, 2], [0, 0]], [[0, 0], [2, 0]]], np.eye(2))) is None


def test_distances_to_the_menger_sponge_match_the_closed_form():
    sponge = Attractor(resolve("menger"))
    assert sponge.diameter == pytest.approx(3**0.5)

    # The center is nearest to the edges of the removed middle cube. The other points are near an edge and on one.
    points = np.array([[0.5, 0.5, 0.5], [0.4, -0.003, -0.004], [0.123, 0, 0]])
    np.testing.assert_allclose(sponge.estimate_distances(points, 1e-5), [2**0.5 / 6, 0.005, 0], rtol=0.011, atol=2e-5)
    max_distance, _ = sponge.find_farthest_point(np.zeros((1, 3)), 1e-5)
    assert max_distance == pytest.approx(3**0.5, rel=0.011)
