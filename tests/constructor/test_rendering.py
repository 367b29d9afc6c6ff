"""Renderings of attractors against closed forms and samples, at any zoom."""

import numpy as np
import pytest

import ifsgen
from ifsgen.constructor import AffineSystem, render, resolve
from ifsgen.masks import dilate_mask
from tests.helpers.fractal_images import plot_attractor_mask, transform_system

RIGHT_SIERPINSKI = AffineSystem(np.tile(np.eye(2) / 2, (3, 1, 1)), [[0, 0], [0.5, 0], [0, 0.5]])


def create_scaled_rotation(scale, angle):
    return scale * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])


@pytest.mark.parametrize(("x", "y", "side"), [(0, 0, 1), (0.25, 0.625, 2**-20), (0.5 + 2**-30, 2**-7, 2**-36)])
def test_every_cell_of_the_triangle_renders_as_pascals_triangle_modulo_two(x, y, side):
    rows, columns = np.indices((128, 128))
    expected = (rows & columns) == 0
    mask = render(RIGHT_SIERPINSKI, [x, y, x + side, y + side], 128)[::-1]
    assert mask[expected].all()
    # The triangle also touches the corners of adjacent pixels, which rounding may set.
    assert dilate_mask(expected)[mask].all()
    assert mask.sum() < 1.5 * expected.sum()


@pytest.mark.parametrize(
    "system",
    [
        resolve("fern"),
        transform_system(resolve("dragon"), (10, 1)),  # its norms exceed 3
        AffineSystem([create_scaled_rotation(0.98, 0.4), 0.15 * np.eye(2)], [[0, 0], [1, 0]], [0.95, 0.05]),
    ],
    ids=["singular", "stretched", "slow"],
)
def test_rendering_matches_a_histogram_of_samples(system):
    points = system.sample(200)
    low = points.min(0)
    high = points.max(0)
    scale = [40, 50] / (high - low)
    sampled = plot_attractor_mask(transform_system(system, scale, -low * scale), 20_000, (50, 40))

    rendered = render(system, [*low, *high], [40, 50])
    assert dilate_mask(rendered)[sampled].all()
    assert rendered[sampled].mean() > 0.98
    assert dilate_mask(sampled)[rendered].mean() > 0.99

    zoom = render(system, [*(points[0] - 1e-7), *(points[0] + 1e-7)], 33)
    assert zoom[15:18, 15:18].any()


def test_zoom_on_the_fern_stem_is_one_unbroken_line():
    mask = render("fern", [-3.05e-6, 0.7, 6.95e-6, 0.70001], 100)
    assert mask[:, 30].all()
    assert mask.sum() == 100


def test_square_of_overlapping_copies_is_solid():
    system = AffineSystem(np.tile(0.75 * np.eye(2), (4, 1, 1)), [[0, 0], [0.25, 0], [0, 0.25], [0.25, 0.25]])
    assert render(system, [0.3, 0.4, 0.31, 0.41], 64).all()
    assert not render(system, [1.001, 0, 2, 1], 64).any()


def test_disc_of_overlapping_copies_is_filled_to_its_boundary():
    """Each copy is an ellipse that touches the unit circle from inside. Their areas sum to three times the disc's."""
    rotations = np.array([create_scaled_rotation(1, angle) for angle in np.arange(8) * np.pi / 4])
    system = AffineSystem(rotations @ np.diag([0.52, 0.72]) @ rotations.mT, 0.48 * rotations[:, :, 0])
    mask = render(system, [-1, -1, 1, 1], 128)
    radii = np.hypot(*(np.indices(mask.shape) - 63.5)) / 64
    assert mask[radii < 0.97].all()
    assert not mask[radii > 1.012].any()


def test_single_point_attractor_sets_one_pixel():
    mask = render(AffineSystem([np.eye(2) / 2], [[1.25, 0.25]]), [0, 0, 4, 4], 4)
    assert np.argwhere(mask).tolist() == [[3, 2]]


def test_expanding_map_falls_back_to_samples_with_a_warning():
    system = AffineSystem([0.1 * np.eye(2), create_scaled_rotation(1.1, 1)], np.eye(2), [3, 1])
    with pytest.warns(UserWarning, match="map 2 has norm 1.1.*samples are drawn"):
        assert render(system, size=32).any()


def test_heavy_overlap_warns_of_missing_parts():
    system = AffineSystem([create_scaled_rotation(0.95, 1), create_scaled_rotation(0.95, 2)], np.eye(2))
    with pytest.warns(UserWarning, match="parts may be missing"):
        render(system, [-1e-3, 0, 0, 1e-3], 4)


@pytest.mark.parametrize(
    ("window", "size", "message"),
    [
        ([0, 0, 1], None, r"give \[x0,y0,x1,y1\]"),
        ("wide", None, "real numbers"),
        ([0, 0, 1, np.inf], None, "finite"),
        ([0.5, 0, 0.5 + 1e-15, 1e-15], None, "too fine for float64"),
        ([0, 0, 1e-3, 1], 100, "size's height is 100000"),
        (None, 2.5, "give an integer"),
        (None, [1, 2, 3], "give a width"),
        (None, [16_000, 16_000], "decrease size"),
    ],
)
def test_invalid_window_or_size_is_rejected(window, size, message):
    with pytest.raises(ifsgen.IfsgenError, match=message):
        render(RIGHT_SIERPINSKI, window, size)


def test_only_planar_affine_models_are_rendered(moons):
    with pytest.raises(ifsgen.IfsgenError, match="model=affine"):
        ifsgen.fit(moons[:200], train={"steps": 0}).render()
    with pytest.raises(ifsgen.IfsgenError, match="this one is 3-D"):
        render("menger")
