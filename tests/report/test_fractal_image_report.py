"""The report of an affine model of a fractal image: its collage bound, its self-similarity test and its files."""

import io
import json
import re
import sys
from functools import reduce
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.ndimage import binary_dilation
from scipy.spatial.distance import cdist

import ifsgen
from ifsgen.cli.monitors import WandbLogger
from ifsgen.constructor import AffineSystem, collage_bound, resolve
from ifsgen.constructor.rendering import Renderer
from ifsgen.evaluation.bounds import collage
from ifsgen.evaluation.metrics.fractal_image import evaluate_image_fit
from ifsgen.masks import compute_foreground_centers, estimate_dot_spacing, get_image_frame
from ifsgen.report import affine
from ifsgen.report.affine import build_map_table
from ifsgen.report.run import write_run_report
from ifsgen.runtime.storage import RunDirectory
from tests.helpers.fractal_images import fit_system_to_frame, plot_attractor_mask, transform_system

WHITE = "#ffffff"
PIXEL_RADII = np.hypot(*(np.indices((256, 256)) - 127.5))


def evaluate_fit(system, mask):
    renderer = Renderer(system)
    return evaluate_image_fit(renderer, mask, renderer.draw(*get_image_frame(mask)))


def compute_hausdorff_distance(first_points, second_points):
    distances = cdist(first_points, second_points)
    return max(distances.min(0).max(), distances.min(1).max())


def compress_as_jpeg(mask):
    buffer = io.BytesIO()
    Image.fromarray(255 - 150 * mask.astype(np.uint8)).save(buffer, "JPEG", quality=40)
    return np.asarray(Image.open(buffer)) < 200


def read_text(path):
    return Path(path).read_text(encoding="utf-8")


@torch.no_grad()
def create_model_with_maps(data, system):
    """Create an affine model of `data` without training, and assign it the maps of `system`."""
    model = ifsgen.fit(data, {"name": "affine", "experts": system.map_count}, train={"steps": 0, "start": "random"})
    mean, forward, inverse = model.data.space.whitening
    linear = forward.T @ system.linear @ inverse.T
    offset = (system.hutchinson(mean[None]) - mean) @ forward
    model.system.experts.set_affine_maps(torch.tensor(linear), torch.tensor(offset))
    model.system.set_probabilities(torch.tensor(system.probabilities))
    return model


@pytest.fixture(scope="module")
def triangle_model():
    system = transform_system(fit_system_to_frame("sierpinski", 160), 1, (20, 0))
    return create_model_with_maps(Image.fromarray(plot_attractor_mask(system, 30_000, (150, 200))), system)


def test_dot_spacing_is_1_for_dense_plots_and_matches_the_poisson_formula():
    rng = np.random.default_rng(0)
    dense_mask = plot_attractor_mask(fit_system_to_frame("sierpinski"))
    assert estimate_dot_spacing(dense_mask) == 1
    assert estimate_dot_spacing(dense_mask | (rng.random(dense_mask.shape) < 1e-3)) == 1

    # 90% of random dots of density ρ have a neighbor within √(ln 10 / πρ).
    density = 0.004
    expected_spacing = (np.log(10) / np.pi / density) ** 0.5
    assert estimate_dot_spacing(rng.random((600, 600)) < density) == pytest.approx(expected_spacing, rel=0.1)


@pytest.mark.parametrize("max_point_count", [10**6, 300])
@pytest.mark.parametrize(("name", "y_scale"), [("fern", 1), ("sierpinski", 1), ("dragon", 0.2)])
def test_image_bound_holds_and_equals_the_collage_theorem(name, y_scale, max_point_count, monkeypatch):
    monkeypatch.setattr(collage, "MAX_COLLAGE_POINTS", max_point_count)
    system = transform_system(fit_system_to_frame(name, 64), (1, y_scale))
    mask = plot_attractor_mask(system, 3000, (64, 64))
    mask[5, 60] = True  # an outlier
    centers = np.argwhere(mask[::-1])[:, ::-1] + 0.5

    result = collage.compute_image_collage_bound(system, mask)
    assert result.bound >= compute_hausdorff_distance(centers, system.sample(3000, seed=1))
    assert (result.step > 1) == (max_point_count == 300)
    assert compute_hausdorff_distance(centers, compute_foreground_centers(mask, result.step)) <= result.allowance
    assert (result.norm > 1) == (y_scale < 1)

    if result.step == 1:
        exact_distance = compute_hausdorff_distance(centers, system.hutchinson(centers))
        assert exact_distance <= result.distance <= exact_distance + 1e-9
        assert result.bound == collage_bound(system, centers)
        if result.norm <= 1:
            assert result.bound == pytest.approx(exact_distance / (1 - result.norm))


@pytest.mark.parametrize(("name", "offset_noise_std"), [("fern", 0.6), ("dragon", 1.2)])
def test_self_similarity_test_accepts_every_drawing_style_and_rejects_perturbed_maps(name, offset_noise_std):
    rng = np.random.default_rng(0)
    system = fit_system_to_frame(name)
    mask = plot_attractor_mask(system)
    supersampled_mask = Renderer(system).draw((0, 0, 256, 256), (768, 768))
    masks_by_style = {
        "sparse": plot_attractor_mask(system, 1500),
        "antialiased": supersampled_mask.reshape(256, 3, 256, 3).mean((1, 3)) > 0.4,
        "compressed": compress_as_jpeg(mask),
        "thick": binary_dilation(mask, np.ones((3, 3)), 2),
        "noisy": mask | (rng.random(mask.shape) < 3e-4),
        "cropped": mask[100:],
    }
    for style, styled_mask in masks_by_style.items():
        fit = evaluate_fit(system, styled_mask)
        assert fit.self_similar, style
        assert (fit.outside > 0.01) == (style == "cropped"), style

    perturbed_offset = system.offset + offset_noise_std * rng.standard_normal(system.offset.shape)
    perturbed_fit = evaluate_fit(AffineSystem(system.linear, perturbed_offset), mask)
    assert perturbed_fit.f1 > 0.93
    assert not perturbed_fit.likeness.reproduced


@pytest.mark.parametrize(
    ("mask", "map_count", "tangential_scale", "radial_scale", "offset_radius"),
    [(abs(PIXEL_RADII - 100) < 1, 24, 0.14, 0, 99.5), (PIXEL_RADII < 100, 8, 0.72, 0.52, 48)],
    ids=["ring", "disc"],
)
def test_shape_tiled_by_copies_is_not_self_similar(mask, map_count, tangential_scale, radial_scale, offset_radius):
    angles = np.linspace(0, 2 * np.pi, map_count, endpoint=False)
    radial = np.c_[np.cos(angles), np.sin(angles)]
    tangential = np.c_[-np.sin(angles), np.cos(angles)]
    linear = tangential_scale * tangential[:, :, None] * tangential[:, None]
    linear += radial_scale * radial[:, :, None] * radial[:, None]

    fit = evaluate_fit(transform_system(AffineSystem(linear, offset_radius * radial), 1, (128, 128)), mask)
    assert fit.f1 > 0.98
    assert fit.likeness.reproduced
    assert not fit.self_similar


@pytest.mark.parametrize(("pattern", "level_count"), [([[1, 1], [1, 0]], 6), ([[1, 1, 1], [1, 0, 1], [1, 1, 1]], 4)])
def test_small_exact_image_is_self_similar(pattern, level_count):
    pattern = np.array(pattern, bool)
    mask = reduce(np.kron, [pattern] * level_count)
    offset = np.argwhere(pattern[::-1].T) * len(mask) / len(pattern)
    assert evaluate_fit(AffineSystem([np.eye(2) / len(pattern)] * len(offset), offset), mask).self_similar


def test_parabola_is_not_self_similar():
    unit_parabola = AffineSystem([[[0.5, 0], [0, 0.25]], [[0.5, 0], [0.5, 0.25]]], [[0, 0], [0.5, 0.25]])  # y = x²
    parabola = transform_system(unit_parabola, 500, (6, 6))
    fit = evaluate_fit(parabola, plot_attractor_mask(parabola, shape=(512, 512)))
    assert fit.likeness.reproduced
    assert fit.likeness.plain_misfit > 0.15
    assert not fit.self_similar


def test_koch_curve_is_self_similar():
    system = fit_system_to_frame("koch")
    assert evaluate_fit(system, plot_attractor_mask(system)).self_similar


def test_collage_marks_missed_and_extra_pixels():
    system = fit_system_to_frame("sierpinski")
    mask = plot_attractor_mask(system)

    def get_collage_colors(maps):
        return {"#" + bytes(rgb).hex() for _, rgb in affine.draw_collage(maps, mask, tolerance=2).getcolors()}

    assert get_collage_colors(system) == {WHITE, *affine.get_map_colors(3)}
    without_last_map = AffineSystem(system.linear[:2], system.offset[:2])
    assert get_collage_colors(without_last_map) - get_collage_colors(system) == {affine.MISSED_COLOR}
    with_extra_map = AffineSystem(system.linear[[0, 1, 2, 0]], [*system.offset, [120, 120]])
    assert get_collage_colors(with_extra_map) - set(affine.get_map_colors(4)) == {WHITE, affine.EXTRA_COLOR}


def test_report_has_the_collage_bound_and_no_confidence_bounds(triangle_model, tmp_path):
    result = ifsgen.write_report(triangle_model, tmp_path)
    report = json.loads(read_text(tmp_path / "bound.json"))
    assert report == result.to_json()
    assert report["constant"] == pytest.approx(0.5)
    assert not report.keys() & {"bounds", "direct", "lower", "kernel", "columns"}
    assert result.picture.f1 > 0.999
    assert result.picture.hausdorff < 1.5

    verdict = result.verdict()
    assert verdict[0].startswith("The image is self-similar")
    printed_bound = re.search(r"at most ([\d.]+) pixels", verdict[2])[1]
    assert result.picture.collage.bound <= float(printed_bound) < 3

    page = read_text(tmp_path / "report.html")
    assert f"<b>{printed_bound}</b>" in page
    assert "under the whitened latent norm" in verdict[3]
    assert "In these coordinates, the maps have the Lipschitz bound 0.5" in page
    assert page.count("<td>0.2500</td><td>0.5000</td>") == 3  # the determinant and the norm of each map
    assert "enlarged 64 times" in page


def test_page_renders_without_the_plots_of_the_image(triangle_model, tmp_path):
    result = ifsgen.write_report(triangle_model, tmp_path)
    maps = build_map_table(triangle_model.affine_system())
    write_run_report(RunDirectory(tmp_path), result, {}, [], title="", notes=[], settings="", maps=maps)

    assert "report.show_data=true" in read_text(tmp_path / "report.html")


def test_confidence_bounds_are_rejected_for_a_fractal_image(triangle_model, tmp_path):
    with pytest.raises(ifsgen.IfsgenError, match="all pixels of a fractal image"):
        triangle_model.bound()
    with pytest.raises(ifsgen.IfsgenError, match="confidence does nothing"):
        ifsgen.write_report(triangle_model, tmp_path, confidence=0.99)


def test_report_has_no_collage_bound_if_a_map_expands(tmp_path):
    system = fit_system_to_frame("sierpinski", 64)
    expanding = AffineSystem([*system.linear, -np.eye(2) * 1.01], [*system.offset, [64, 64]], [3, 3, 3, 1])
    model = create_model_with_maps(Image.fromarray(plot_attractor_mask(system, 3000, (64, 64))), expanding)

    result = ifsgen.write_report(model, tmp_path)
    assert result.picture.collage.bound is None
    assert "There is no Hausdorff collage bound: map 4 has norm 1.01" in result.verdict()[2]
    assert "not self-similar" in result.verdict()[0]
    assert "There is no bound" in read_text(tmp_path / "report.html")


def test_report_handles_a_foreground_of_one_row(tmp_path):
    system = AffineSystem(np.tile(np.diag([1 / 3, 0]), (2, 1, 1)), [[4, 4.5], [490, 4.5]])
    model = create_model_with_maps(Image.fromarray(plot_attractor_mask(system, 3000, (9, 740))), system)
    result = ifsgen.write_report(model, tmp_path)
    assert result.picture.f1 == 1
    assert result.picture.collage.bound < 2


def test_sweep_report_and_wandb_show_the_collage_bound(triangle_model, command, monkeypatch):
    triangle_model.save("sweep/0", store_data=True)
    status, _, _ = command("report", "run=sweep")
    assert not status
    page = read_text("sweep/report.html")
    assert "Collage bound" in page
    assert "Kernel distance" not in page

    wandb = MagicMock()
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    report = json.loads(read_text("sweep/0/bound.json"))
    WandbLogger(triangle_model.config, RunDirectory("sweep/0")).log_result(triangle_model.config, report)
    assert wandb.init().log.call_args.args[0]["bound/collage"] == report["picture"]["collage"]["bound"]


def test_sample_command_renders_the_image_frame_or_a_window(triangle_model, command):
    triangle_model.save("run")
    status, _, _ = command("sample", "run=run", "out=x.png")
    assert not status
    rendered = np.asarray(Image.open("x.png")) > 0
    mask = triangle_model.data.picture
    assert rendered.shape == mask.shape
    assert (rendered & mask).sum() > 0.9 * (rendered | mask).sum()

    _, output, _ = command("sample", "run=run", "out=y.png", "window=[-2,0,-1,2]", "size=40")
    assert "40 × 80; it is blank" in output

    for overrides, message in [
        (["out=z.png", "n=5"], "n does nothing"),
        (["out=z.npy", "size=5"], "size applies only to a .png"),
        (["out=z.png", "window=[1,0,0,1]"], "x0 < x1"),
    ]:
        status, _, errors = command("sample", "run=run", *overrides)
        assert status
        assert message in errors
        assert errors.count("\n") == 1
        assert not list(Path().glob("z.*"))


def test_report_of_an_affine_point_model_shows_the_maps_and_a_zoom(tmp_path):
    koch = resolve("koch")
    model = create_model_with_maps(koch.sample(300), koch)
    assert ifsgen.write_report(model, tmp_path).bound.best > 0

    page = read_text(tmp_path / "report.html")
    assert page.count("<td>0.1111</td><td>0.3333</td>") == 4  # the determinant and the norm of each map
    assert "enlarged 64 times" in page
    assert model.render(size=100).size == (100, 29)
