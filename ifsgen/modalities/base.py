"""The `Modality` interface, with the behavior that all kinds of data share.

Plotting, most metrics and the constructor are slow to import, so the modalities import them in the methods that use
them. Training and sampling then do not load them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ifsgen.config import ARRAY_DATA_NAME, AutoencoderConfig, ComponentConfig, Config, ReportConfig, validate_range
from ifsgen.data import Dataset, write_samples
from ifsgen.data.arrays import to_numeric_array
from ifsgen.data.formatting import format_count
from ifsgen.errors import IfsgenError
from ifsgen.evaluation.bounds.columns import ColumnData
from ifsgen.evaluation.bounds.model_error import Bound, compute_bounds
from ifsgen.latent import SPACES, Space
from ifsgen.latent.encoded_dataset import EncodedDataset
from ifsgen.modalities.assessment import assess_latents, require_unseen_rows, suppress_convergence_warning
from ifsgen.modalities.map_search import MapSearch, needs_map_count
from ifsgen.runtime.loop import Session
from ifsgen.sampling import Sampler, resolve_seed
from ifsgen.systems import sampling
from ifsgen.systems.words import extract_affine_maps
from ifsgen.training import CollageStage

if TYPE_CHECKING:
    from PIL.Image import Image

    from ifsgen.constructor import AffineSystem
    from ifsgen.constructor.catalog import SystemLike
    from ifsgen.evaluation.assessment import Assessment
    from ifsgen.evaluation.check import Check
    from ifsgen.evaluation.data_check import DataCheck
    from ifsgen.evaluation.fractal_image_assessment import FractalImageAssessment

MAX_FRAME_COUNT = 40  # half of them show consecutive steps, and half geometrically spaced ones
ANIMATION_LIMIT_DIVISOR = 4  # an animation shows at most this fraction of the samples of a plot


class RunReport(NamedTuple):
    """The contents of a run's report."""

    assessment: Assessment | FractalImageAssessment
    plots: dict[str, Image]  # by the keys that the page templates use
    map_table: dict[str, Any] | None = None  # the maps of an affine model
    exported_system: AffineSystem | None = None  # written to `maps.yaml`


class CheckOptions(NamedTuple):
    """The keyword arguments of `ifsgen.check`."""

    n: int
    k: int | None
    tolerance: float | None
    seed: int | None
    align: bool | None


def format_bound_key(config: ReportConfig) -> str:
    """Format the settings that determine the bounds as a key of `WeightCache`."""
    return f"bound block={config.block} blocks={config.blocks} order={config.order} confidence={config.confidence}"


class Modality(ABC):
    """A kind of data: how it is read, encoded, written, plotted and evaluated. Instances hold no state.

    A subclass sets `row_rank` and `default_space`, and implements `accepts_input` and `plot_samples`. The other methods
    have defaults that work for a numeric array of up to four axes.

    Attributes:
        name: The registered name, which is also the `Dataset.kind` of this modality's data.
        row_rank: The number of axes of one row, such as 1 for points and 3 for images. It identifies stored runs.
        default_space: The name of the space that `space=auto` selects, or a `Space` subclass, which `ifsgen.register`
            registers under the name of the modality.
        data_name: The value of `data.name` for data that is passed from Python.
        contraction_defaults: The `contraction.*` settings that differ for data that is passed from Python.
        has_columns: Whether a row consists of columns, which `given=` can name and which get bounds of their own.
        has_transferable_space: Whether `autoencoder.from_run` can apply a trained space to other data.
        max_plot_count: The maximum number of samples in a plot.
        duplicate_tolerance: The squared distance per latent axis below which two latents encode the same row.
    """

    row_rank: ClassVar[int]
    default_space: ClassVar[str | type[Space]]
    data_name: ClassVar[str] = ARRAY_DATA_NAME
    contraction_defaults: ClassVar[Mapping[str, Any]] = {}
    has_columns: ClassVar[bool] = False
    has_transferable_space: ClassVar[bool] = False
    max_plot_count: ClassVar[int] = 4096
    duplicate_tolerance: ClassVar[float] = 1e-6

    def __init__(self, name: str) -> None:
        self.name = name

    # Selection

    def accepts_input(self, data: Any) -> bool:
        """Return whether `read_input` should read `data`, the argument of `ifsgen.fit`."""
        return False

    def matches_dataset(self, dataset: Dataset, training_rows: np.ndarray) -> bool:
        """Return whether this modality chooses the space for `dataset`, given the indices of its training rows."""
        return dataset.kind == self.name

    def matches_run(self, data: EncodedDataset) -> bool:
        """Return whether a run with this encoded data belongs to this modality."""
        return len(data.space.shape) == self.row_rank

    # Conversion of users' data

    def read_input(self, data: Any, types: Mapping[Any, str] | None) -> Dataset:
        """Convert the `data` and `types` arguments of `ifsgen.fit` to a dataset."""
        if types:
            raise IfsgenError(f"types applies only to the columns of a table, and this data is {self.name}; remove it.")
        return Dataset(to_numeric_array(data).astype(np.float64), kind=self.name)

    def to_rows(self, data: Any, training_data: EncodedDataset) -> np.ndarray:
        """Convert users' `data` to the array that the space of `training_data` encodes."""
        return self.read_input(data, None).values

    def from_rows(self, rows: np.ndarray, training_data: EncodedDataset) -> Any:
        """Convert decoded `rows` to the type in which the training data was given."""
        return rows

    def encode_rows(self, rows: np.ndarray, space: Space) -> np.ndarray:
        """Encode `rows`, and reject those that decoding could not restore."""
        latents = space.encode(rows)
        if not space.can_represent(rows):
            raise IfsgenError(
                "this data varies in a column that was constant or dependent in training; fit a new model to it."
            )
        return latents

    # Training

    def resolve_space(self, config: Config, dataset: Dataset, training_rows: np.ndarray) -> Config:
        """Return `config` with the name and all the options of the latent space resolved."""
        default_name = self.default_space if isinstance(self.default_space, str) else self.name
        name = default_name if config.space.name == "auto" else config.space.name

        source = config.autoencoder.pretrained
        if source:
            if name not in (default_name, "pretrained") or config.autoencoder != AutoencoderConfig(pretrained=source):
                raise IfsgenError(
                    "autoencoder.pretrained is used as it is; remove space and the other autoencoder settings."
                )
            return replace(config, space=ComponentConfig(name="pretrained", source=source))

        config = replace(config, space=ComponentConfig(config.space, name=name))
        return self.resolve_space_options(config, dataset, training_rows)

    def resolve_space_options(self, config: Config, dataset: Dataset, training_rows: np.ndarray) -> Config:
        """Return `config` with the options of the space `config.space.name` resolved."""
        space = config.space
        if config.autoencoder != AutoencoderConfig():
            raise IfsgenError(f"autoencoder settings do nothing for {space.name}, which has none; remove them.")
        if space.name == "autoencoder":
            raise IfsgenError(f"space=autoencoder takes images and this data is {self.name}; remove it.")
        return replace(config, space=SPACES.resolve_options(space, self.get_space_defaults(space.name)))

    def get_space_defaults(self, space_name: str) -> Mapping[str, Any]:
        """Return the tuned defaults for the options of the space `space_name`."""
        return {}

    def plan_map_search(
        self, config: Config, stage: CollageStage, data: EncodedDataset, session: Session
    ) -> MapSearch | None:
        """Return the search for affine maps that must precede training, if any.

        Args:
            config: The settings before the defaults of the model were resolved.
            stage: The training stage with those defaults. A search replaces it.
            data: The encoded training data.
            session: The running job.
        """
        search = MapSearch(config, data, session)
        return search if needs_map_count(config, stage, data) or search.has_stored_result() else None

    # Sample files

    def write_samples(self, sampler: Sampler, path: Path, n: int, seed: int, **options: Any) -> None:
        """Write `n` samples to the file `path`. `options` are those of `Model.sample`."""
        suffix = path.suffix.lower()
        if suffix != ".npy":
            raise IfsgenError(f"a {suffix} file holds points, and these samples are {self.name}; write a .npy file.")
        write_samples(path, sampler.iter_array_chunks(n, seed, **options), n, None)

    def write_sample_directory(self, sampler: Sampler, directory: Path, n: int, seed: int, **options: Any) -> None:
        """Write `n` samples to `directory`, one file for each."""
        raise IfsgenError(
            f"a directory takes one PNG per sample, and these samples are {self.name}; write a .npy file instead."
        )

    # Plots

    @abstractmethod
    def plot_samples(self, sampler: Sampler, samples: np.ndarray) -> Image:
        """Plot decoded `samples`, of shape `(n, *row_shape)`."""

    def get_plot_count(self, sampler: Sampler) -> int:
        """Return the default number of samples in a plot."""
        return 100

    def get_animation_count(self, sampler: Sampler) -> int:
        """Return the default number of chains in an animation."""
        return self.get_plot_count(sampler)

    def create_frame_plotter(self, sampler: Sampler) -> Callable[[np.ndarray, str], Image]:
        """Create the function that plots one frame of an animation from decoded states and a caption."""
        return lambda states, caption: self.plot_samples(sampler, states)

    def sample_and_plot(self, sampler: Sampler, n: int | None, seed: int | None, **options: Any) -> Image:
        """Draw `n` samples and plot them. `options` are those of `Model.sample`."""
        validate_range("n (for a plot)", n, 1, self.max_plot_count)
        return self.plot_samples(sampler, sampler.sample_array(n or self.get_plot_count(sampler), seed, **options))

    def write_animation(self, sampler: Sampler, path: Path, n: int | None, seed: int | None, **burn_in: Any) -> None:
        """Write a GIF of `n` chains that converge from noise to the attractor."""
        from ifsgen.report.pictures import write_gif

        validate_range("n (for an animation)", n, 1, self.max_plot_count // ANIMATION_LIMIT_DIVISOR)
        step_count = sampler.compute_burn_in(**burn_in)
        consecutive_steps = np.arange(min(step_count, MAX_FRAME_COUNT // 2))
        geometric_steps = np.geomspace(1, step_count, MAX_FRAME_COUNT // 2).round().astype(int)

        generator = sampler.create_generator("animation", resolve_seed(seed))
        state_count = sampler.contexts.count_states(n or self.get_animation_count(sampler))
        states = sampling.sample_initial_states(sampler.system, state_count, generator)
        plot_frame = self.create_frame_plotter(sampler)

        frames = []
        previous_step = 0
        for step in np.union1d(consecutive_steps, geometric_steps).tolist():
            states = sampling.advance_chains(sampler.system, states, step - previous_step, generator)
            frames.append(plot_frame(sampler.decode(sampler.contexts.to_points(states)), f"step {step}"))
            previous_step = step
        write_gif(frames, path)

    def plot_for_report(self, sampler: Sampler, assessment: Assessment) -> dict[str, Image]:
        """Draw the plots of the report, by the keys of the page template. The chains do not diverge."""
        return {"samples": self.sample_and_plot(sampler, None, sampler.config.seed, steps=assessment.burn_in)}

    # Evaluation

    def validate_report_config(self, config: ReportConfig) -> None:
        """Reject the `report.*` settings that do not apply to this modality."""
        if config.features:
            raise IfsgenError("report.features applies only to images; remove it.")

    def fetch_report_features(self, session: Session) -> None:  # noqa: B027 (overriding it is optional)
        """Fetch `session.report_features`, so that a network error stops the job before it trains, and not after."""

    def has_statistical_bounds(self, sampler: Sampler) -> bool:
        """Return whether the model is evaluated on held-out rows, so that the `report.*` settings apply to it."""
        return True

    def get_column_data(self, sampler: Sampler, held_out_rows: np.ndarray) -> ColumnData:
        """Return the input of the bounds on single columns. This applies only if `has_columns` is true."""
        schema = sampler.data.space.get_schema()
        category_names = [column.name for column in schema.columns if column.is_category]
        return ColumnData(schema.names, held_out_rows, sampler.decode, category_names)

    def compute_bounds(self, sampler: Sampler, config: ReportConfig, held_out: Any = None) -> Bound:
        """Compute the bounds on the model's error, from users' `held_out` data or from the run's own split."""
        data = sampler.data
        if held_out is None:
            latents = data.held_out
            rows = data.examples
        else:
            rows = self.to_rows(held_out, data)
            latents = self.encode_rows(rows, data.space)
            require_unseen_rows(latents, data, self.duplicate_tolerance)
            order = np.random.default_rng(sampler.config.seed).permutation(len(latents))  # the rows may be sorted
            latents = latents[order]
            if self.has_columns:  # otherwise the rows are not used, and they may be large
                rows = rows[order]

        return compute_bounds(
            sampler.system,
            torch.as_tensor(data.latents, device=sampler.device),
            torch.as_tensor(latents, device=sampler.device),
            None if sampler.is_divergent else sampler.compute_burn_in(),
            config,
            sampler.create_generator("bound"),
            self.get_column_data(sampler, rows) if self.has_columns else None,
        )

    def get_split_bounds(self, sampler: Sampler, config: ReportConfig) -> Bound:
        """Return the bounds from the run's own split. They are cached, and `ifsgen.load` caches the saved ones."""
        key = format_bound_key(config)
        return sampler.cache.get_or_compute(sampler.system, key, lambda: self.compute_bounds(sampler, config))

    def assess(self, sampler: Sampler, config: ReportConfig) -> Assessment:
        """Compute the bounds, the metrics in the latent space, and the metrics of `add_data_metrics`."""
        self.validate_report_config(config)
        with suppress_convergence_warning():
            bound = self.get_split_bounds(sampler, config)
            burn_in = None if sampler.is_divergent else sampler.compute_burn_in()
        assessment, latent_samples = assess_latents(sampler, bound, burn_in)
        return self.add_data_metrics(assessment, sampler, latent_samples, config)

    def add_data_metrics(
        self, assessment: Assessment, sampler: Sampler, latent_samples: Tensor | None, config: ReportConfig
    ) -> Assessment:
        """Return `assessment` with the metrics on decoded data. `latent_samples` is `None` if the chains diverge."""
        return assessment

    def build_report(self, sampler: Sampler, config: ReportConfig) -> RunReport:
        """Assess the model and draw the plots of its report."""
        assessment = self.assess(sampler, config)
        plots = self.plot_for_report(sampler, assessment) if assessment.burn_in else {}
        return RunReport(assessment, plots)

    def summarize_model(self, sampler: Sampler) -> list[str]:
        """Return the lines that the training command prints after the verdict."""
        maps = extract_affine_maps(sampler.system)
        if maps is None:
            return []
        return [f"The model has {format_count(len(maps.offset), 'affine map')}."]  # a search may have chosen it

    def should_check(self, assessment: Assessment | FractalImageAssessment) -> bool:
        """Return whether the training command also runs `ifsgen.check`."""
        return False

    # Affine systems and their attractors, which exist only for points

    def build_affine_system(self, sampler: Sampler) -> AffineSystem:
        """Convert the maps of an affine model to the data's coordinates."""
        raise IfsgenError(f"only model=affine on points is an affine system, and this is a model of {self.name}.")

    def prefers_rendering(self, sampler: Sampler) -> bool:
        """Return whether a `.png` file shows the rendered attractor by default, and not a plot of samples."""
        return False

    def render_attractor(self, sampler: Sampler, window: Any, size: Any) -> Image:
        """Render the attractor. See `Model.render`."""
        raise IfsgenError(
            "only model=affine in the plane can be rendered with a window or a size; plot samples instead."
        )

    def check_attractor(
        self, sampler: Sampler, system: SystemLike | None, options: CheckOptions
    ) -> tuple[DataCheck | None, Check | None]:
        """Check the data against the learned maps, and the attractor against `system`. See `ifsgen.check`."""
        raise IfsgenError(f"this is a model of {self.name}, and a fractal is a set of points; check a run on points.")
