"""The colors and matplotlib helpers that all plots share. Nothing here uses pyplot or its global state."""

from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

BLUE = "#2563a8"  # samples and the model
ORANGE = "#d9731a"  # highlights and rejected points
GRAY = "#b9bec6"  # reference data in the background


def hide_top_and_right_spines(axes: Any) -> None:
    axes.spines[["top", "right"]].set_visible(False)


def create_figure(
    column_count: int = 1, panel_width: float = 5.0, panel_height: float = 4.0, row_count: int = 1
) -> tuple[Figure, list[Any]]:
    """Create a figure with a grid of panels, and return it with their axes in row-major order. Sizes are in inches."""
    figure = Figure(figsize=(column_count * panel_width, row_count * panel_height), dpi=100, layout="constrained")
    panels = list(figure.subplots(row_count, column_count, squeeze=False).flat)
    for axes in panels:
        hide_top_and_right_spines(axes)
    return figure, panels


def render_figure(figure: Figure) -> Image.Image:
    """Rasterize `figure` to an RGB image."""
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
