"""The check of data against its learned maps, on arrays and through `ifsgen.check`."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

import ifsgen
from ifsgen.constructor import AffineSystem, lift_points, load_indicator, resolve
from ifsgen.constructor.rendering import Renderer
from ifsgen.errors import IfsgenError
from ifsgen.evaluation.data_check import check_data
from ifsgen.evaluation.metrics.fractal_image import evaluate_image_fit
from ifsgen.masks import compute_foreground_centers, get_image_frame

SIERPINSKI = resolve("sierpinski")
KOCH_HEIGHT = np.sqrt(3) / 6
# The Koch curve as the attractor of two reflections, which is the form that the map search finds.
TWO_MAP_KOCH = AffineSystem(
    [[[0.5, KOCH_HEIGHT], [KOCH_HEIGHT, -0.5]], [[0.5, -KOCH_HEIGHT], [-KOCH_HEIGHT, -0.5]]],
    [[0, 0], [0.5, KOCH_HEIGHT]],
)


def conjugate_system(system, linear, offset):
    """Return the system whose attractor is the image of that of `system` under `x → linear @ x + offset`."""
    new_linear = linear @ system.linear @ np.linalg.inv(linear)
    return AffineSystem(new_linear, system.offset @ linear.T + offset - new_linear @ offset, system.probabilities)


def shift_maps(system, shifts):
    return AffineSystem(system.linear, system.offset + shifts, system.probabilities)


def plot_system(system, size=300, point_count=50_000, linear=((1, 0), (0, 1)), error_std=0.15):
    """Plot the attractor's image under `linear`. Return the mask, and its maps in pixels with noisy offsets."""
    points = system.sample(point_count, 1) @ np.transpose(linear)
    scale = (size - 20) / np.ptp(points, axis=0).max()
    offset = 10.3 - scale * points.min(0)
    x, y = (scale * points + offset).T
    mask = np.histogram2d(y, x, size, [(0, size), (0, size)])[0][::-1] > 0

    exact = conjugate_system(system, scale * np.array(linear), offset)
    return mask, shift_maps(exact, error_std * np.random.default_rng(0).standard_normal(exact.offset.shape))


def make_model_with_maps(data, system):
    """Return an affine model of `data` whose maps are those of `system`, which is in the data's coordinates."""
    model = ifsgen.fit(data, {"name": "affine", "experts": system.map_count}, train={"steps": 0, "start": "random"})
    mean, whitening_matrix, _ = model.data.space.whitening
    latent_system = conjugate_system(system, whitening_matrix.T, -mean @ whitening_matrix)
    model.system.experts.set_affine_maps(torch.tensor(latent_system.linear), torch.tensor(latent_system.offset))
    model.system.set_probabilities(torch.tensor(system.probabilities))
    return model


def test_image_passes_against_its_learned_network_and_the_known_system(command):
    to_right_triangle = ((1, -1 / np.sqrt(3)), (0, 0.9))
    mask, system = plot_system(SIERPINSKI, linear=to_right_triangle)
    reweighted = AffineSystem(system.linear, system.offset, [0.9, 0.05, 0.05])  # An image shows no probabilities.
    make_model_with_maps(Image.fromarray(mask), reweighted).save("run", store_data=True)
    status, output, _ = command("check", "run=run", "system=sierpinski", "n=5000")
    result = json.loads(Path("run/check.json").read_text(encoding="utf-8"))

    assert status == 0
    assert result["passed"]
    assert result["verdict"] in output
    assert "strictly and" in output
    assert "half a pixel" in output
    assert result["accepted"]["4"] < 0.99 < result["accepted_nearby"]
    assert result["slack"] == 0.5
    corners = SIERPINSKI.fixed_points() @ np.transpose(result["frame"]["linear"]) + result["frame"]["offset"]
    assert corners == pytest.approx(system.fixed_points(), abs=0.5)

    data_result = result["data"]
    phi = load_indicator("run/phi.safetensors")
    assert data_result["passed"]
    assert data_result["lifted"]
    assert data_result["tolerance"] == 1.5
    assert phi.facts["exact"]

    point_in_hole = [100, 90]
    points = np.vstack([compute_foreground_centers(mask), point_in_hole])
    is_accepted = phi(lift_points("run/phi.yaml", points, 4)).numpy() >= 0
    assert is_accepted.mean() == pytest.approx(data_result["accepted"]["4"], abs=0.02)
    assert not is_accepted[-1]


def test_image_check_reports_the_accepted_fractions_of_the_foreground_and_of_the_frame():
    # The cells of level 2 are nine triangles, each of which covers 1/32 of the left half of the frame.
    rows, columns = np.indices((128, 256))
    mask = (columns < 128) & (rows & columns == 0)
    system = AffineSystem([np.eye(2) / 2] * 3, [[0, 0], [0, 64], [64, 64]])
    result = check_data(mask, system, k=2)

    assert result.accepted[2] == 1
    assert result.to_json()["foreground_fraction"] == 3**7 / mask.size
    assert result.to_json()["accepted_frame_fraction"] == pytest.approx(9 / 64, abs=0.015)
    assert f"{result.accepted_frame_fraction:.1%} of the whole frame, of which 6.7% is foreground" in result.verdict


def test_two_map_koch_curve_matches_koch_but_not_sierpinski():
    mask, system = plot_system(TWO_MAP_KOCH, linear=((0.6, 0.8), (0.8, -0.6)))
    model = make_model_with_maps(Image.fromarray(mask), system)
    assert ifsgen.check(model, "koch", n=2000).passed

    wrong = ifsgen.check(model, "sierpinski", n=500)
    assert wrong.data.passed
    assert wrong.conclusive
    assert not wrong.passed
    assert "do not match sierpinski" in wrong.verdict


def test_shifted_map_fails_because_pixels_are_far_from_the_attractor():
    mask, system = plot_system(SIERPINSKI, 200, error_std=0)
    result = check_data(mask, shift_maps(system, [[0, 0], [0, 0], [0, 2]]), n=2000)

    assert not result.passed
    assert result.stray > result.tolerance


def test_extra_map_fails_because_the_attractor_is_far_from_the_pixels():
    mask, system = plot_system(SIERPINSKI, 200, error_std=0)
    center = system.fixed_points().mean(0)
    with_extra_map = AffineSystem([*system.linear, -np.eye(2) / 4], [*system.offset, 1.25 * center])
    result = check_data(mask, with_extra_map, n=2000)

    assert result.within_tolerance == 1
    assert not result.passed
    assert "of the attractor is farther than" in result.verdict


def test_solid_shape_fails_and_is_not_mistaken_for_a_thick_stroke():
    mask, system = plot_system(SIERPINSKI, 200, error_std=0)
    result = check_data(ndimage.binary_fill_holes(mask), system, n=500)

    assert result.tolerance == 1.5
    assert result.reached == 1
    assert not result.passed


@pytest.mark.parametrize("style", ["thick", "sparse", "dots", "cropped", "stretched"])
def test_correct_maps_pass_in_any_drawing_style(style):
    is_cropped = style == "cropped"
    is_stretched = style == "stretched"
    linear = np.diag([1, 4 if is_stretched else 1])  # Stretching gives a map a norm above 1.
    point_count = 400 if style in ("sparse", "dots") else 20_000
    mask, system = plot_system(TWO_MAP_KOCH, point_count=point_count, linear=linear, error_std=0.1)
    if style in ("thick", "dots"):
        mask = ndimage.binary_dilation(mask, np.ones((3, 3)))
    if is_cropped:
        mask = mask[:, :200]
    result = check_data(mask, system)

    assert result.passed
    assert (result.cut_off > 0.2) == is_cropped
    assert ("The image is cropped" in result.verdict) == is_cropped
    assert result.refined != is_stretched


@pytest.mark.parametrize("shift", [0, 8])
def test_both_verdicts_on_an_uneven_scatter_plot_with_antialiased_markers_agree(shift):
    size = 400
    supersampling = 3
    marker_radius = 2.6
    uneven = AffineSystem(SIERPINSKI.linear, SIERPINSKI.offset, [0.46, 0.27, 0.27])
    centers, large_system = plot_system(uneven, size * supersampling, point_count=3000, error_std=0)
    markers = ndimage.distance_transform_edt(~centers) <= marker_radius * supersampling
    mask = markers.reshape(size, supersampling, size, supersampling).mean((1, 3)) > 0.45
    system = conjugate_system(large_system, np.eye(2) / supersampling, np.zeros(2))
    system = shift_maps(system, [[0, 0], [0, 0], [0, shift]])

    renderer = Renderer(system)
    fit = evaluate_image_fit(renderer, mask, renderer.draw(*get_image_frame(mask)))
    result = check_data(mask, system, n=2000)
    assert fit.self_similar == (shift == 0)
    assert result.passed == (shift == 0)
    assert result.gap_allowed == fit.likeness.gap
    assert result.tolerance == pytest.approx(1.5 + marker_radius, abs=0.7)


def test_drawing_of_few_levels_fails_and_verdict_suggests_a_tolerance():
    rows, columns = np.indices((256, 256))
    mask = (rows // 16 & columns // 16 == 0) & (rows % 16 + columns % 16 < 16)  # Four levels of solid triangles.
    system = AffineSystem([np.eye(2) / 2] * 3, [[0, 0], [0, 128], [128, 128]])
    result = check_data(mask, system, n=3000)

    assert not result.passed
    assert "check with tolerance=3." in result.verdict
    assert check_data(mask, system, tolerance=3, n=3000).passed


def test_singular_map_is_thickened_and_omitting_it_fails():
    stem = [[0, 0], [0, 0.4]]
    branches = [[[0.4, -0.4], [0.4, 0.4]], [[0.4, 0.4], [-0.4, 0.4]]]
    tree = AffineSystem([stem, *branches], [[0, 0], [0, 1], [0, 1]], [1, 1, 1])
    mask, system = plot_system(tree, error_std=0)
    result = check_data(mask, system, n=2000)

    assert result.passed
    assert result.k == 3
    assert result.accepted_nearby == 1
    assert "thickened" in result.verdict
    assert list(result.thickened) == [1]
    assert 0 < result.thickened[1] < 0.1

    without_stem = AffineSystem(system.linear[1:], system.offset[1:])
    assert not check_data(mask, without_stem, n=500).passed


@pytest.fixture
def scaled_cantor():
    """The system of the Cantor set on [5, 7]."""
    return conjugate_system(resolve("cantor"), np.array([[2.0]]), np.array([5.0]))


def test_points_are_aligned_only_on_request(scaled_cantor):
    model = make_model_with_maps(scaled_cantor.sample(1000), scaled_cantor)
    assert not ifsgen.check(model, "cantor", n=1000).passed

    aligned = ifsgen.check(model, "cantor", n=1000, align=True)
    assert aligned.passed
    assert aligned.data is None
    assert "x → [[2.0]] x + [5.0]" in aligned.verdict


def test_points_are_checked_against_learned_maps_by_default(scaled_cantor, tmp_path):
    points = scaled_cantor.sample(1000)
    result = ifsgen.check(make_model_with_maps(points, scaled_cantor))

    assert result.passed
    assert result.known is None
    assert not result.data.lifted
    assert result.data.points == 1000
    assert result.data.accepted_frame_fraction is None
    assert result.save(tmp_path) == ["check.json", "check.png", "phi.safetensors", "phi.yaml"]
    assert (load_indicator(tmp_path / "phi.safetensors")([5.5, 6]) >= 0).tolist() == [True, False]

    assert not ifsgen.check(make_model_with_maps(points, shift_maps(scaled_cantor, 0.05))).passed


def test_run_on_a_known_system_is_checked_against_it_without_alignment(scaled_cantor):
    model = make_model_with_maps(scaled_cantor.sample(1000), scaled_cantor)
    model.config.data.system = "cantor"  # As data=fractal sets it.

    assert not ifsgen.check(model, n=1000).passed
    assert ifsgen.check(model, "learned").passed
    with pytest.raises(IfsgenError, match="would only hide errors"):
        ifsgen.check(model, align=True)
    with pytest.raises(IfsgenError, match="align does nothing"):
        ifsgen.check(model, "learned", align=True)


def test_model_without_affine_maps_requires_a_known_system(moons):
    model = ifsgen.fit(moons[:200], "moe", train={"steps": 0})
    with pytest.raises(IfsgenError, match=r"no affine maps .* add system=NAME"):
        ifsgen.check(model)
