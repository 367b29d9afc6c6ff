"""The report of one run: `bound.json`, `samples.png` and `report.html`."""

from typing import Any

from PIL import Image

from ifsgen.evaluation.assessment import Assessment
from ifsgen.evaluation.fractal_image_assessment import FractalImageAssessment
from ifsgen.report import charts
from ifsgen.report.affine import ZOOM_FACTOR
from ifsgen.report.page import render_page
from ifsgen.runtime.storage import BOUND_FILE, REPORT_FILE, SAMPLES_FILE, RunDirectory, write_atomically


def _plot_assessment(result: Assessment) -> dict[str, Image.Image]:
    """Plot the charts of `run.html` that apply to `result`."""
    plots = {}
    if len(result.bound.terms["by_k"]) > 1:
        plots["by_k"] = charts.bounds_by_k(result.bound, result.units.length)
    if result.autocorrelation:
        plots["autocorrelation"] = charts.plot_autocorrelation(result.autocorrelation)
    if result.dynamics:
        plots["coupled"] = charts.plot_coupled_chains(result.dynamics.gaps)
    return plots


def write_run_report(
    run_directory: RunDirectory,
    result: Assessment | FractalImageAssessment,
    plots: dict[str, Image.Image],
    history: list[dict[str, Any]],
    *,
    title: str,
    notes: list[str],
    settings: str,
    maps: dict[str, Any] | None,
) -> None:
    """Write `bound.json`, `report.html` and, if `plots` has the key "samples", `samples.png`.

    Args:
        run_directory: The directory to write to.
        result: The evaluation. Its type selects the template.
        plots: Images by the keys that the template shows. `run.html` shows any of "samples", "data",
            "reconstructions", "attractor", "neighbours", "whole" and "zoom". `picture.html` shows any of "picture",
            "collage", "whole" and "zoom".
        history: The training history, for the training curves.
        title: The title of the page.
        notes: The notes of the data reader and of training.
        settings: The run's configuration as YAML.
        maps: The result of `build_map_table` for an affine model, and otherwise None.
    """
    page_plots = plots | {"curves": charts.training_curves(history)}
    if isinstance(result, Assessment):
        template_name = "run.html"
        page_plots |= _plot_assessment(result)
    else:
        template_name = "picture.html"

    if "samples" in plots:
        with write_atomically(run_directory.path / SAMPLES_FILE) as temporary_path:
            plots["samples"].save(temporary_path)
    page = render_page(
        template_name,
        title=title,
        result=result,
        plots=page_plots,
        notes=notes,
        settings=settings,
        maps=maps,
        zoom_factor=ZOOM_FACTOR,
    )
    run_directory.write_json(BOUND_FILE, result.to_json())
    run_directory.write_text(REPORT_FILE, page)
