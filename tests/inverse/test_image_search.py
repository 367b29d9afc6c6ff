"""Recovery of affine systems from binary images. Each search runs for a fixed amount of work or on a fake clock."""

import json

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import binary_dilation

import ifsgen
from ifsgen.constructor import AffineSystem, load_indicator, resolve
from ifsgen.constructor.distances import compute_directed_hausdorff
from ifsgen.inverse import fit_maps_to_image
from ifsgen.inverse.budget import TimeBudget
from ifsgen.inverse.images.canvas import Canvas
from ifsgen.inverse.images.pixel_refinement import PixelFit
from tests.helpers.affine_maps import make_random_maps
from tests.helpers.clock import install_fake_clock
from tests.helpers.fractal_images import fit_system_to_frame, plot_attractor_mask, transform_system

TRIANGLE = fit_system_to_frame("sierpinski")


def fit_system_to_mask(mask, map_count=None):
    return AffineSystem(*fit_maps_to_image(mask, map_count, seed=0, seconds=None))


def estimate_hausdorff_distance(first_system, second_system):
    """Estimate the Hausdorff distance between two attractors from 100,000 samples of each."""
    first_samples = first_system.sample(100_000)
    second_samples = second_system.sample(100_000, 1)
    return max(
        compute_directed_hausdorff(first_samples[:5000], second_samples),
        compute_directed_hausdorff(second_samples[:5000], first_samples),
    )


def compute_sorted_determinants(system):
    """Return `|det A_j|` in increasing order, which depends neither on the coordinates nor on the maps' order."""
    return np.sort(np.abs(np.linalg.det(system.linear)))


def test_each_of_twelve_overlapping_maps_is_recovered():
    maps = make_random_maps(12, 2, 0)
    unit_system = AffineSystem(maps.linear / 3**0.5, maps.offset, maps.probabilities)
    samples = unit_system.sample(20_000)
    scale = 360 / np.ptp(samples, axis=0).max()
    true_system = transform_system(unit_system, scale, 20 - scale * samples.min(0))

    system = fit_system_to_mask(plot_attractor_mask(true_system, 200_000, (400, 400)))

    points = true_system.sample(100)
    differences = true_system.arrays.map_points(points)[:, None] - system.arrays.map_points(points)
    pairwise_distances = np.linalg.norm(differences, axis=-1).max(-1)
    assert system.map_count == 12
    assert pairwise_distances.min(1).max() < 1.5


def test_one_command_turns_a_stretched_green_jpeg_of_the_fern_into_maps_and_an_indicator(command, tmp_path):
    fern = resolve("fern")
    mask = plot_attractor_mask(transform_system(fern, 40, (110, 10)), 200_000, (420, 240))
    image = Image.fromarray(np.where(mask[..., None], np.uint8([20, 130, 30]), np.uint8(255)))
    image.resize((330, 420)).save(tmp_path / "fern.jpg", quality=80)
    run_directory = tmp_path / "run"

    status, _, _ = command("train", "data=picture", f"data.path={tmp_path / 'fern.jpg'}", f"out={run_directory}")

    assert status == 0
    system = resolve(run_directory / "maps.yaml")
    assert compute_sorted_determinants(system) == pytest.approx(compute_sorted_determinants(fern), abs=0.02)
    assert json.loads((run_directory / "bound.json").read_text())["picture"]["self_similar"]
    assert json.loads((run_directory / "check.json").read_text())["passed"]
    assert load_indicator(run_directory / "phi.safetensors").k >= 3
    assert ifsgen.load(run_directory).config.model["experts"] == 4


@pytest.mark.parametrize(("name", "min_map_count"), [("sierpinski", 3), ("koch", 2)])
def test_a_fit_to_a_classical_fractal_passes_the_check_against_the_catalog(name, min_map_count):
    model = ifsgen.fit(Image.fromarray(plot_attractor_mask(fit_system_to_frame(name, 320), 200_000, (320, 320))))
    result = ifsgen.check(model, name, n=10_000)

    assert model.config.model["experts"] == min_map_count
    assert result.passed
    assert result.known.accepted[4] > 0.8
    if name == "sierpinski":  # of the many systems with this attractor, expect the one without rotations
        assert model.affine_system().linear == pytest.approx(np.tile(np.eye(2) / 2, (3, 1, 1)), abs=0.003)


@pytest.mark.parametrize("defect", ["sparse", "thick", "cropped"])
def test_the_maps_are_recovered_despite_a_defect_of_the_drawing(defect):
    mask = plot_attractor_mask(TRIANGLE, 2000 if defect == "sparse" else 60_000)
    if defect == "thick":
        mask = binary_dilation(mask, iterations=2)
    if defect == "cropped":
        mask = mask[60:]

    system = fit_system_to_mask(mask)
    assert system.map_count == 3
    assert estimate_hausdorff_distance(system, TRIANGLE) < 2


def test_a_given_map_count_is_reached_by_composing_the_fewest_maps():
    koch = fit_system_to_frame("koch")
    system = fit_system_to_mask(plot_attractor_mask(koch), map_count=4)
    assert compute_sorted_determinants(system) == pytest.approx([1 / 9] * 4, abs=0.003)
    assert estimate_hausdorff_distance(system, koch) < 1


def test_a_ring_is_approximated_and_reported_as_not_self_similar(tmp_path, monkeypatch):
    install_fake_clock(monkeypatch, tick_seconds=0.06)
    radii = np.hypot(*np.mgrid[-40:40, -40:40])
    model = ifsgen.fit(Image.fromarray((radii > 26) & (radii < 34)), train={"seconds": 1})
    assert not ifsgen.write_report(model, tmp_path).picture.self_similar
    assert model.certificate.certified

    model.save(tmp_path / "run", store_data=True)
    with pytest.raises(ifsgen.IfsgenError, match=r"remove train\.from_run"):
        ifsgen.fit(None, train={"from_run": tmp_path / "run"})


def test_pixel_refinement_reduces_an_error_of_one_pixel_to_a_quarter():
    true_system = fit_system_to_frame("koch")
    rng = np.random.default_rng(0)
    canvas = Canvas(np.argwhere(plot_attractor_mask(true_system, 200_000)[::-1].T), cell_size=1)
    true_matrices = canvas.to_copy_matrices(canvas.to_cell_coordinates(true_system.arrays))
    perturbed_maps = canvas.to_maps(true_matrices + rng.normal(0, 0.4, true_matrices.shape), true_system.probabilities)

    pixel_fit = PixelFit(canvas, dot_spacing=1, rng=rng, budget=TimeBudget(None, nominal_seconds=10))
    refined = pixel_fit.refine_maps(perturbed_maps, max_step_count=20)

    assert np.linalg.norm(canvas.to_copy_matrices(refined.maps) - true_matrices, axis=(1, 2)).max() < 0.25


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": {"experts": 33}}, r"model\.experts.* is 33"),
        ({"report": {"confidence": 0.99}}, r"report\.confidence does nothing"),
    ],
)
def test_settings_that_do_not_apply_to_a_fractal_image_are_rejected(settings, message):
    with pytest.raises(ifsgen.IfsgenError, match=message):
        ifsgen.fit(Image.fromarray(plot_attractor_mask(TRIANGLE)), **settings)
