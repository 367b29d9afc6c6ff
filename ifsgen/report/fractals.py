"""The files of the `construct` and `check` commands: plots of attractors, of the sets C_k and of checked points."""

import json
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure, SubFigure
from mpl_toolkits.mplot3d.art3d import Poly3DCollection
from scipy.spatial import ConvexHull

from ifsgen.constructor import AffineSystem, Polytope, resolve
from ifsgen.constructor.construction import Construction, build_construction
from ifsgen.constructor.nice_sets import DEFAULT_DELTA
from ifsgen.constructor.polytope import stack_vertices
from ifsgen.constructor.validation import validate_level, validate_points
from ifsgen.errors import IfsgenError, translate_write_errors
from ifsgen.evaluation.check import Check
from ifsgen.evaluation.data_check import DataCheck
from ifsgen.report.fonts import get_text_properties, replace_missing_glyphs
from ifsgen.report.pictures import get_projections
from ifsgen.report.plotting import BLUE, GRAY, ORANGE, create_figure, hide_top_and_right_spines

DESCRIPTION_FILE = "construct.json"
PLOT_FILE = "construct.png"
NETWORK_FILE = "phi.safetensors"

LIGHT_BLUE = "#6cc3d5"
# These two bound the time that matplotlib takes.
MAX_DRAWN_POINTS = 200_000
MAX_DRAWN_VERTICES = 100_000  # over all cells of one plot
# Above these counts, large markers would hide the structure of the set.
MAX_LARGE_MARKERS = 2000
MAX_LARGE_REJECTED_MARKERS = 500

# The vertical positions of the rows of ticks in the plot of a 1-D check.
_REJECTED_ROW = 0
_ACCEPTED_ROW = 1
_ATTRACTOR_ROW = 2


def _draw_points(
    axes: Any, points: np.ndarray, color: str, label: str | None = None, row: float = 0, allow_large: bool = True
) -> None:
    """Draw a scatter plot, or in 1-D a row of ticks at the height `row`.

    If `allow_large` is true, few or identical points get large markers, so that they are visible.
    """
    points = points[:: 1 + len(points) // MAX_DRAWN_POINTS]
    dimension = points.shape[1]
    style = {"color": color, "label": label, "linestyle": "none"}
    if dimension == 1:
        axes.plot(points[:, 0], np.full(len(points), row), marker="|", markersize=45, markeredgewidth=0.5, **style)
        return

    is_large = allow_large and (len(points) <= MAX_LARGE_MARKERS or not np.ptp(points, axis=0).any())
    coordinates = points.T if dimension == 3 else points.T[:2]
    axes.plot(*coordinates, marker="o", markersize=4 if is_large else 0.9, markeredgewidth=0, **style)


def _set_equal_aspect(axes: Any, dimension: int) -> None:
    axes.autoscale_view()
    if dimension > 1:
        axes.set_aspect("equal", adjustable="box" if dimension == 3 else "datalim")


def _save_figure(figure: Figure, path: Path) -> None:
    if path.suffix.lower()[1:] not in figure.canvas.get_supported_filetypes():
        raise IfsgenError(f"cannot infer the image format of {path}; end the name with .png, .svg or .pdf")
    with translate_write_errors(path):
        figure.savefig(path, dpi=130)


def _get_cell_vertices(system: AffineSystem, part: Polytope, level: int) -> np.ndarray:
    """Return the vertices of the images of `part` at `level`, of shape `(cell_count, vertex_count, dimension)`."""
    return system.words(level).map_points(part.vertices)


def _get_projected_outline(vertices: np.ndarray) -> np.ndarray:
    """Return the outline of a cell in its first two coordinates."""
    try:
        return Polytope.hull(vertices[:, :2]).vertices
    except IfsgenError:  # a singular map has flattened the cell
        return vertices[:, :2]


def _draw_polygons(axes: Any, outlines: list[np.ndarray]) -> None:
    # The thin edge keeps a cell visible when it is smaller than a pixel.
    axes.add_collection(PolyCollection(outlines, facecolors=BLUE, edgecolors=BLUE, linewidths=0.25))


def _draw_intervals(axes: Any, system: AffineSystem, parts: list[Polytope], max_level: int) -> None:
    """Draw the 1-D sets from C₀ to the one at `max_level`, each as a row of rectangles."""
    rectangles = [
        np.c_[endpoints[[0, 1, 1, 0]], level + np.array([-0.3, -0.3, 0.3, 0.3])]
        for level in range(max_level + 1)
        for part in parts
        for endpoints in _get_cell_vertices(system, part, level)
    ]
    axes.set(ylim=(max_level + 0.7, -0.7), yticks=range(0, max_level + 1, 1 + max_level // 20), ylabel="Level")
    _draw_polygons(axes, rectangles)


def _draw_polyhedra(axes: Any, system: AffineSystem, parts: list[Polytope], level: int) -> None:
    """Draw 3-D cells as shaded triangles, in one collection so that they are sorted by depth together."""
    triangles = np.concatenate(
        [
            _get_cell_vertices(system, part, level)[:, ConvexHull(part.vertices).simplices].reshape(-1, 3, 3)
            for part in parts
        ]
    )
    normals = np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])
    light_direction = [0.2, -0.5, 0.84]
    brightness = np.abs(normals @ light_direction) / np.linalg.norm(normals, axis=1).clip(1e-300)
    colors = np.array([0.05, 0.2, 0.42]) + brightness[:, None] * [0.5, 0.55, 0.55]  # from dark to light blue
    axes.add_collection3d(Poly3DCollection(triangles, facecolors=colors, edgecolors=colors, linewidths=0.2))


def _draw_cells(axes: Any, system: AffineSystem, parts: list[Polytope], level: int) -> None:
    """Draw the images of the polytopes `parts` under all words of length `level`."""
    if system.dimension == 1:
        _draw_intervals(axes, system, parts, level)
    elif system.dimension == 3:
        _draw_polyhedra(axes, system, parts, level)
    else:
        outlines = [cell for part in parts for cell in _get_cell_vertices(system, part, level)]
        if system.dimension > 3:
            outlines = [_get_projected_outline(cell) for cell in outlines]
        _draw_polygons(axes, outlines)
    _set_equal_aspect(axes, system.dimension)


def _find_drawable_level(system: AffineSystem, parts: list[Polytope], k: int) -> int:
    """Return the deepest level up to `k` whose cells have at most `MAX_DRAWN_VERTICES` vertices, or else 0."""
    max_word_count = MAX_DRAWN_VERTICES / len(stack_vertices(parts))
    level = k
    while level > 0 and system.map_count**level > max_word_count:
        level -= 1
    return level


def _create_construction_figure(heading: str, titles: list[str], dimension: int) -> tuple[Figure, list[Any]]:
    """Create a figure with one panel for each of `titles`, suitable for points of `dimension` coordinates."""
    panel_count = len(titles)
    figure, panels = create_figure(panel_count, panel_width=5.5 if panel_count > 1 else 8.25, panel_height=6)
    heading = replace_missing_glyphs(textwrap.fill(heading, 62 * panel_count), "Affine system")
    figure.suptitle(heading, fontsize=11, **get_text_properties(heading))

    title_suffix = f"\n(coordinates 1 and 2 of {dimension})" if dimension > 3 else ""
    for index, title in enumerate(titles):
        if dimension == 1:
            panels[index].set_yticks([])
        elif dimension == 3:
            panels[index].remove()
            panels[index] = figure.add_subplot(1, panel_count, index + 1, projection="3d", computed_zorder=False)
        panels[index].set_title(title + title_suffix, fontsize=10)
    return figure, panels


def _write_construction_plot(construction: Construction, path: Path) -> int | None:
    """Plot the cells of one level beside the attractor. Return that level, or None if there is no C₀ to draw."""
    system = construction.system
    heading = f"There is no φ_k: {construction.failure_reason}" if construction.failure_reason else system.name
    attractor_title = "The attractor, sampled by the chaos game"

    if construction.parts is None:
        level = None
        figure, (attractor_axes,) = _create_construction_figure(heading, [attractor_title], system.dimension)
    else:
        level = _find_drawable_level(system, construction.parts, construction.k)
        cell_title = f"The set C_{level}"
        if level < construction.k:
            cell_title += f" (C_{construction.k} has too many cells to draw)"
        titles = [cell_title, attractor_title]
        figure, (cell_axes, attractor_axes) = _create_construction_figure(heading, titles, system.dimension)
        _draw_cells(cell_axes, system, construction.parts, level)

    _draw_points(attractor_axes, construction.samples, BLUE)
    _set_equal_aspect(attractor_axes, system.dimension)
    _save_figure(figure, path)
    return level


def construct(
    system: AffineSystem, k: int, out: Path, *, recurrent: bool = True, delta: float = DEFAULT_DELTA, lift: bool = False
) -> dict[str, Any]:
    """Write `phi.safetensors`, `construct.json` and `construct.png` to the existing directory `out`.

    The other arguments are those of `ifsgen.constructor.indicator`. For a system that has no φ_k, only the last two
    files are written, and the key `reason` gives the cause.

    Returns:
        The content of `construct.json`.
    """
    system = resolve(system)
    k = validate_level(k)
    out = Path(out)
    if not out.is_dir():
        raise IfsgenError(f"out={out} is not a directory; create it first")

    construction = build_construction(system, k, recurrent=recurrent, delta=delta, lift=lift)
    drawn_level = _write_construction_plot(construction, out / PLOT_FILE)
    if construction.network is not None:
        construction.network.save(out / NETWORK_FILE)

    description = {
        **construction.describe_system(),
        "network": None if construction.network is None else NETWORK_FILE,
        "picture": PLOT_FILE,
        "drawn_k": drawn_level,
        **construction.describe_network(),
    }
    with translate_write_errors(out / DESCRIPTION_FILE):
        (out / DESCRIPTION_FILE).write_text(json.dumps(description, indent=2) + "\n", encoding="utf-8")
    return description


def _draw_checked_points(axes: Any, result: Check | DataCheck, projection: list[int]) -> None:
    """Draw the tested points over the attractor in the coordinates `projection`, with the failures on top."""
    points = result.tested_points[:, projection]
    has_network = bool(result.accepted)
    is_sample_check = isinstance(result, Check)
    accepted_label = f"Accepted by φ_{result.k}" if has_network else "Near the attractor"
    nearby_label = "Accepted within half a pixel" if is_sample_check else "Accepted within the tolerance"
    rejected_label = f"Rejected by φ_{result.k}" if has_network and is_sample_check else "Too far from the attractor"

    def draw_subset(is_selected: np.ndarray, color: str, label: str, row: int, allow_large: bool) -> None:
        _draw_points(axes, points[is_selected], color, f"{label} ({is_selected.sum():,})", row, allow_large)

    has_few_points = len(points) <= MAX_LARGE_MARKERS
    has_few_rejected = has_few_points or result.is_rejected.sum() <= MAX_LARGE_REJECTED_MARKERS
    _draw_points(axes, result.attractor_points[:, projection], GRAY, "Attractor", _ATTRACTOR_ROW)
    draw_subset(~(result.is_rejected | result.is_accepted_nearby), BLUE, accepted_label, _ACCEPTED_ROW, has_few_points)
    if result.is_accepted_nearby.any():
        draw_subset(result.is_accepted_nearby, LIGHT_BLUE, nearby_label, _ACCEPTED_ROW, has_few_points)
    draw_subset(result.is_rejected, ORANGE, rejected_label, _REJECTED_ROW, has_few_rejected)
    if result.gap > result.gap_allowed:
        _draw_points(axes, result.missed_points[:, projection], "black", "Attractor not covered", _ATTRACTOR_ROW)

    if len(projection) == 1:
        axes.set(ylim=(_REJECTED_ROW - 0.5, _ATTRACTOR_ROW + 0.5), yticks=[])
    _set_equal_aspect(axes, len(projection))


def _draw_level_fractions(axes: Any, result: Check | DataCheck) -> None:
    """Plot the fractions of accepted points and of covered cells against the level, if there are any."""
    if isinstance(result, Check) and result.covered:
        axes.plot(list(result.covered), list(result.covered.values()), "s--", color="black", label="Cells covered")
    if result.accepted:
        axes.plot(list(result.accepted), list(result.accepted.values()), "o-", color=BLUE, label="Points accepted")
    if result.is_accepted_nearby.any():
        axes.plot([result.k], [result.accepted_nearby], "D", color=LIGHT_BLUE, label="Accepted with tolerance")

    axes.set(xlabel="Level k", ylim=(-0.03, 1.03), xticks=range(1, result.k + 1, 1 + result.k // 20))
    axes.set_title("Fractions at each level", fontsize=10)
    if axes.lines:
        axes.legend(frameon=False)
    else:
        axes.set_visible(False)


def _get_check_title(result: Check | DataCheck) -> str:
    if isinstance(result, DataCheck):
        return f"The {result.subject} over the learned attractor"
    if result.frame:
        return f"The samples, aligned with the attractor of {result.system}"
    return f"The samples over the attractor of {result.system}"


def _draw_check_row(subfigure: SubFigure, result: Check | DataCheck) -> None:
    """Draw the verdict, the points (in three views from 3-D on), and the fractions at each level."""
    dimension = result.tested_points.shape[1]
    projections = get_projections(min(dimension, 3))
    *point_panels, fraction_axes = subfigure.subplots(
        1, len(projections) + 1, width_ratios=[3] * len(projections) + [2]
    )
    verdict = replace_missing_glyphs(textwrap.fill(result.verdict, 70 + 50 * len(projections)))
    subfigure.suptitle(verdict, fontsize=10, **get_text_properties(verdict))

    title = replace_missing_glyphs(_get_check_title(result))
    point_panels[0].set_title(title, fontsize=10, **get_text_properties(title))
    for axes, projection in zip(point_panels, projections, strict=True):
        _draw_checked_points(axes, result, projection)
        hide_top_and_right_spines(axes)
        if dimension > 2:
            axes.set(xlabel=f"Coordinate {projection[0] + 1} of {dimension}", ylabel=f"Coordinate {projection[1] + 1}")

    handles, labels = point_panels[0].get_legend_handles_labels()
    legend = subfigure.legend(handles, labels, loc="outside lower left", ncols=5, frameon=False, fontsize=8)
    for line in legend.get_lines():
        line.set(markersize=7, markeredgewidth=2)

    _draw_level_fractions(fraction_axes, result)
    hide_top_and_right_spines(fraction_axes)


def draw_checks(results: Sequence[Check | DataCheck], path: str | Path) -> None:
    """Write a plot with one row for each result: its points over the attractor, and its fractions at each level.

    The suffix of `path` selects the image format.
    """
    width = 17 if results[0].tested_points.shape[1] > 2 else 11
    figure = Figure(figsize=(width, 6.5 * len(results)), layout="constrained")
    for subfigure, result in zip(figure.subfigures(len(results), squeeze=False)[:, 0], results, strict=True):
        _draw_check_row(subfigure, result)
    _save_figure(figure, Path(path))


def draw_check(samples: np.ndarray, system: AffineSystem, result: Check, path: str | Path) -> None:
    """Write the plot of `draw_checks` for `result = check(samples, system)`.

    Raises:
        IfsgenError: If the shape of `samples` does not match `system` and `result`.
    """
    sample_count = len(validate_points(samples, resolve(system).dimension, "the samples"))
    if sample_count != result.samples:
        raise IfsgenError(
            f"result is a check of {result.samples:,} samples, but samples has {sample_count:,} rows; "
            "give the samples that were checked"
        )
    draw_checks([result], path)
