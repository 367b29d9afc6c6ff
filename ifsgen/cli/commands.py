"""`ifsgen-report`, `ifsgen-check` and `ifsgen-construct`. The arguments are the fields of their schemas."""

from typing import Any

from ifsgen.errors import IfsgenError, translate_write_errors
from ifsgen.runtime.storage import BOUND_FILE, CONFIG_FILE, MODEL_FILE, REPORT_FILE, RunDirectory


def run_report(run: str, device: str, report: dict[str, Any]) -> None:
    """Write the report of a run, or the page that compares the runs of a sweep."""
    directory = RunDirectory(run)
    settings = {key: value for key, value in report.items() if value is not None}
    sweep_runs = [] if directory.has_file(CONFIG_FILE) else _list_sweep_runs(directory)

    if sweep_runs:
        from ifsgen.report.sweep import write_sweep_report

        for sweep_run in sweep_runs:
            if sweep_run.has_file(MODEL_FILE) and (settings or not sweep_run.has_file(BOUND_FILE)):
                _write_run_report(sweep_run, device, settings, is_in_sweep=True)
        write_sweep_report(directory.path, sweep_runs)
    else:
        verdict = _write_run_report(directory, device, settings, is_in_sweep=False)
        print(*verdict, sep="\n")
    print(f"Report: {directory.path / REPORT_FILE}")


def _list_sweep_runs(directory: RunDirectory) -> list[RunDirectory]:
    """List the runs in `directory`, in the numerical order of Hydra's job numbers."""
    paths = [config_path.parent for config_path in directory.path.glob(f"*/{CONFIG_FILE}")]
    return [RunDirectory(path) for path in sorted(paths, key=lambda path: (len(path.name), path.name))]


def _write_run_report(directory: RunDirectory, device: str, settings: dict[str, Any], is_in_sweep: bool) -> list[str]:
    """Write the report of one run, and return its verdict."""
    from ifsgen.api.model import load
    from ifsgen.api.report import write_report

    model = load(directory.path, device)
    if is_in_sweep and not model.modality.has_statistical_bounds(model.sampler):
        settings = {}  # they are meant for the other runs
    with directory.acquire_lock():
        return write_report(model, directory.path, **settings).verdict()


def run_check(run: str, device: str, system: str | None, **options: Any) -> None:
    """Check a run, and write the results to its directory."""
    from ifsgen.api.check import check
    from ifsgen.api.model import load

    result = check(load(run, device), system, **options)
    *file_names, last_file_name = result.save(run)
    print(result.verdict)
    print(f"Wrote {', '.join(file_names)} and {last_file_name} in {RunDirectory(run).path}")


def run_construct(system: str, k: int, out: str, **options: Any) -> None:
    """Build the network φ_k of `system`, and write it to the directory `out`."""
    from ifsgen.constructor import resolve
    from ifsgen.report import fractals

    affine_system = resolve(system)
    directory = RunDirectory(out)
    if directory.has_file("construct.json"):
        raise IfsgenError(f"{directory.path} already holds a construction; choose another out=.")
    with translate_write_errors(directory.path):
        directory.path.mkdir(parents=True, exist_ok=True)

    summary = fractals.construct(affine_system, k, directory.path, **options)
    if summary["reason"]:
        print(f"There is no φ_{k}: {summary['reason']}")
    else:
        print(f"φ_{k} has width {summary['width']} and depth {summary['depth']}.")
    print(f"Wrote {directory.path}")
