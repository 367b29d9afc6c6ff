"""The panels, colors and markers of `PointPlotter`."""

import numpy as np
import pytest
from matplotlib.colors import to_rgb

from ifsgen.report import pictures
from ifsgen.report.pictures import PointPlotter, get_branch_colors

DATA, SAMPLES = np.random.default_rng(0).random((2, 50, 5))


@pytest.fixture(autouse=True)
def return_figures(monkeypatch):
    """Make the plot methods return their matplotlib figure instead of its pixels."""
    monkeypatch.setattr(pictures, "render_figure", lambda figure: figure)


def test_three_columns_are_shown_in_three_projections():
    plotter = PointPlotter(DATA[:, :3], ["a", "b", "c"], True)
    for figure in (plotter.plot_beside_data(SAMPLES[:, :3]), plotter.plot_points(SAMPLES[:, :3], "")):
        for axes, projection in zip(figure.axes[:3], ([0, 1], [0, 2], [1, 2]), strict=True):
            assert np.array_equal(axes.lines[0].get_xydata(), SAMPLES[:, projection])
            assert [axes.get_xlabel(), axes.get_ylabel()] == ["abc"[column] for column in projection]


def test_marker_colors_match_get_branch_colors():
    figure = PointPlotter(DATA[:, :3], None, True).plot_over_data(SAMPLES[:, :3], np.arange(50))
    markers = figure.axes[2].collections[0]
    markers.update_scalarmappable()
    np.testing.assert_allclose(markers.get_facecolors()[:, :3], [to_rgb(color) for color in get_branch_colors(50)])


def test_label_reports_omitted_coordinates():
    assert "first 2 of 5" in PointPlotter(DATA, None, False).plot_beside_data(SAMPLES).get_supxlabel()


@pytest.mark.filterwarnings("error")
def test_marker_size_does_not_depend_on_large_coordinates():
    points = np.random.default_rng(0).random((2000, 2))

    def get_marker_size(points):
        return PointPlotter(points, None, True).plot_points(points, "").axes[0].lines[0].get_markersize()

    utm_origin = [500_000, 4_000_000]  # beyond the range of float16
    assert get_marker_size(100 * points + utm_origin) == get_marker_size(points)
    assert get_marker_size(np.tile(utm_origin, (2000, 1)).astype(float)) > get_marker_size(points)
