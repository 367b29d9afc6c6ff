"""Line charts of training, of the bounds, of the autocorrelation, of coupled chains and of a sweep."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ifsgen.evaluation.bounds.model_error import Bound
from ifsgen.evaluation.metrics.autocorrelation import list_lags
from ifsgen.evaluation.metrics.recursion import MAX_MEMORYLESS_AUTOCORRELATION
from ifsgen.report.plotting import BLUE, ORANGE, create_figure, render_figure

GREEN = "#2e8b6a"
DARK_GRAY = "#333840"
MIN_PLOTTED_DISTANCE = 1e-8  # keeps a distance of 0 on a logarithmic axis


class SeriesStyle(NamedTuple):
    label: str
    color: str
    line_style: str


# The keys are those of bound.json. Bounds are in color, and estimates are gray.
WASSERSTEIN_SERIES = {
    "paper": SeriesStyle("One-step collage bound", ORANGE, "-"),
    "k_step": SeriesStyle("k-step collage bound", GREEN, "-"),
    "held_out": SeriesStyle("Held-out collage bound", BLUE, "-"),
    "measured": SeriesStyle("Model samples (estimate)", DARK_GRAY, "-"),
    "floor": SeriesStyle("Sampling floor (estimate)", DARK_GRAY, ":"),
    "one_point": SeriesStyle("Best single point (estimate)", DARK_GRAY, "--"),
}
KERNEL_SERIES = {
    "finite_sample": SeriesStyle("Upper bound for any number of rows", GREEN, "-"),
    "bound": SeriesStyle("Asymptotic upper bound", BLUE, "-"),
    "floor": SeriesStyle("Sampling floor (estimate)", DARK_GRAY, ":"),
    "gaussian": SeriesStyle("Fitted Gaussian (estimate)", DARK_GRAY, "--"),
}
# The keys are the stage and the metric in the training history.
TRAINING_CURVE_TITLES = {
    ("autoencoder", "loss"): "Autoencoder cross-entropy",
    ("sharpening", "loss"): "Decoder perceptual loss",
    ("ifs", "loss"): "IFS collage loss (estimate)",
    ("ifs", "constant"): "Contraction constant (latent norm)",
    ("ifs", "ratio"): "Mean contraction ratio (estimate)",
}


def training_curves(history: list[dict[str, Any]]) -> Image.Image | None:
    """Plot the losses and the contraction in `model.history` against the step. Return None if nothing was trained."""
    curves = {}
    for (stage, metric), title in TRAINING_CURVE_TITLES.items():
        records = [record for record in history if record["stage"] == stage and metric in record]
        if records and records[-1]["step"] > 0:
            curves[title] = [(record["step"], record[metric]) for record in records]
    if not curves:
        return None

    figure, panels = create_figure(len(curves), panel_width=3.6, panel_height=2.8)
    for axes, (title, points) in zip(panels, curves.items(), strict=True):
        axes.plot(*np.transpose(points), ".-", color=BLUE, markersize=2)
        axes.set_title(title, fontsize=11)
        axes.set_xlabel("Training step")
    return render_figure(figure)


def bounds_by_k(bound: Bound, unit: float | None = None) -> Image.Image:
    """Plot the k-step and held-out bounds against k, with the estimates as horizontal lines.

    Args:
        bound: The result of `model.bound()` for a model with a contraction certificate in Wasserstein distance.
        unit: The length of one latent unit in the data's units. By default, distances are in latent units.
    """
    scale = unit or 1
    rows = bound.terms["by_k"]
    step_counts = [row["k"] for row in rows]

    figure, (axes,) = create_figure(panel_width=7.6, panel_height=3.4)
    for name in ("k_step", "held_out"):
        style = WASSERSTEIN_SERIES[name]
        axes.plot(step_counts, [row[name] * scale for row in rows], "o-", label=style.label, color=style.color)
    for name in ("measured", "floor", "one_point"):
        style = WASSERSTEIN_SERIES[name]
        estimate = getattr(bound, name) * scale
        axes.axhline(estimate, color=style.color, linestyle=style.line_style, linewidth=1, label=style.label)

    axes.set(xscale="log", xlabel="Number of steps k", ylabel=f"Wasserstein distance W{bound.order}", ylim=(0, None))
    axes.set_xticks(step_counts, [str(k) for k in step_counts])
    axes.minorticks_off()
    figure.legend(loc="outside right center", frameon=False)
    return render_figure(figure)


def plot_autocorrelation(autocorrelation: list[float]) -> Image.Image:
    """Plot the `autocorrelation` at the lags 1, 2, 4, …, with the limit for a nearly memoryless model."""
    lags = list_lags(len(autocorrelation))
    figure, (axes,) = create_figure(panel_width=6, panel_height=3)
    axes.plot(lags, autocorrelation, "o-", color=BLUE, clip_on=False)
    axes.axhline(MAX_MEMORYLESS_AUTOCORRELATION, color=DARK_GRAY, linestyle=":", linewidth=1)
    axes.set(xscale="log", xlabel="Lag, in steps", ylabel="Autocorrelation (estimate)", ylim=(0, 1))
    axes.set_xticks(lags, [str(lag) for lag in lags])
    axes.minorticks_off()
    return render_figure(figure)


def plot_coupled_chains(distances: list[float]) -> Image.Image:
    """Plot the mean distance between pairs of chains that share their noise, against the step."""
    figure, (axes,) = create_figure(panel_width=6, panel_height=3)
    axes.semilogy(np.maximum(distances, MIN_PLOTTED_DISTANCE), color=BLUE)
    axes.set(xlabel="Step", ylabel="Mean distance (estimate)")
    return render_figure(figure)


class SweepPoint(NamedTuple):
    """The values of one run in one panel of a sweep's chart."""

    group: str  # runs of the same group differ only in their seed
    x: float
    values: dict[str, Any]  # by the keys of WASSERSTEIN_SERIES or KERNEL_SERIES; None where a value does not apply


def _plot_sweep_series(axes: Any, points: list[SweepPoint], name: str, style: SeriesStyle) -> None:
    """Plot the mean of the value `name` in each group, with error bars for the ranges of both coordinates."""
    coordinates_by_group = defaultdict(list)
    for point in points:
        if point.values[name] is not None:
            coordinates_by_group[point.group].append((point.x, point.values[name]))
    if not coordinates_by_group:
        return

    groups = sorted(map(np.array, coordinates_by_group.values()), key=lambda group: group[:, 0].mean())
    means = np.array([group.mean(0) for group in groups]).T
    minima = np.array([group.min(0) for group in groups]).T
    maxima = np.array([group.max(0) for group in groups]).T
    # The absolute value is needed because rounding can put the mean of equal values outside their range.
    x_errors, y_errors = np.abs(np.stack([means - minima, maxima - means], 1))
    axes.errorbar(
        *means,
        y_errors,
        x_errors,
        f"o{style.line_style}",
        color=style.color,
        label=style.label,
        markersize=4,
        capsize=2,
    )


def plot_sweep(
    wasserstein_points: list[SweepPoint], kernel_points: list[SweepPoint], x_label: str, log_x: bool
) -> Image.Image:
    """Plot the estimates and bounds of a sweep's runs.

    Args:
        wasserstein_points: The runs in the panel of Wasserstein distances.
        kernel_points: The runs in the panel of kernel distances, which is omitted if there are none.
        x_label: The name of the horizontal axis.
        log_x: Whether that axis is logarithmic, with a tick at each run's value.
    """
    contents = [("Wasserstein distance", WASSERSTEIN_SERIES, wasserstein_points)]
    if kernel_points:
        contents.append(("Kernel distance (MMD)", KERNEL_SERIES, kernel_points))

    figure, panels = create_figure(len(contents), panel_width=6, panel_height=4.8)
    for axes, (y_label, styles, points) in zip(panels, contents, strict=True):
        for name, style in styles.items():
            _plot_sweep_series(axes, points, name, style)
        axes.set(xlabel=x_label, ylabel=y_label, yscale="log")
        if log_x:
            ticks = sorted({point.x for point in wasserstein_points})
            axes.set_xscale("log")
            axes.set_xticks(ticks, [str(tick) for tick in ticks])
            axes.set_xticks([], minor=True)
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.16), ncols=2, frameon=False, fontsize=8)
    return render_figure(figure)
