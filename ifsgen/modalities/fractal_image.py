"""One image of a fractal (`data=picture`), whose rows are the centers of its foreground pixels.

An affine model is fitted to the foreground as a set, and is evaluated by the collage bound. Any other model treats the
pixels as a sample of points.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from ifsgen.config import PICTURE_DATA_NAME, Config, ReportConfig, validate_range
from ifsgen.data import Dataset, is_fractal_image
from ifsgen.errors import IfsgenError
from ifsgen.evaluation.bounds.model_error import Bound
from ifsgen.latent import PointSpace
from ifsgen.latent.encoded_dataset import EncodedDataset
from ifsgen.latent.whitening import Whitening
from ifsgen.modalities.base import CheckOptions, RunReport
from ifsgen.modalities.map_search import MapSearch, has_affine_maps, is_affine_search
from ifsgen.modalities.points import PointModality, unwhiten_affine_system
from ifsgen.runtime.loop import Session
from ifsgen.sampling import Sampler
from ifsgen.systems.affine import AffineMaps
from ifsgen.systems.words import extract_affine_maps
from ifsgen.training import CollageStage
from ifsgen.training.initializers.affine_search import get_search_options

if TYPE_CHECKING:
    from ifsgen.constructor import AffineSystem
    from ifsgen.evaluation.assessment import Assessment
    from ifsgen.evaluation.check import Check
    from ifsgen.evaluation.data_check import DataCheck
    from ifsgen.evaluation.fractal_image_assessment import FractalImageAssessment

CONTRACTION_TARGET = 0.99  # as in conf/data/picture.yaml; the largest map of a spiral hardly contracts
SEARCH_TIME_FRACTION = 0.95  # of `train.seconds`; no gradient steps follow by default

# The spacing of the points that cover an attractor starts at its diameter divided by the first value, and stops
# shrinking at its diameter divided by the second.
INITIAL_COVER_RESOLUTION = 256
MAX_COVER_RESOLUTION = 1e5


class ImageMapSearch(MapSearch):
    """Finds the affine maps whose attractor reproduces the foreground of the image."""

    should_polish = False  # polishing fits a distribution, and the pixels only define a set

    def find_maps(self) -> AffineMaps:
        from ifsgen.inverse import fit_maps_to_image
        from ifsgen.inverse.constraints import ContractionConstraints
        from ifsgen.inverse.validation import MAX_MAP_COUNT

        options = get_search_options(self.config, self.get_time_limit(SEARCH_TIME_FRACTION))
        constraints = ContractionConstraints(options.pop("target"))
        map_count = self.config.model.get("experts")
        pixel_maps = fit_maps_to_image(_get_mask(self.data), map_count, **options)

        whitening = self.data.space.whitening
        assert isinstance(whitening, Whitening)
        linear = whitening.forward.T @ pixel_maps.linear @ whitening.inverse.T
        offset = whitening.to_latents(pixel_maps.map_points(whitening.mean[np.newaxis])[:, 0])
        latent_maps = AffineMaps(linear, offset, pixel_maps.probabilities)
        return constraints.enforce_on_maps(latent_maps, map_count or MAX_MAP_COUNT)


class FractalImageModality(PointModality):
    """The foreground pixels of one image."""

    data_name = PICTURE_DATA_NAME
    contraction_defaults: ClassVar[Mapping[str, Any]] = {"target": CONTRACTION_TARGET}

    def accepts_input(self, data: Any) -> bool:
        return is_fractal_image(data)

    def matches_dataset(self, dataset: Dataset, training_rows: np.ndarray) -> bool:
        return dataset.kind == self.name

    def matches_run(self, data: EncodedDataset) -> bool:
        return data.metadata["picture"]

    def plan_map_search(
        self, config: Config, stage: CollageStage, data: EncodedDataset, session: Session
    ) -> MapSearch | None:
        if not has_affine_maps(stage) or not isinstance(data.space, PointSpace):
            return super().plan_map_search(config, stage, data, session)
        _validate_training_config(config)
        return ImageMapSearch(config, data, session) if is_affine_search(stage) else None

    def has_statistical_bounds(self, sampler: Sampler) -> bool:
        return not _is_affine(sampler)

    def compute_bounds(self, sampler: Sampler, config: ReportConfig, held_out: Any = None) -> Bound:
        if _is_affine(sampler):
            raise IfsgenError(
                "these bounds need unseen samples, and this model was fitted to all pixels of a fractal image; "
                "for the collage bound, use ifsgen.write_report(model, path).picture."
            )
        return super().compute_bounds(sampler, config, held_out)

    def build_report(self, sampler: Sampler, config: ReportConfig) -> RunReport:
        """Compare the rendered attractor of an affine model with the image."""
        if not _is_affine(sampler):
            return super().build_report(sampler, config)

        from ifsgen.constructor.rendering import Renderer
        from ifsgen.evaluation.fractal_image_assessment import FractalImageAssessment
        from ifsgen.evaluation.metrics.fractal_image import evaluate_image_fit
        from ifsgen.masks import get_image_frame
        from ifsgen.report import affine

        _validate_collage_report_config(config)
        system = self.build_affine_system(sampler)
        mask = _get_mask(sampler.data)
        renderer = Renderer(system)
        window, size = get_image_frame(mask)
        rendered_mask = renderer.draw(window, size)
        image_fit = evaluate_image_fit(renderer, mask, rendered_mask)

        # The estimated stroke radius is evidence of thick strokes only if the attractor reproduces the image.
        similarity = image_fit.likeness
        tolerance = similarity.gap + (similarity.pen if similarity.reproduced else 0)
        plots = affine.draw_attractor_and_zoom(renderer, window, rendered_mask)
        plots["samples"] = affine.mask_to_image(rendered_mask)
        if sampler.can_plot_rows or similarity.reproduced:  # maps that reproduce the image already reveal it
            plots["picture"] = affine.draw_mask(mask)
            plots["collage"] = affine.draw_collage(system, mask, tolerance)
        assessment = FractalImageAssessment(sampler.system.certificate(config.order), system.map_count, image_fit)
        map_table = affine.build_map_table(system, affine.get_map_colors(system.map_count))
        return RunReport(assessment, plots, map_table, exported_system=system)

    def summarize_model(self, sampler: Sampler) -> list[str]:
        return []  # the verdict states the number of maps

    def should_check(self, assessment: Assessment | FractalImageAssessment) -> bool:
        from ifsgen.evaluation.fractal_image_assessment import FractalImageAssessment

        return isinstance(assessment, FractalImageAssessment) and assessment.picture.likeness.reproduced

    def build_affine_system(self, sampler: Sampler) -> AffineSystem:
        return unwhiten_affine_system(sampler, allow_dropped_columns=True)  # the image may be one row of pixels

    def prefers_rendering(self, sampler: Sampler) -> bool:
        return _is_affine(sampler)

    def resolve_view(self, sampler: Sampler, window: Any, size: Any) -> tuple[Any, Any]:
        """Default to the frame and the resolution of the image."""
        from ifsgen.constructor.rendering import resolve_view
        from ifsgen.masks import get_image_frame

        picture_shape = sampler.data.summary.picture_shape
        assert picture_shape is not None
        image_window, image_size = get_image_frame(np.broadcast_to(False, picture_shape))
        return resolve_view(image_window if window is None else window, size, max(image_size))

    def run_checks(
        self, sampler: Sampler, known_system: AffineSystem | None, options: CheckOptions
    ) -> tuple[DataCheck | None, Check | None]:
        """Check the attractor against any `known_system`, and the image against the maps of an affine model."""
        from ifsgen.evaluation.check import check
        from ifsgen.evaluation.data_check import check_data

        assert options.seed is not None
        learned_system = self.build_affine_system(sampler) if _is_affine(sampler) else None

        known_check = None
        if known_system:
            if learned_system:
                points = _cover_attractor(learned_system, options.n, options.seed)
            else:
                points = sampler.sample_array(options.n, options.seed)
            align = options.align is None or options.align
            known_check = check(points, known_system, options.k, options.tolerance, align=align, pixels=True)

        if learned_system is None:
            return None, known_check
        mask = _get_mask(sampler.data)
        return check_data(mask, learned_system, options.k, options.tolerance, options.n, options.seed), known_check


def _is_affine(sampler: Sampler) -> bool:
    return extract_affine_maps(sampler.system) is not None


def _get_mask(data: EncodedDataset) -> np.ndarray:
    assert data.picture is not None
    return data.picture


def _validate_collage_report_config(config: ReportConfig) -> None:
    """Reject the settings of the statistical bounds. Of them, only `report.order` applies to the collage bound."""
    for key, default in vars(ReportConfig()).items():
        if key not in ("order", "show_data") and getattr(config, key) != default:
            raise IfsgenError(f"report.{key} does nothing for an affine model of a fractal image; remove it.")


def _validate_training_config(config: Config) -> None:
    """Reject the settings that do not apply to an affine model that is fitted to the image as a set."""
    from ifsgen.inverse.validation import MAX_MAP_COUNT

    _validate_collage_report_config(config.report)
    if config.train.from_run:
        raise IfsgenError("the maps of a fractal image are searched for, not trained; remove train.from_run.")
    if config.train.start.name == "auto":
        validate_range("model.experts (for a fractal image)", config.model.get("experts"), 1, MAX_MAP_COUNT)


def _cover_attractor(system: AffineSystem, max_count: int, seed: int) -> np.ndarray:
    """Return up to `max_count` points that cover the attractor evenly.

    The probabilities of the maps are not used, because an image does not determine them.
    """
    from ifsgen.constructor.distances import Attractor

    attractor = Attractor(system)
    spacing = attractor.diameter / INITIAL_COVER_RESOLUTION or 1
    min_spacing = attractor.diameter / MAX_COVER_RESOLUTION
    points = attractor.cover_with_points(spacing)
    while len(points) < max_count and spacing > min_spacing > 0:
        # The count grows at most with the inverse square of the spacing. Aim 10% beyond that estimate.
        spacing /= np.clip(1.1 * (max_count / len(points)) ** 0.5, 1.5, 16)
        points = attractor.cover_with_points(spacing)
    return np.random.default_rng(seed).permutation(points)[:max_count]
