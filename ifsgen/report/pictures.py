"""Grids of images, plots of point sets, and animations."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from PIL import Image

from ifsgen.report.fonts import get_text_properties, replace_missing_glyphs
from ifsgen.report.plotting import BLUE, GRAY, ORANGE, create_figure, render_figure

MAX_UPSCALED_TILE_SIDE = 56  # pixels; smaller images are enlarged by an integer factor up to this
BRANCH_COLORMAP = colormaps["tab10"]
DATA_COLOR = "#555b64"  # for data in a panel of its own, where GRAY would be too faint
HISTOGRAM_BIN_COUNT = 300
MAX_AXIS_LABEL_LENGTH = 60  # fits along a panel
FRAME_DURATION_MS = 300
LAST_FRAME_DURATION_MS = 1500


def grid(images: np.ndarray, columns: int | None = None) -> Image.Image:
    """Tile images into one image, with a border of one pixel around each.

    Args:
        images: A uint8 array of shape `(image_count, height, width, channel_count)`. Three channels are RGB and four
            are RGBA. Any other number is averaged to grayscale.
        columns: The number of images in a row. By default the grid is about square.
    """
    image_count, height, width, channel_count = images.shape
    column_count = columns or math.ceil(image_count**0.5)
    if channel_count not in (3, 4):
        images = images.mean(3, keepdims=True).astype(np.uint8).repeat(3, axis=3)
        channel_count = 3

    zoom = max(1, MAX_UPSCALED_TILE_SIDE // max(height, width))
    tiles = images.repeat(zoom, axis=1).repeat(zoom, axis=2)
    empty_tile_count = -image_count % column_count
    border_value = 255 if channel_count == 3 else 0  # white or transparent
    tiles = np.pad(tiles, ((0, empty_tile_count), (1, 1), (1, 1), (0, 0)), constant_values=border_value)

    pixels = tiles.reshape(-1, column_count, *tiles.shape[1:]).swapaxes(1, 2)
    return Image.fromarray(pixels.reshape(-1, column_count * tiles.shape[2], channel_count))


def get_branch_colors(branch_count: int) -> list[str]:
    """Return the hex colors that `PointPlotter.plot_over_data` gives to the first `branch_count` branches."""
    return [to_hex(BRANCH_COLORMAP(branch % BRANCH_COLORMAP.N)) for branch in range(branch_count)]


def get_projections(dimension: int) -> list[list[int]]:
    """Return the coordinates of each panel: three views in 3-D, and otherwise the first one or two coordinates."""
    if dimension == 3:
        return [[0, 1], [0, 2], [1, 2]]
    return [[0]] if dimension == 1 else [[0, 1]]


def _choose_marker_size(axes: Any, points: np.ndarray) -> float:
    """Choose larger markers for fewer distinct points, so that a collapsed attractor is visible."""
    # Points count as identical if they agree to 0.1% of the extent of the axes.
    resolution = 1e-3 * np.ptp([axes.get_xlim(), axes.get_ylim()], axis=1)
    distinct_count = len(np.unique(np.round(points[:2000] / resolution), axis=0))
    if distinct_count < 20:
        return 12
    return 4 if distinct_count < 1000 else 2.2


class PointPlotter(NamedTuple):
    """Plots point sets in the coordinates of a data set: a histogram in 1-D, and otherwise scatter plots.

    All point arrays have the shape `(point_count, dimension)`.

    Attributes:
        data: The data, which determines the axis limits.
        column_names: The axis labels, if the coordinates have names.
        equal_aspect: Whether all coordinates have the same unit.
    """

    data: np.ndarray
    column_names: list[str] | None
    equal_aspect: bool

    @property
    def projections(self) -> list[list[int]]:
        """The coordinates that each panel shows."""
        return get_projections(self.data.shape[1])

    def plot_beside_data(self, samples: np.ndarray) -> Image.Image:
        """Plot `samples` and the data in separate panels with the same limits."""
        figure, (sample_panels, data_panels) = self._create_figure(point_set_count=2)
        self._set_limits(sample_panels, samples)
        self._set_limits(data_panels, samples)
        self._draw_points(sample_panels, samples, BLUE, title="Samples")
        self._draw_points(data_panels, self.data, DATA_COLOR, title="Training data")
        return render_figure(figure)

    def plot_over_data(self, points: np.ndarray, branch_indices: np.ndarray | None) -> Image.Image:
        """Plot `points` on top of the data, colored by `branch_indices`, of shape `(point_count,)`, if given."""
        figure, (panels,) = self._create_figure()
        self._set_limits(panels, points)
        self._draw_points(panels, self.data, GRAY)
        if branch_indices is None or self.data.shape[1] == 1:
            self._draw_points(panels, points, BLUE)
        else:
            self._draw_branch_points(panels, points, branch_indices)
        return render_figure(figure)

    def plot_points(self, points: np.ndarray, title: str) -> Image.Image:
        """Plot only `points`, within the limits of the data."""
        figure, (panels,) = self._create_figure()
        self._set_limits(panels)
        self._draw_points(panels, points, BLUE, title)
        return render_figure(figure)

    def plot_nearest_neighbors(self, samples: np.ndarray, neighbors: np.ndarray) -> Image.Image:
        """Plot each of `samples` with a line to its nearest training point, the same row of `neighbors`."""
        figure, (panels,) = self._create_figure()
        for axes, projection in zip(panels, self.projections, strict=True):
            pairs = np.stack([samples, neighbors])[..., projection]
            if len(projection) == 1:  # each pair gets its own height
                pairs = np.dstack([pairs, np.broadcast_to(np.arange(len(samples)), pairs.shape[:2])])
            axes.plot(pairs[..., 0], pairs[..., 1], color=GRAY)
            axes.plot(*pairs[0].T, "o", color=BLUE, markerfacecolor="none", label="Sample")
            axes.plot(*pairs[1].T, "x", color=ORANGE, markersize=4, label="Nearest training point")
        panels[0].legend(frameon=False)
        return render_figure(figure)

    def _create_figure(self, point_set_count: int = 1) -> tuple[Figure, np.ndarray]:
        """Create a figure with labeled axes, and return the axes in the shape `(point_set_count, projection_count)`."""
        dimension = self.data.shape[1]
        if dimension == 3:
            figure, panels = create_figure(3, panel_width=3.6, panel_height=3.7, row_count=point_set_count)
        elif point_set_count == 1:
            figure, panels = create_figure(panel_width=6.5, panel_height=4.5)
        else:
            figure, panels = create_figure(point_set_count)
        if dimension > 3:
            figure.supxlabel(f"Only the first 2 of {dimension:,} coordinates are shown.", fontsize=10)

        names = self.column_names
        if not names and dimension == 3:
            names = ["x", "y", "z"]
        if names:
            for axes, projection in zip(panels, self.projections * point_set_count, strict=True):
                for set_label, column in zip((axes.set_xlabel, axes.set_ylabel), projection, strict=False):
                    label = replace_missing_glyphs(names[column][:MAX_AXIS_LABEL_LENGTH], f"column {column + 1}")
                    set_label(label, **get_text_properties(label))
        return figure, np.reshape(panels, (point_set_count, -1))

    def _set_limits(self, panels: np.ndarray, *point_sets: np.ndarray) -> None:
        """Set limits that contain the central 99.6% of the data and of each point set, which excludes outliers."""
        quantiles = [np.quantile(points[:, :3], [0.002, 0.998], axis=0) for points in (self.data, *point_sets)]
        low = np.min(quantiles, axis=(0, 1))
        high = np.max(quantiles, axis=(0, 1))
        extents = high - low
        if len(panels) == 3 and self.equal_aspect:  # the three views share one scale
            margins = (1.16 * extents.max() - extents) / 2
        else:
            margins = np.where(extents > 0, 0.08 * extents, 1)

        for axes, projection in zip(panels, self.projections, strict=True):
            for set_limits, column in zip((axes.set_xlim, axes.set_ylim), projection, strict=False):
                set_limits(low[column] - margins[column], high[column] + margins[column])
            if len(projection) == 2 and self.equal_aspect:
                axes.set_aspect("equal")

    def _draw_points(self, panels: np.ndarray, points: np.ndarray, color: str, title: str = "") -> None:
        for axes, projection in zip(panels, self.projections, strict=True):
            projected = points[:, projection]
            if len(projection) == 1:
                axes.hist(projected[:, 0], HISTOGRAM_BIN_COUNT, range=axes.get_xlim(), color=color, alpha=0.7)
            else:
                axes.plot(
                    *projected.T, ".", color=color, markersize=_choose_marker_size(axes, projected), markeredgewidth=0
                )
            axes.set_title(title)

    def _draw_branch_points(self, panels: np.ndarray, points: np.ndarray, branch_indices: np.ndarray) -> None:
        color_count = BRANCH_COLORMAP.N
        for axes, projection in zip(panels, self.projections, strict=True):
            projected = points[:, projection]
            axes.scatter(
                *projected.T,
                c=branch_indices % color_count,
                cmap=BRANCH_COLORMAP,
                vmin=0,
                vmax=color_count - 1,
                s=_choose_marker_size(axes, projected) ** 2 / 4,  # matches the "." marker of `_draw_points`
                linewidths=0,
                zorder=3,
            )


def _remove_transparency(frame: Image.Image) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", frame.size, GRAY), frame.convert("RGBA")).convert("RGB")


def write_gif(frames: list[Image.Image], path: Path) -> None:
    """Write a looping GIF that pauses on its last frame. GIF has no partial transparency, so the background is gray."""
    first_frame, *other_frames = map(_remove_transparency, frames)
    durations = [FRAME_DURATION_MS] * len(other_frames) + [LAST_FRAME_DURATION_MS]
    first_frame.save(path, "GIF", save_all=True, append_images=other_frames, duration=durations, loop=0)
