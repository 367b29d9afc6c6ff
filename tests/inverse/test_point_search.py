"""Recovery of affine systems from samples. Each search runs for a fixed amount of work or on a fake clock."""

import numpy as np
import pytest
from scipy.spatial import KDTree

import ifsgen
from ifsgen.constructor import resolve
from ifsgen.errors import IfsgenError
from ifsgen.inverse import AffineMaps, fit_maps_to_points, refine_maps
from ifsgen.inverse.constraints import ContractionConstraints
from ifsgen.inverse.packing import get_probabilities, pack_maps
from ifsgen.inverse.points.fourier_loss import CharacteristicFunction, FourierLoss
from ifsgen.inverse.points.histogram_loss import HistogramGrid, HistogramLoss
from tests.helpers.affine_maps import (
    CANTOR,
    FERN,
    make_random_maps,
    make_similarity_maps,
    sample_attractor,
    sample_standardized,
)
from tests.helpers.clock import install_fake_clock
from tests.helpers.runs import fit_until_crash, have_equal_weights

SIERPINSKI = make_similarity_maps(1 / 2, [[0, 0], [1 / 2, 0], [0, 1 / 2]])
# The contraction constant is 0.95.
SLOW_MAPS = AffineMaps(np.array([[[0, 0.95], [0.25, 0]]] * 2), np.array([[0, 0], [1, 0.3]]), np.full(2, 0.5))


def sample_ring(point_count):
    """Return standardized points on a noisy circle, which is not self-similar."""
    rng = np.random.default_rng(0)
    angles = rng.uniform(0, 2 * np.pi, point_count)
    return 2**0.5 * np.stack([np.cos(angles), np.sin(angles)], 1) + 0.05 * rng.normal(size=(point_count, 2))


def compute_chamfer_distance(points, maps):
    """Return the root mean square nearest-neighbor distance, in both directions, between `points` and the attractor."""
    samples = sample_attractor(maps, len(points), seed=1)
    sample_distances, _ = KDTree(points).query(samples)
    point_distances, _ = KDTree(samples).query(points)
    return np.mean([sample_distances**2, point_distances**2]) ** 0.5


def fit_and_refine(points, map_count, target=0.9):
    maps = fit_maps_to_points(points, map_count, seed=0, seconds=None, target=target)
    return refine_maps(points, maps, seed=0, seconds=None, target=target)


def assert_valid_contraction(maps, target=0.9):
    for array in maps:
        assert array.dtype == np.float64
        assert np.isfinite(array).all()
    linear, _, probabilities = maps
    assert probabilities.min() > 0
    assert probabilities.sum() == pytest.approx(1)
    assert np.linalg.norm(linear, 2, axis=(1, 2)).max() < 1
    assert np.linalg.eigvalsh(np.einsum("j,jik,jil->kl", probabilities, linear, linear))[-1] <= target**2


@pytest.mark.parametrize(("dim", "map_count", "seed"), [(1, 3, 0), (2, 4, 1), (2, 4, 2), (3, 3, 3)])
def test_each_map_of_a_random_system_is_recovered(dim, map_count, seed):
    points, true_maps = sample_standardized(make_random_maps(map_count, dim, seed))
    maps = fit_and_refine(points, map_count)

    assert_valid_contraction(maps)
    pairwise_differences = np.abs(pack_maps(true_maps)[:, None] - pack_maps(maps)).max(-1)
    assert pairwise_differences.min(1).max() < 0.05
    assert compute_chamfer_distance(points, maps) < 1.2 * compute_chamfer_distance(points, true_maps)


@pytest.mark.parametrize(("true_maps", "map_count"), [(CANTOR, 2), (CANTOR, 4), (SIERPINSKI, 3)])
def test_samples_fall_inside_the_true_fourth_level_cells(true_maps, map_count):
    points = sample_attractor(true_maps, 18_000)
    mean = points.mean(0)
    scale = points.var(0).mean() ** 0.5
    samples = sample_attractor(fit_and_refine((points - mean) / scale, map_count), 5000) * scale + mean
    distances, _ = KDTree(points).query(samples)
    assert distances.max() < 0.01

    # Both attractors lie in the unit simplex. Apply every inverse map four times, keeping what stays in the simplex.
    for _ in range(4):
        samples = np.concatenate([(samples - offset) / true_maps.linear[0, 0, 0] for offset in true_maps.offset])
        samples = samples[(samples.min(1) >= 0) & (samples.sum(1) <= 1)]
    assert len(samples) > 0.9 * 5000


def test_the_rare_singular_map_of_the_fern_is_recovered():
    points, true_maps = sample_standardized(FERN, 18_000)
    maps = fit_and_refine(points, 4)
    assert np.sort(maps.probabilities) == pytest.approx(np.sort(FERN.probabilities), abs=0.01)
    assert compute_chamfer_distance(points, maps) < 1.2 * compute_chamfer_distance(points, true_maps)


@pytest.mark.parametrize("true_maps", [CANTOR, FERN, make_random_maps(3, 3, 3)], ids=["cantor", "fern", "random 3d"])
def test_the_number_of_maps_is_selected_correctly(true_maps):
    points, _ = sample_standardized(true_maps, 18_000)
    maps = fit_maps_to_points(points, seed=0, seconds=None)
    assert len(maps.offset) == len(true_maps.offset)


def test_the_same_seed_gives_identical_maps():
    points, _ = sample_standardized(SIERPINSKI, 1000)
    assert np.array_equal(pack_maps(fit_and_refine(points, 3)), pack_maps(fit_and_refine(points, 3)))


def test_data_that_is_not_self_similar_is_fitted_and_refinement_does_not_degrade_it(monkeypatch):
    install_fake_clock(monkeypatch)
    points = sample_ring(4000)
    maps = fit_maps_to_points(points, 8, seed=0, seconds=2)
    refined_maps = refine_maps(points, maps, seed=0, seconds=None)
    assert_valid_contraction(refined_maps)

    # A fit that captures only the ring's mean and covariance would be as far away as a standard Gaussian.
    gaussian_distances, _ = KDTree(points).query(np.random.default_rng(0).normal(size=points.shape))
    refined_distance = compute_chamfer_distance(points, refined_maps)
    assert refined_distance < np.mean(gaussian_distances**2) ** 0.5 / 2
    assert refined_distance < 1.05 * compute_chamfer_distance(points, maps)


@pytest.mark.parametrize("seconds", [0, 0.3])
@pytest.mark.parametrize(("dim", "map_count"), [(1, 1), (2, 32), (3, 5)])
def test_a_short_time_limit_is_kept_and_gives_a_valid_system_for_collinear_points(dim, map_count, seconds, monkeypatch):
    clock = install_fake_clock(monkeypatch)
    points = np.zeros((50, dim))
    points[:, 0] = np.linspace(-1, 1, 50) * (3 * dim) ** 0.5

    maps = fit_maps_to_points(points, map_count, seed=0, seconds=seconds)
    search_seconds = clock.elapsed_seconds
    refined_maps = refine_maps(points, maps, seed=0, seconds=seconds)

    assert search_seconds < seconds + 0.2
    assert clock.elapsed_seconds - search_seconds < seconds + 0.2
    for result in maps, refined_maps:
        assert result.linear.shape == (map_count, dim, dim)
        assert_valid_contraction(result)


@pytest.mark.parametrize("target", [0.001, 0.4, 0.9, 0.9999])
def test_refinement_makes_expanding_maps_meet_the_target(target):
    expanding_maps = make_similarity_maps(1.5, [[0, 0], [1, 0]])
    maps = refine_maps(sample_ring(200), expanding_maps, seed=0, seconds=None, target=target)
    assert_valid_contraction(maps, target)


def test_a_high_target_allows_a_slowly_contracting_system_to_be_recovered():
    points, true_maps = sample_standardized(SLOW_MAPS)
    maps = fit_and_refine(points, 2, target=0.97)
    assert_valid_contraction(maps, 0.97)
    assert maps.compute_contraction_constant() == pytest.approx(0.95, abs=0.005)
    assert compute_chamfer_distance(points, maps) < 1.2 * compute_chamfer_distance(points, true_maps)


def test_a_low_target_gives_a_better_fit_than_scaling_down_the_true_maps(monkeypatch):
    install_fake_clock(monkeypatch)
    points, true_maps = sample_standardized(FERN, 4000)
    maps = fit_maps_to_points(points, 4, seed=0, seconds=5, target=0.4)
    refined_maps = refine_maps(points, maps, seed=0, seconds=0.5, target=0.4)

    scaled_maps = true_maps._replace(linear=true_maps.linear * 0.4 / true_maps.compute_contraction_constant())
    for result in maps, refined_maps:
        assert_valid_contraction(result, 0.4)
        assert compute_chamfer_distance(points, result) < compute_chamfer_distance(points, scaled_maps) / 2


@pytest.mark.parametrize("loss_name", ["fourier", "histogram"])
@pytest.mark.parametrize("dim", [1, 2, 3])
def test_gradients_agree_with_finite_differences(loss_name, dim):
    points, _ = sample_standardized(make_random_maps(3, dim, 0), 2000)
    systems = pack_maps(make_random_maps(3, dim, 1))[None]
    if loss_name == "fourier":
        loss = FourierLoss(CharacteristicFunction(points, max_frequency=4), max_frequency=4, frequency_count=200)
    else:
        loss = HistogramLoss(HistogramGrid(points, spacing=0.5), points, get_probabilities(systems[0]), 2000)

    gradient = 2 * loss.evaluate(systems).gradient.reshape(systems.shape)  # the model holds half the gradient
    step = 0.01 * gradient / np.linalg.norm(gradient)
    predicted_difference = 2 * (gradient * step).sum()

    step[..., -1] *= get_probabilities(systems)  # from a change of log p to a change of p
    constraints = ContractionConstraints(0.9)
    loss_ahead = loss.evaluate(constraints.project(systems + step)).loss[0]
    loss_behind = loss.evaluate(constraints.project(systems - step)).loss[0]
    assert loss_ahead - loss_behind == pytest.approx(predicted_difference, rel=0.05)


@pytest.mark.parametrize("stage", ["search", "ifs"])
def test_a_run_that_stops_after_its_search_resumes_to_the_same_weights(stage, tmp_path):
    points = resolve("cantor").sample(600)
    fit_until_crash(points, tmp_path, stage, 0, "affine", train={"steps": 2})
    resumed = ifsgen.resume(tmp_path)

    assert have_equal_weights(resumed, ifsgen.fit(points, "affine", train={"steps": 2}))
    assert ifsgen.load(tmp_path).config.model["experts"] == 2
    assert not (tmp_path / "found.npy").exists()


@pytest.mark.parametrize("target", [0, 1, np.nan])
def test_a_target_outside_the_open_unit_interval_is_rejected(target):
    with pytest.raises(IfsgenError, match="contraction target is"):
        fit_maps_to_points(sample_ring(50), 2, seed=0, seconds=None, target=target)


@pytest.mark.parametrize(
    ("points", "map_count", "seconds", "message"),
    [
        (np.zeros((50, 4)), 2, None, "1 to 3 dimensions"),
        (np.zeros(50), 2, None, "1 to 3 dimensions"),
        (np.full((50, 2), np.nan), 2, None, "points must be finite"),
        (sample_ring(50), 0, None, "maps to recover.*1 to 32"),
        (sample_ring(50), 33, None, "maps to recover.*1 to 32"),
        (sample_ring(50), 2, -1, "in seconds is -1"),
    ],
)
def test_the_search_rejects_invalid_arguments(points, map_count, seconds, message):
    with pytest.raises(IfsgenError, match=message):
        fit_maps_to_points(points, map_count, seed=0, seconds=seconds)


@pytest.mark.parametrize(
    ("maps", "message"), [(CANTOR, "in 2 dimensions"), (make_similarity_maps(np.nan, [[0, 0]]), "finite")]
)
def test_refinement_rejects_invalid_maps(maps, message):
    with pytest.raises(IfsgenError, match=message):
        refine_maps(sample_ring(50), maps, seed=0, seconds=None)
