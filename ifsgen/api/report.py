"""`write_report`: the modality assesses and plots a model, and `ifsgen.report` writes the page."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import yaml

from ifsgen.api.model import Model
from ifsgen.config import ReportConfig, parse_config, to_plain_data
from ifsgen.evaluation.assessment import Assessment
from ifsgen.evaluation.fractal_image_assessment import FractalImageAssessment
from ifsgen.report.run import write_run_report
from ifsgen.runtime.storage import MAPS_FILE, RunDirectory, write_atomically


def write_report(model: Model, path: str | Path, **settings: Any) -> Assessment | FractalImageAssessment:
    """Assess `model`, and write `bound.json`, `samples.png` and `report.html`. The run's seed determines the results.

    Args:
        model: The result of `ifsgen.fit` or `ifsgen.load`. If it has no rows, its source is read again.
        path: The output directory.
        settings: These replace the run's `report.*`, as in `confidence=0.99`.

    Returns:
        The assessment, whose `verdict()` is a few lines to print. For an affine model of a fractal image it has
        `picture` instead of `bound`, and the maps are written to `maps.yaml`.
    """
    # A stored `report.features` is ignored: opening a run must not download a network that its author chose.
    config = parse_config(ReportConfig, asdict(model.config.report) | {"features": None} | settings)
    run_config = replace(model.config, report=config)
    model.data.load_rows()
    report = model.modality.build_report(replace(model.sampler, config=run_config), config)

    output_directory = RunDirectory(path)
    if report.exported_system:
        with write_atomically(output_directory.path / MAPS_FILE) as temporary_path:
            report.exported_system.save(temporary_path)

    run_settings = to_plain_data(run_config)
    write_run_report(
        output_directory,
        report.assessment,
        report.plots,
        model.history,
        title=f"{model.config.model.name} on {model.config.data.name}",
        notes=model.notes,
        settings=yaml.safe_dump(run_settings, sort_keys=False, allow_unicode=True),
        maps=report.map_table,
    )
    return report.assessment
