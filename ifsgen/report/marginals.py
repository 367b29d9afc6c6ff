"""The marginal distribution of each column of a table, in the real rows and in the samples.

The category labels and the axis ranges come from the samples alone, so a plot reveals no value of a real row that the
model does not generate.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from ifsgen.data.tabular import dates
from ifsgen.data.tabular.schema import Column, format_cell
from ifsgen.report.fonts import get_text_properties, replace_missing_glyphs
from ifsgen.report.plotting import BLUE, GRAY, hide_top_and_right_spines, render_figure

PANEL_WIDTH = 2.9  # inches
PANEL_HEIGHT = 2.5
BIN_COUNT = 30
# These limits keep the panels on the page, and the text within a panel.
MAX_PANELS_PER_ROW = 4
MAX_BAR_COUNT = 12
MAX_TITLE_LENGTH = 32
MAX_BAR_LABEL_LENGTH = 14
MAX_TICK_LABEL_LENGTH = 19  # a date with a time


def plot_marginals(
    columns: list[Column], real_rows: np.ndarray | None, samples: np.ndarray, subtitles: Mapping[str, str]
) -> Image.Image:
    """Plot one panel for each column, with the real rows in gray and the samples in blue.

    Args:
        columns: The columns to plot, which are the first columns of the arrays.
        real_rows: Encoded cells of shape `(row_count, column_count)`, with NaN for missing values, or None to plot only
            the samples.
        samples: Encoded cells of shape `(sample_count, column_count)`.
        subtitles: A second title line for some of the columns, by column name.
    """
    grid_width = min(MAX_PANELS_PER_ROW, len(columns))
    grid_height = math.ceil(len(columns) / grid_width)
    figure = Figure(figsize=(grid_width * PANEL_WIDTH, grid_height * PANEL_HEIGHT), dpi=90)

    for index, column in enumerate(columns):
        # The panels are positioned explicitly, because a layout engine is slow with many of them.
        grid_row, grid_column = divmod(index, grid_width)
        left = (grid_column + 0.17) / grid_width
        bottom = 1 - (grid_row + 0.72) / grid_height
        axes = figure.add_axes((left, bottom, 0.78 / grid_width, 0.52 / grid_height))
        hide_top_and_right_spines(axes)

        real_values = None if real_rows is None else real_rows[:, index]
        if column.is_category or len(np.unique(samples[:, index])) <= MAX_BAR_COUNT:
            _plot_bars(axes, column, real_values, samples[:, index])
        else:
            _plot_histogram(axes, column, real_values, samples[:, index])

        title = replace_missing_glyphs(column.name[:MAX_TITLE_LENGTH], f"column {index + 1}")
        if column.name in subtitles:
            title += f"\n{subtitles[column.name]}"
        axes.set_title(title, fontsize=9, **get_text_properties(title))
        axes.tick_params(labelsize=7)

    return render_figure(figure)


def _drop_missing(values: np.ndarray) -> np.ndarray:
    return values[~np.isnan(values)]


def _format_labels(column: Column, values: np.ndarray, max_length: int) -> list[str]:
    """Format encoded `values`. A category that no font can draw is named by its position in `column.levels`."""
    labels = []
    for value, cell in zip(values, column.decode(values).tolist(), strict=True):
        substitute = f"category {int(value) + 1}" if column.is_category else None
        labels.append(replace_missing_glyphs(format_cell(cell)[:max_length], substitute))
    return labels


def _compute_bar_heights(values: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Return the fraction of `values` at each of `levels`, then of all other values, then of missing values."""
    level_fractions = (values == levels[:, None]).mean(1)
    missing_fraction = np.isnan(values).mean()
    other_fraction = (1 - level_fractions.sum() - missing_fraction).round(9)
    return np.r_[level_fractions, other_fraction, missing_fraction]


def _plot_bars(axes: Any, column: Column, real_values: np.ndarray | None, sampled_values: np.ndarray) -> None:
    """Plot the frequencies of the `MAX_BAR_COUNT` most frequent sampled values."""
    levels, counts = np.unique(_drop_missing(sampled_values), return_counts=True)
    levels = np.sort(levels[np.argsort(-counts, kind="stable")[:MAX_BAR_COUNT]])
    labels = np.array([*_format_labels(column, levels, MAX_BAR_LABEL_LENGTH), "(other)", "(missing)"])
    sampled_heights = _compute_bar_heights(sampled_values, levels)
    real_heights = sampled_heights if real_values is None else _compute_bar_heights(real_values, levels)

    is_nonempty = (real_heights != 0) | (sampled_heights != 0)
    positions = np.arange(is_nonempty.sum())
    if real_values is None:
        axes.bar(positions, sampled_heights[is_nonempty], color=BLUE)
    else:
        axes.bar(positions - 0.2, real_heights[is_nonempty], width=0.4, color=GRAY)
        axes.bar(positions + 0.2, sampled_heights[is_nonempty], width=0.4, color=BLUE)
    axes.set_xticks(positions, labels[is_nonempty].tolist(), rotation=40, ha="right", **get_text_properties(*labels))


def _compute_linear_edges(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Return about `BIN_COUNT` bins of equal width over `[low, high]`, aligned to the grid of rounded `values`."""
    levels = np.unique(values.clip(low, high))
    if len(levels) > 5 * BIN_COUNT:
        return np.linspace(low, high, BIN_COUNT + 1)
    # Bins that contained unequal numbers of grid values would show a spurious periodic pattern.
    grid_step = np.diff(levels).min()
    bin_width = grid_step * np.ceil((high - low) / grid_step / BIN_COUNT)
    return np.arange(low - grid_step / 2, high + bin_width, bin_width)


def _set_date_ticks(axes: Any, column: Column, low: float, high: float) -> None:
    ticks = np.linspace(low, high, 3).round()
    if high - low > 30 * dates.SECONDS_PER_DAY and not column.is_duration:
        labels = dates.format_timestamps(ticks, "%Y-%m-%d", None).tolist()
    else:
        labels = _format_labels(column, ticks, MAX_TICK_LABEL_LENGTH)
    axes.set_xticks(ticks, labels, rotation=20, ha="right", **get_text_properties(*labels))


def _plot_histogram(axes: Any, column: Column, real_values: np.ndarray | None, sampled_values: np.ndarray) -> None:
    """Plot the histograms over the central 99% of the sampled values."""
    present_samples = _drop_missing(sampled_values)
    low, lower_quartile, upper_quartile, high = np.quantile(present_samples, [0.005, 0.25, 0.75, 0.995])
    if low >= high:
        low = present_samples.min()
        high = present_samples.max()

    # On a linear axis, heavy tails would put most values into one bin. A log axis suits them if they start near 0.
    interquartile_range = upper_quartile - lower_quartile
    has_heavy_tails = high - low > 30 * interquartile_range > 0
    if column.kind != "date" and has_heavy_tails and abs(lower_quartile) < 3 * interquartile_range:
        scale = interquartile_range / 20
        edges = scale * np.sinh(np.linspace(np.arcsinh(low / scale), np.arcsinh(high / scale), BIN_COUNT + 1))
        axes.set_xscale("symlog", linthresh=10 ** np.ceil(np.log10(scale)))
    else:
        edges = _compute_linear_edges(present_samples, low, high)

    if real_values is not None:
        real_counts, _ = np.histogram(_drop_missing(real_values), edges)
        axes.stairs(real_counts / len(real_values), edges, fill=True, color=GRAY)
    sampled_counts, _ = np.histogram(present_samples, edges)
    axes.stairs(sampled_counts / len(sampled_values), edges, color=BLUE, linewidth=1.4)
    axes.set_xlim(edges[0], edges[-1])
    if column.kind == "date":
        _set_date_ticks(axes, column, low, high)

    named_values = {"data": real_values, "samples": sampled_values}
    missing_fractions = {name: np.isnan(values).mean() for name, values in named_values.items() if values is not None}
    if any(missing_fractions.values()):
        descriptions = [f"{fraction:.1%} of {name}" for name, fraction in missing_fractions.items()]
        axes.set_xlabel(f"Missing: {', '.join(descriptions)}", fontsize=7)
