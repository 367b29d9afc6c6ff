"""The report that compares the runs of a sweep: `report.html` and `sweep.png`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from ifsgen.config import to_plain_data
from ifsgen.errors import IfsgenError
from ifsgen.report.charts import SweepPoint, plot_sweep
from ifsgen.report.page import render_page
from ifsgen.runtime.migrations import migrate_bound_report
from ifsgen.runtime.storage import BOUND_FILE, REPORT_FILE, RunDirectory, write_atomically

CHART_FILE = "sweep.png"
LATENT_DIMENSION_KEY = "autoencoder.latent"


@dataclass
class SweepRun:
    """One finished run of a sweep.

    Attributes:
        name: The name of its directory.
        seed: Its seed.
        settings: Its configuration by dotted keys, without the seed and `autoencoder.from_run`.
        report: The content of its `bound.json`.
        remarks: Short warnings for its row of the table.
        group: Its values of the settings that the sweep varies, as text. Runs of one group differ only in their seed.
    """

    name: str
    seed: int
    settings: dict[str, Any]
    report: dict[str, Any]
    remarks: list[str]
    group: str = ""

    @property
    def is_fractal_image_fit(self) -> bool:
        return "picture" in self.report


def _flatten_settings(value: Any, path: tuple[str, ...] = ()) -> dict[str, Any]:
    """Return the leaves of nested dicts and lists by their dotted paths."""
    if not isinstance(value, dict | list):
        return {".".join(path): value}
    leaves: dict[str, Any] = {}
    for key, child in value.items() if isinstance(value, dict) else enumerate(value):
        leaves |= _flatten_settings(child, (*path, str(key)))
    return leaves


def _list_remarks(report: dict[str, Any]) -> list[str]:
    remarks = []
    if not report["certified"]:
        remarks.append("not certified")
    if "picture" in report:
        if not report["picture"]["self_similar"]:
            remarks.append("not self-similar")
        return remarks

    if report["vacuous"]:
        remarks.append("vacuous Wasserstein bound")
    if report["quality"] is None:
        remarks.append("chains diverge")
    elif report["quality"]["collapsed"]:
        remarks.append("samples collapsed")
    return remarks


def _load_run(run_directory: RunDirectory) -> SweepRun:
    config = run_directory.read_config()
    settings = _flatten_settings(to_plain_data(config))
    del settings["seed"]
    del settings["autoencoder.from_run"]

    report = run_directory.read_json(BOUND_FILE)
    with run_directory.guard_read(BOUND_FILE):
        report = migrate_bound_report(report)
        remarks = _list_remarks(report)
    return SweepRun(run_directory.path.name, config.seed, settings, report, remarks)


def _find_varied_keys(runs: list[SweepRun]) -> list[str]:
    """Return the settings that differ between runs with the same seed.

    A setting that changes only with the seed, such as a radius that is derived from the data, is not part of the sweep.
    """
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    seed_count = len({run.seed for run in runs})
    return [key for key in keys if len({(run.seed, run.settings.get(key)) for run in runs}) > seed_count]


def _plot_runs(
    runs: list[SweepRun], get_x: Callable[[SweepRun], float | None], x_label: str, log_x: bool
) -> Image.Image | None:
    """Plot the runs for which `get_x` returns a value, or return None if there are none."""
    wasserstein_points = []
    kernel_points = []
    for run in runs:
        x = get_x(run)
        if x is None:
            continue
        wasserstein_points.append(SweepPoint(run.group, x, run.report | run.report["bounds"]))
        if run.report["kernel"]:
            kernel_points.append(SweepPoint(run.group, x, run.report["kernel"]))
    return plot_sweep(wasserstein_points, kernel_points, x_label, log_x) if wasserstein_points else None


def _plot_charts(runs: list[SweepRun], varied_keys: list[str]) -> list[Image.Image]:
    """Plot the runs against the latent dimension if the sweep varies it, and against the contraction constant."""
    charts = []
    if LATENT_DIMENSION_KEY in varied_keys:
        charts.append(_plot_runs(runs, lambda run: run.settings[LATENT_DIMENSION_KEY], "Latent dimension", log_x=True))
    charts.append(_plot_runs(runs, lambda run: run.report["constant"], "Contraction constant", log_x=False))
    return [chart for chart in charts if chart is not None]


def write_sweep_report(sweep_directory: Path, run_directories: list[RunDirectory]) -> None:
    """Write `report.html`, and its first chart as `sweep.png`, from the `bound.json` of each finished run.

    Raises:
        IfsgenError: If none of `run_directories` has a `bound.json`.
    """
    runs = [_load_run(directory) for directory in run_directories if directory.has_file(BOUND_FILE)]
    if not runs:
        raise IfsgenError(f"no run in {sweep_directory} has finished; finish one with resume=.")
    varied_keys = _find_varied_keys(runs)
    for run in runs:
        run.group = " ".join(f"{key}={run.settings[key]}" for key in varied_keys if run.settings.get(key) is not None)

    sampled_runs = [run for run in runs if not run.is_fractal_image_fit]
    charts = _plot_charts(sampled_runs, varied_keys)
    if charts:
        with write_atomically(sweep_directory / CHART_FILE) as temporary_path:
            charts[0].save(temporary_path)

    page = render_page(
        "sweep.html",
        title="Sweep",
        sampled_runs=sampled_runs,
        fractal_image_runs=[run for run in runs if run.is_fractal_image_fit],
        charts=charts,
        unfinished_names=[directory.path.name for directory in run_directories if not directory.has_file(BOUND_FILE)],
    )
    RunDirectory(sweep_directory).write_text(REPORT_FILE, page)
