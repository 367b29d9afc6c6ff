"""An image of a fractal gives the same foreground mask, however it was drawn and saved."""

import io

import numpy as np
import pytest
from matplotlib import colormaps, style
from matplotlib.figure import Figure
from PIL import Image, ImageOps
from PIL.ExifTags import Base as Tag
from scipy import ndimage

import ifsgen
from ifsgen.config import DataConfig
from ifsgen.data import from_array, load
from ifsgen.data.fractal_image import reader, segmentation
from ifsgen.errors import IfsgenError
from tests.helpers.clock import install_fake_clock

BLACK = (0, 0, 0)
WHITE = (255, 255, 255)
GREEN = (0, 128, 0)
FERN_HEIGHT = 240
FERN_WIDTH = 130


def compute_kronecker_power(pattern, exponent):
    """Return the mask of a fractal on a lattice, in which each true cell of `pattern` holds a copy of it."""
    mask = np.ones((1, 1), bool)
    for _ in range(exponent):
        mask = np.kron(mask, np.array(pattern, bool))
    return mask


def compute_fern_histogram():
    """Return the number of chaos-game points of Barnsley's fern in each pixel."""
    maps = np.array(
        [
            [0, 0, 0, 0.16, 0],
            [0.85, 0.04, -0.04, 0.85, 1.6],
            [0.2, -0.26, 0.23, 0.22, 1.6],
            [-0.15, 0.28, 0.26, 0.24, 0.44],
        ]
    )
    points = np.zeros((2, 40_000))
    for map_indices in np.random.default_rng(0).choice(4, (40, 40_000), p=[0.02, 0.82, 0.08, 0.08]):
        a, b, c, d, y_offset = maps[map_indices].T
        x, y = points
        points = np.stack([a * x + b * y, c * x + d * y + y_offset])
    x, y = points
    return np.histogram2d(-y, x, (FERN_HEIGHT, FERN_WIDTH), [(-10.3, 0.3), (-2.5, 3)])[0]


FERN_HISTOGRAM = compute_fern_histogram()
FERN = FERN_HISTOGRAM > 0
CARPET_PATTERN = [[1, 1, 1], [1, 0, 1], [1, 1, 1]]
CARPET = compute_kronecker_power(CARPET_PATTERN, 4)
TRIANGLE = compute_kronecker_power([[1, 0], [1, 1]], 7)
MASKS = {
    "fern": FERN,
    "sparse fern": FERN & (np.random.default_rng(0).random(FERN.shape) < 0.05),
    "carpet": CARPET,
    "coarse carpet": compute_kronecker_power(CARPET_PATTERN, 3).repeat(5, 0).repeat(5, 1),
    "carpet with a margin": np.pad(CARPET, 9),
    "triangle": TRIANGLE,
    "triangle with a margin": np.pad(TRIANGLE, 9),
    "disk": np.hypot(*np.mgrid[-50:51, -50:51]) <= 50,
}


def render_mask(mask, foreground=BLACK, background=WHITE):
    return Image.fromarray(np.where(mask[..., None], foreground, background).astype(np.uint8))


def compress_as_jpeg(image):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=75)
    return Image.open(file)


def render_figure(figure):
    file = io.BytesIO()
    figure.savefig(file)
    return Image.open(file)


def plot_fern(plot_kind, decorated):
    """Plot the fern with axes and labels, or at the same position in black on white without them."""
    figure = Figure((4, 3))
    axes = figure.add_axes((0.2, 0.17, 0.55, 0.7), title="Barnsley's fern", xlabel="x", ylabel="y")
    if plot_kind == "imshow":
        image = axes.imshow(FERN, "viridis" if decorated else "binary", aspect="auto", interpolation="nearest")
        figure.colorbar(image, figure.add_axes((0.8, 0.17, 0.03, 0.7), visible=decorated))
    else:
        axes.plot(*np.nonzero(FERN.T), ",", color="green" if decorated else "black")

    if plot_kind == "grid":
        axes.grid()
        axes.tick_params(direction="in", top=True, right=True)
    axes.spines[["top", "right"]].set_visible(plot_kind != "two spines")
    if not decorated:
        axes.set_title("")
        axes.set_axis_off()
    return render_figure(figure)


def load_picture(path, **settings):
    return load(DataConfig(name="picture", path=str(path), **settings), 0)


def read_mask(image):
    return from_array(image).foreground_mask


def assert_masks_close(actual, expected, min_iou):
    """Assert that few pixels of either mask are over one pixel from the other, and that their IoU is high enough."""
    max_outlier_count = 0.01 * expected.sum()
    assert (actual & ~ndimage.maximum_filter(expected, 3)).sum() <= max_outlier_count
    assert (expected & ~ndimage.maximum_filter(actual, 3)).sum() <= max_outlier_count
    assert (actual & expected).sum() >= min_iou * (actual | expected).sum()


def test_points_are_the_centers_of_the_foreground_pixels_with_y_up(tmp_path):
    path = tmp_path / "a.png"
    render_mask(FERN).save(path)
    dataset = load_picture(path)

    rows, columns = np.nonzero(FERN)
    np.testing.assert_array_equal(dataset.values, np.c_[columns + 0.5, FERN_HEIGHT - rows - 0.5])
    assert dataset.schema is None
    assert dataset.notes == [f"Used white as the background of {path}, which leaves {len(rows):,} foreground pixels."]


@pytest.mark.parametrize("name", MASKS)
def test_mask_does_not_depend_on_the_colors(name):
    mask = MASKS[name]
    width = mask.shape[1]
    three_stripes = np.array([(255, 0, 0), (0, 0, 255), (255, 220, 0)])[np.arange(width) * 3 // width]
    transparent_noise = np.random.default_rng(0).integers(0, 256, (*mask.shape, 4)) * [1, 1, 1, 0]
    color_pairs = [
        (BLACK, WHITE),
        ((0, 0, 255), BLACK),
        ((235, 235, 235), (250, 250, 250)),
        (three_stripes, BLACK),
        ((*BLACK, 255), transparent_noise),
        ((*WHITE, 255), transparent_noise),
    ]
    for foreground, background in color_pairs:
        np.testing.assert_array_equal(read_mask(render_mask(mask, foreground, background)), mask)


def test_mask_does_not_depend_on_the_file_format(tmp_path):
    image = render_mask(FERN)
    exif = Image.Exif()
    exif[Tag.Orientation] = 6
    image.convert("1").save(tmp_path / "1_bit.png")
    image.convert("P").save(tmp_path / "palette.gif", transparency=0)
    image.convert("CMYK").save(tmp_path / "cmyk.tif")
    Image.fromarray(FERN.astype(np.uint16) * 4000 + 300).save(tmp_path / "16_bit.png")
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "rotated.png", exif=exif)

    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(load_picture(path).foreground_mask, FERN, err_msg=path.name)
        with Image.open(path) as opened_image:
            np.testing.assert_array_equal(read_mask(opened_image), FERN, err_msg=path.name)


@pytest.mark.parametrize("colormap", ["viridis", "Greens", "hot"])
@pytest.mark.parametrize("transform", [np.log1p, np.asarray])
def test_every_level_of_a_density_plot_is_foreground(colormap, transform):
    density = transform(FERN_HISTOGRAM)
    pixels = colormaps[colormap](density / density.max(), bytes=True)
    np.testing.assert_array_equal(read_mask(Image.fromarray(pixels)), (pixels != pixels[0, 0]).any(2))


@pytest.mark.parametrize("name", ["fern", "sparse fern", "carpet", "triangle with a margin"])
def test_jpeg_compression_adds_few_pixels_and_keeps_isolated_points(name):
    expected = MASKS[name]
    mask = read_mask(compress_as_jpeg(render_mask(expected, GREEN)))
    assert (mask & ~expected).sum() < 0.05 * expected.sum()
    assert mask[expected].mean() > 0.99


@pytest.mark.parametrize(("x_scale", "y_scale", "is_jpeg"), [(1.5, 1, True), (0.6, 0.6, False), (3, 3, False)])
def test_resizing_neither_erases_nor_widens_thin_lines(x_scale, y_scale, is_jpeg):
    size = (round(FERN_WIDTH * x_scale), round(FERN_HEIGHT * y_scale))
    image = render_mask(FERN, GREEN).resize(size, Image.Resampling.LANCZOS)
    mask = read_mask(compress_as_jpeg(image) if is_jpeg else image)

    expected = np.asarray(Image.fromarray(FERN).convert("L").resize(size, Image.Resampling.BILINEAR)) > 100
    assert_masks_close(mask, expected, min_iou=0.8)

    stem = mask[round(224 * y_scale) : round(232 * y_scale), round(57 * x_scale) : round(62 * x_scale)]
    stem_widths = stem.sum(1)
    assert stem_widths.min() >= 1
    assert stem_widths.max() <= x_scale + 1


@pytest.mark.parametrize("name", ["fern", "sparse fern", "carpet", "triangle", "disk"])
@pytest.mark.parametrize(
    "borders", [[(30, "red")], [(4, "white"), (1, "black"), (9, "white")], [(3, "white"), (99, "black")], [(9, "#eee")]]
)
def test_frame_is_dropped_and_straight_edges_are_kept(name, borders):
    image = render_mask(MASKS[name])
    for width, color in borders:
        image = ImageOps.expand(image, width, color)

    dataset = from_array(image)
    np.testing.assert_array_equal(dataset.foreground_mask, np.pad(MASKS[name], sum(width for width, _ in borders)))
    assert "dropped the frame" in dataset.notes[0]


@pytest.mark.parametrize("quarter_turns", range(4))
def test_border_is_dropped_although_a_crop_removed_one_of_its_sides(quarter_turns):
    content = FERN[:, 20:]  # The left border touches the cropped leaves.
    widths = ((1, 1), (1, 0))
    framed = np.rot90(np.pad(content, widths, constant_values=True), quarter_turns)
    np.testing.assert_array_equal(read_mask(render_mask(framed)), np.rot90(np.pad(content, widths), quarter_turns))


@pytest.mark.parametrize("plot_kind", ["scatter", "imshow", "grid", "two spines", "ggplot"])
def test_axes_and_labels_are_dropped(plot_kind):
    with style.context("ggplot" if plot_kind == "ggplot" else "default"):
        dataset = from_array(plot_fern(plot_kind, decorated=True))
        expected = np.asarray(plot_fern(plot_kind, decorated=False).convert("L")) < 128
    assert_masks_close(dataset.foreground_mask, expected, min_iou=0.95)
    assert "dropped the axes" in dataset.notes[0]


@pytest.mark.parametrize("axis_max", [8, 100])
def test_axes_without_a_title_are_dropped_around_a_curve_from_corner_to_corner(axis_max):
    cantor_function = compute_kronecker_power([[1, 0, 1]], 6).cumsum() / 64
    figure = Figure()
    figure.subplots().plot(np.linspace(0, axis_max, len(cantor_function)), cantor_function * axis_max, color="green")
    image = render_figure(figure)

    red, green, *_ = np.moveaxis(np.asarray(image).astype(int), 2, 0)
    assert_masks_close(read_mask(image), green - red > 58, min_iou=0.9)


def test_large_triangle_on_a_lattice_keeps_its_straight_edges():
    mask = compute_kronecker_power([[1, 1], [1, 0]], 10)
    np.testing.assert_array_equal(read_mask(Image.fromarray(mask)), mask)


def test_background_setting_selects_the_nearest_color_of_the_image(tmp_path):
    path = tmp_path / "a.png"
    render_mask(FERN, background=(250, 250, 245)).save(path)
    np.testing.assert_array_equal(load_picture(path, background="white").foreground_mask, FERN)

    inverted_mask = load_picture(path, background="black").foreground_mask
    interior = np.s_[20:220, 20:110]
    assert not inverted_mask[FERN].any()
    np.testing.assert_array_equal(inverted_mask[interior], ~FERN[interior])


@pytest.mark.parametrize(
    ("color", "message"), [("red", "no such color"), ("transparent", "no such color"), ("pale", "set it to a color")]
)
def test_invalid_background_setting_is_rejected(tmp_path, color, message):
    render_mask(FERN, background=(250, 250, 245)).save(tmp_path / "a.png")
    with pytest.raises(IfsgenError, match=message):
        load_picture(tmp_path / "a.png", background=color)


def test_large_image_keeps_its_whole_mask_and_a_fixed_subset_of_its_points(monkeypatch):
    image = compress_as_jpeg(render_mask(FERN))
    expected_mask = read_mask(image)
    monkeypatch.setattr(reader, "MAX_POINT_COUNT", 500)
    monkeypatch.setattr(segmentation, "BAND_PIXEL_COUNT", 1)

    dataset = from_array(image)
    assert_masks_close(dataset.foreground_mask, expected_mask, min_iou=0.99)
    x, y = np.unique(dataset.values, axis=0).astype(int).T
    assert len(x) == 500
    assert dataset.foreground_mask[FERN_HEIGHT - 1 - y, x].all()
    np.testing.assert_array_equal(from_array(image).values, dataset.values)


def test_unusable_images_are_rejected_with_the_cause(tmp_path, monkeypatch):
    Image.new("RGB", (40, 40), "white").save(tmp_path / "blank.png")
    render_mask(np.pad(np.eye(9, dtype=bool), 9)).save(tmp_path / "sparse.png")
    render_mask(FERN).save(tmp_path / "large.png")
    (tmp_path / "truncated.png").write_bytes((tmp_path / "sparse.png").read_bytes()[:60])
    (tmp_path / "text.png").write_text("<svg/>")
    monkeypatch.setattr(reader, "MAX_PIXEL_COUNT", 10_000)

    message_by_file_name = {
        "blank.png": "is blank",
        "sparse.png": "9 foreground pixels",
        "large.png": "resize it",
        "truncated.png": "cannot read",
        "text.png": "use a PNG",
    }
    for file_name, message in message_by_file_name.items():
        with pytest.raises(IfsgenError, match=message):
            load_picture(tmp_path / file_name)


@pytest.mark.parametrize("source_name", ["points", "images"])
def test_other_sources_refer_a_single_image_to_data_picture(tmp_path, source_name):
    render_mask(FERN).save(tmp_path / "a.png")
    with pytest.raises(IfsgenError, match="use data=picture"):
        load(DataConfig(name=source_name, path=str(tmp_path / "a.png")), 0)


@pytest.mark.parametrize(("overrides", "model_name"), [([], "affine"), (["model=moe"], "moe")])
def test_command_defaults_to_the_affine_model(command, overrides, model_name):
    _, output, _ = command("train", *overrides, "data=picture", "--cfg", "job")
    assert f"model:\n  name: {model_name}\n" in output


def test_fit_accepts_a_pil_image(monkeypatch):
    install_fake_clock(monkeypatch)
    model = ifsgen.fit(render_mask(TRIANGLE), {"experts": 3}, train={"steps": 0, "seconds": 0.2})
    assert model.config.model.name == "affine"
    np.testing.assert_array_equal(model.data.picture, TRIANGLE)


def test_fit_accepts_the_path_of_an_image(tmp_path):
    render_mask(TRIANGLE).save(tmp_path / "a.png")
    model = ifsgen.fit(tmp_path / "a.png", {"name": "moe", "experts": 3}, train={"steps": 1})
    assert model.config.model.name == "moe"
    assert model.sample(4).shape == (4, 2)
