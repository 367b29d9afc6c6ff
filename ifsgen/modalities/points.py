"""Points: rows of shape `(D,)` that are modeled, plotted and evaluated as a point cloud."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch

from ifsgen.config import MAX_SEED, ReportConfig
from ifsgen.data import Dataset, from_array, write_samples
from ifsgen.data.arrays import to_numeric_array
from ifsgen.errors import IfsgenError
from ifsgen.latent import PointSpace, Space
from ifsgen.latent.encoded_dataset import EncodedDataset
from ifsgen.latent.principal_whitening import MAX_DENSE_DIM
from ifsgen.latent.whitening import Whitening
from ifsgen.modalities.assessment import suppress_convergence_warning
from ifsgen.modalities.base import CheckOptions, Modality, RunReport
from ifsgen.neighbors import find_nearest_neighbors
from ifsgen.sampling import Sampler
from ifsgen.systems import sampling
from ifsgen.systems.words import extract_affine_maps

if TYPE_CHECKING:
    from PIL.Image import Image

    from ifsgen.constructor import AffineSystem
    from ifsgen.constructor.catalog import SystemLike
    from ifsgen.evaluation.assessment import Assessment
    from ifsgen.evaluation.check import Check
    from ifsgen.evaluation.data_check import DataCheck
    from ifsgen.report.pictures import PointPlotter

PLOT_POINT_COUNT = 20_000
MAX_PLOT_VALUES = 2**23  # limits the product of the point count and the dimension
NEIGHBOR_PLOT_COUNT = 60
AXIS_LIMIT_POINT_COUNT = 2000
LEARNED_SYSTEM = "learned"  # the value of `system=` that selects the model's own maps

# More parents only cost time. Smaller leaves overfit the training rows, and larger ones blur columns such as
# geographic coordinates and prices.
TABLE_SPACE_DEFAULTS = {"parents": 16, "leaf": 15}


class PointModality(Modality):
    """Points in any dimension. The maps of an affine model can be exported, rendered and checked."""

    row_rank = 1
    default_space: ClassVar[str | type[Space]] = "points"
    has_columns = True
    max_plot_count = 10**6

    def accepts_input(self, data: Any) -> bool:
        return True  # as the last resort; `from_array` explains why it cannot read something

    def matches_dataset(self, dataset: Dataset, training_rows: np.ndarray) -> bool:
        return dataset.kind in (self.name, "table")  # `TableModality` has taken the tables that are not point clouds

    def read_input(self, data: Any, types: Mapping[Any, str] | None) -> Dataset:
        """Read points, a table or images. `from_array` distinguishes them, and the dataset selects the modality."""
        return from_array(data, types=types)

    def to_rows(self, data: Any, training_data: EncodedDataset) -> np.ndarray:
        import pandas as pd

        schema = training_data.space.get_schema()
        if isinstance(data, pd.DataFrame):
            return schema.encode(data, by_name=training_data.metadata["columns"] is not None)
        array = to_numeric_array(data)
        if array.ndim > 2:
            return array  # the space rejects it, and names the expected shape
        return schema.encode(pd.DataFrame(array, copy=False), by_name=False)

    def from_rows(self, rows: np.ndarray, training_data: EncodedDataset) -> Any:
        schema = training_data.space.schema
        return schema.decode(rows) if schema else rows

    def get_space_defaults(self, space_name: str) -> Mapping[str, Any]:
        return TABLE_SPACE_DEFAULTS if space_name == "table" else {}

    def write_samples(self, sampler: Sampler, path: Path, n: int, seed: int, **options: Any) -> None:
        write_samples(path, sampler.iter_array_chunks(n, seed, **options), n, sampler.data.space.schema)

    # Plots

    def get_plot_count(self, sampler: Sampler) -> int:
        return min(PLOT_POINT_COUNT, MAX_PLOT_VALUES // sampler.data.space.dim)

    def get_animation_count(self, sampler: Sampler) -> int:
        return self.get_plot_count(sampler) // 2

    def plot_samples(self, sampler: Sampler, samples: np.ndarray) -> Image:
        plotter = self._create_plotter(sampler, samples)
        return plotter.plot_beside_data(samples) if sampler.can_plot_rows else plotter.plot_points(samples, "Samples")

    def create_frame_plotter(self, sampler: Sampler) -> Callable[[np.ndarray, str], Image]:
        """Fix the axis limits of all frames, from samples or, if the chains diverge, from their initial noise."""
        with suppress_convergence_warning():
            if sampler.is_divergent:
                generator = sampler.create_generator("axis limits")
                states = sampling.sample_initial_states(sampler.system, AXIS_LIMIT_POINT_COUNT, generator)
                points = sampler.decode(sampler.contexts.to_points(states))
            else:
                points = sampler.sample_array(AXIS_LIMIT_POINT_COUNT, sampler.config.seed)
        return self._create_plotter(sampler, points).plot_points

    def plot_for_report(self, sampler: Sampler, assessment: Assessment) -> dict[str, Image]:
        """Plot the samples, in 2 or 3 dimensions also by branch, and if allowed their nearest training points."""
        assert assessment.burn_in is not None
        plots = super().plot_for_report(sampler, assessment)

        if sampler.can_plot_rows:
            training_latents = sampler.data.latents
            latents = sampler.sample_latents(NEIGHBOR_PLOT_COUNT, sampler.config.seed, steps=assessment.burn_in).cpu()
            neighbor_indices = find_nearest_neighbors(latents, torch.from_numpy(training_latents), 1).indices.flatten()
            neighbors = sampler.decode(training_latents[neighbor_indices])
            samples = sampler.decode(latents)
            plots["neighbours"] = self._create_plotter(sampler, samples).plot_nearest_neighbors(samples, neighbors)

        if sampler.data.space.shape in ((2,), (3,)):
            points, branch_indices = _sample_points_and_branches(sampler, assessment.burn_in)
            plots["attractor"] = self._create_plotter(sampler, points).plot_over_data(points, branch_indices)
        return plots

    def _create_plotter(self, sampler: Sampler, samples: np.ndarray) -> PointPlotter:
        """Create a plotter whose background is the training data if plots may show it, and otherwise `samples`."""
        from ifsgen.report.pictures import PointPlotter

        data = sampler.data
        points = sampler.decode(data.latents[: self.get_plot_count(sampler)]) if sampler.can_plot_rows else samples
        return PointPlotter(points, data.metadata["columns"], data.space.unit is not None)

    def build_report(self, sampler: Sampler, config: ReportConfig) -> RunReport:
        """Add the maps of an affine model to the report, and in the plane its rendered attractor."""
        from ifsgen.report.affine import build_map_table
        from ifsgen.report.pictures import get_branch_colors

        report = super().build_report(sampler, config)
        try:
            system = self.build_affine_system(sampler)
        except IfsgenError:
            return report
        if system.dimension != 2:
            return report._replace(map_table=build_map_table(system))
        return report._replace(
            plots=report.plots | _render_attractor_and_zoom(system, sampler.data.space.unit is not None),
            map_table=build_map_table(system, get_branch_colors(system.map_count)),
        )

    # Affine systems

    def build_affine_system(self, sampler: Sampler) -> AffineSystem:
        return unwhiten_affine_system(sampler, allow_dropped_columns=False)

    def render_attractor(self, sampler: Sampler, window: Any, size: Any) -> Image:
        from ifsgen.constructor.rendering import render
        from ifsgen.report.affine import mask_to_image

        if extract_affine_maps(sampler.system) is None or sampler.data.space.shape != (2,):
            return super().render_attractor(sampler, window, size)
        window, size = self.resolve_view(sampler, window, size)
        return mask_to_image(render(self.build_affine_system(sampler), window, size))

    def resolve_view(self, sampler: Sampler, window: Any, size: Any) -> tuple[Any, Any]:
        """Apply this modality's defaults to the `window` and the `size` of a rendering."""
        from ifsgen.constructor.rendering import DEFAULT_IMAGE_SIDE

        if window is None and sampler.data.space.unit is None and not isinstance(size, list | tuple):
            side = DEFAULT_IMAGE_SIDE if size is None else size
            return None, [side, side]  # the axes may have different units, so their ratio has no meaning
        return window, size

    def check_attractor(
        self, sampler: Sampler, system: SystemLike | None, options: CheckOptions
    ) -> tuple[DataCheck | None, Check | None]:
        from ifsgen.constructor.validation import validate_number
        from ifsgen.evaluation.checks.inputs import MAX_SAMPLES

        if not all(column.is_numeric for column in sampler.data.space.get_schema().columns):
            raise IfsgenError("this is a model of a table, and a fractal is a set of points; check a run on points.")
        n = validate_number("n", options.n, 1, MAX_SAMPLES)
        seed = sampler.config.seed if options.seed is None else validate_number("seed", options.seed, 0, MAX_SEED)
        known_system = _resolve_known_system(sampler, system, options.align)
        return self.run_checks(sampler, known_system, options._replace(n=n, seed=seed))

    def run_checks(
        self, sampler: Sampler, known_system: AffineSystem | None, options: CheckOptions
    ) -> tuple[DataCheck | None, Check | None]:
        """Check the samples against `known_system`, or if there is none, the data against the learned maps."""
        from ifsgen.evaluation.check import check
        from ifsgen.evaluation.data_check import check_data

        assert options.seed is not None
        if known_system:
            samples = np.asarray(self.from_rows(sampler.sample_array(options.n, options.seed), sampler.data))
            return None, check(samples, known_system, options.k, options.tolerance, align=bool(options.align))

        learned_system = self.build_affine_system(sampler)
        points = sampler.decode(np.concatenate([sampler.data.latents, sampler.data.held_out]))
        return check_data(points, learned_system, options.k, options.tolerance, options.n, options.seed), None


def unwhiten_affine_system(sampler: Sampler, *, allow_dropped_columns: bool) -> AffineSystem:
    """Convert the maps of an affine model from whitened coordinates to the data's coordinates.

    With the whitening `z = (x − mean) F`, a map `z ↦ A z + b` becomes `x ↦ A' (x − mean) + mean + F⁻ᵀ b`, where
    `A' = F⁻ᵀ A Fᵀ`.

    Args:
        sampler: The model.
        allow_dropped_columns: Whether to accept a whitening that omits constant or linearly dependent columns.

    Raises:
        IfsgenError: If the model is not affine, or its space is not an affine image of the data space.
    """
    from ifsgen.constructor import AffineSystem

    space = sampler.data.space
    if not isinstance(space.whitening, Whitening):
        raise IfsgenError(f"only model=affine, on points of up to {MAX_DENSE_DIM} dimensions, is an affine system.")
    requirement = "only model=affine, on points with no constant or dependent column, is an affine system"
    maps = extract_affine_maps(sampler.system)
    if maps is None:
        raise IfsgenError(f"{requirement}; train model=affine.")
    if not isinstance(space, PointSpace) or (space.drops_columns and not allow_dropped_columns):
        raise IfsgenError(f"{requirement}; train it with space=points, and without such columns.")

    mean, forward, inverse = space.whitening
    latent_linear, latent_offset, probabilities = (tensor.cpu().numpy() for tensor in maps)
    linear = inverse.T @ latent_linear @ forward.T
    offset = latent_offset @ inverse + mean - linear @ mean
    return AffineSystem(linear, offset, probabilities, name="learned")


def _sample_points_and_branches(sampler: Sampler, burn_in: int) -> tuple[np.ndarray, np.ndarray | None]:
    """Draw decoded points, with the index of the last branch of each if the branches are discrete."""
    state_count = sampler.contexts.count_states(PLOT_POINT_COUNT // 2)
    step = sampling.sample_final_step(sampler.system, state_count, burn_in, sampler.create_generator("picture"))
    points = sampler.decode(sampler.contexts.to_points(step.state))
    branch_indices = sampler.system.get_branch_indices(step.branch)
    if branch_indices is None:
        return points, None
    return points, branch_indices.cpu().numpy().repeat(len(points) // len(branch_indices))


def _render_attractor_and_zoom(system: AffineSystem, has_equal_units: bool) -> dict[str, Image]:
    """Render a planar attractor and a magnified detail, unless that would be slow or only a plot of samples."""
    from ifsgen.constructor.contraction import compute_collage_factor
    from ifsgen.constructor.rendering import Renderer, resolve_view
    from ifsgen.report import affine

    if system.map_count > affine.MAX_TABLE_ROWS or compute_collage_factor(system) is None:
        return {}
    renderer = Renderer(system)
    side = affine.MAX_DISPLAY_SIDE
    window, size = resolve_view(renderer.full_window, None if has_equal_units else (side, side), side)
    return affine.draw_attractor_and_zoom(renderer, window, renderer.draw(window, size))


def _resolve_known_system(sampler: Sampler, system: SystemLike | None, align: bool | None) -> AffineSystem | None:
    """Resolve the `system` argument of `ifsgen.check`. `None` as the result selects the learned maps."""
    from ifsgen.constructor import resolve

    data_system = sampler.config.data.system
    system = system or data_system or LEARNED_SYSTEM
    if system == LEARNED_SYSTEM:
        if extract_affine_maps(sampler.system) is None:
            raise IfsgenError(
                f"model={sampler.config.model.name} has no affine maps to build φ_k from; "
                "add system=NAME to compare its samples with a known fractal, or train model=affine."
            )
        if align is not None:
            raise IfsgenError("align does nothing without a known system; add system=NAME, or remove it.")
        return None

    known_system = resolve(system)
    dimension = sampler.data.space.shape[0]
    if known_system.dimension != dimension:
        raise IfsgenError(
            f"{known_system.name} is {known_system.dimension}-D and this run's data is {dimension}-D; "
            f"choose a system in {dimension}-D."
        )
    if align and data_system and str(system).lower() == data_system.lower():
        raise IfsgenError(
            f"this run's data is in the coordinates of {data_system}, so align would only hide errors; remove it."
        )
    return known_system
