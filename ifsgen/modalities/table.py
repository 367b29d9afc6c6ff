"""Tables: rows whose columns are modeled, plotted and evaluated one by one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ifsgen.config import ReportConfig
from ifsgen.data import Dataset
from ifsgen.data.limits import MAX_COLUMNS
from ifsgen.latent.encoded_dataset import EncodedDataset
from ifsgen.latent.table import column_diagnostics
from ifsgen.modalities.points import PLOT_POINT_COUNT, PointModality
from ifsgen.sampling import Sampler

if TYPE_CHECKING:
    from PIL.Image import Image

    from ifsgen.evaluation.assessment import Assessment

MAX_CLOUD_DIM = 3  # up to this dimension, numeric columns are probably coordinates, whose distances must be preserved
MAX_DIAGNOSED_ROWS = 20_000
# A column is discrete if one value holds this fraction of its rows. A point cloud needs stronger evidence.
DISCRETENESS_THRESHOLD = 0.01
CLOUD_DISCRETENESS_THRESHOLD = 0.05
MAX_ANIMATED_COLUMNS = 8


class TableModality(PointModality):
    """A table that is not a smooth point cloud. Its plots show marginal distributions, and never a single row."""

    default_space = "table"

    def accepts_input(self, data: Any) -> bool:
        return False  # tables are read like points, and their columns then decide the modality

    def matches_dataset(self, dataset: Dataset, training_rows: np.ndarray) -> bool:
        """Return whether a column is categorical, a date, incomplete, discrete, bounded or heavy-tailed."""
        if dataset.kind != self.name or dataset.schema is None:
            return False
        columns = dataset.schema.columns
        if any(column.is_category or column.kind == "date" for column in columns) or np.isnan(dataset.values).any():
            return True
        if len(columns) > MAX_COLUMNS:  # embeddings
            return False

        is_cloud = len(columns) <= MAX_CLOUD_DIM
        threshold = CLOUD_DISCRETENESS_THRESHOLD if is_cloud else DISCRETENESS_THRESHOLD
        for column, values in zip(columns, dataset.values[training_rows[:MAX_DIAGNOSED_ROWS]].T, strict=True):
            if column.kind != "continuous" and column_diagnostics.is_discrete(values, threshold):
                return True
            if is_cloud:
                continue
            if column_diagnostics.has_hard_bound(values) or column_diagnostics.is_heavy_tailed(values):
                return True
        return False

    def matches_run(self, data: EncodedDataset) -> bool:
        return data.space.is_table

    def plot_samples(self, sampler: Sampler, samples: np.ndarray) -> Image:
        return _plot_marginals(sampler, samples, {})

    def create_frame_plotter(self, sampler: Sampler) -> Callable[[np.ndarray, str], Image]:
        first_column = sampler.data.space.get_schema().names[0]
        return lambda rows, caption: _plot_marginals(sampler, rows, {first_column: caption}, MAX_ANIMATED_COLUMNS)

    def plot_for_report(self, sampler: Sampler, assessment: Assessment) -> dict[str, Image]:
        """Plot the marginal distribution of each column, with the bound on its error."""
        from ifsgen.evaluation.rounding import format_upper_bound

        captions = {
            name: f"error at most {format_upper_bound(column.bound, 2)}"
            for name, column in (assessment.bound.columns or {}).items()
        }
        samples = sampler.sample_array(PLOT_POINT_COUNT, sampler.config.seed, steps=assessment.burn_in)
        return {"samples": _plot_marginals(sampler, samples, captions)}

    def add_data_metrics(
        self, assessment: Assessment, sampler: Sampler, latent_samples: Tensor | None, config: ReportConfig
    ) -> Assessment:
        """Score decoded samples against held-out rows. Decoded Gaussian noise is the baseline without the IFS."""
        from ifsgen.evaluation.bounds.model_error import MAX_TRAINING_ROWS
        from ifsgen.evaluation.duplicates import find_independent_rows
        from ifsgen.evaluation.metrics.quality import MAX_SCORED_POINTS
        from ifsgen.evaluation.metrics.tables import score_table

        if latent_samples is None:
            return assessment

        data = sampler.data
        training_latents = torch.from_numpy(data.latents[:MAX_TRAINING_ROWS])
        example_latents = torch.from_numpy(data.held_out[: len(data.examples)])
        held_out_rows = data.examples[find_independent_rows(example_latents, training_latents).numpy()]

        samples = sampler.sample_latents(PLOT_POINT_COUNT, sampler.config.seed, steps=assessment.burn_in)
        generator = sampler.create_generator("space alone")
        noise = torch.randn(samples[:MAX_SCORED_POINTS].shape, generator=generator, device=sampler.device)
        scores = score_table(
            data.space.get_schema().columns,
            held_out_rows,
            sampler.decode(training_latents),
            sampler.decode(samples),
            sampler.decode(noise),
        )
        return replace(assessment, table=scores)


def _plot_marginals(
    sampler: Sampler, samples: np.ndarray, captions: dict[str, str], max_columns: int | None = None
) -> Image:
    from ifsgen.report.marginals import plot_marginals

    columns = sampler.data.space.get_schema().columns[:max_columns]
    return plot_marginals(columns, sampler.data.examples if sampler.data.has_rows else None, samples, captions)
