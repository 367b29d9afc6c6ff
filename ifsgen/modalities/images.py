"""Images: uint8 rows of shape `(H, W, C)`, modeled in the latent space of an autoencoder."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ifsgen.config import AutoencoderConfig, Config, ReportConfig
from ifsgen.data import Dataset, from_array
from ifsgen.latent import SPACES
from ifsgen.modalities.base import Modality
from ifsgen.neighbors import find_nearest_neighbors
from ifsgen.runtime.loop import Session
from ifsgen.sampling import Sampler

if TYPE_CHECKING:
    from PIL.Image import Image

    from ifsgen.evaluation.assessment import Assessment

# The defaults of the autoencoder.
MAX_TINY_IMAGE_VALUES = 256  # images with at most this many values get the smallest latent dimension
TINY_LATENT_DIM = 12
GRAY_LATENT_DIM = 32
COLOR_LATENT_DIM = 64
GRAY_WIDTH = 32
COLOR_WIDTH = 64
MIN_LARGE_DATASET_ROWS = 20_000
SMALL_BATCH_SIZE = 64
LARGE_BATCH_SIZE = 256
EPOCH_COUNT = 7
MIN_STEP_COUNT = 600
MAX_STEP_COUNT = 4000
LEARNING_RATE = 0.015
GRAY_REFINEMENT_DIVISOR = 4  # perceptual refinement takes this fraction of the steps of the first stage
COLOR_REFINEMENT_DIVISOR = 2

# Images count as textured if they are large enough, and enough of their values are neither black nor white.
MIN_TEXTURED_SIDE = 16
TEXTURE_SAMPLE_SIZE = 200
MAX_BLACK_VALUE = 25
MIN_WHITE_VALUE = 230
MIN_MIDTONE_FRACTION = 0.2

GRID_COLUMN_COUNT = 14
NEIGHBOR_COUNT = 3
RECONSTRUCTION_COUNT = 21  # three grid rows of pairs


class ImageModality(Modality):
    """A set of images of one shape."""

    row_rank = 3
    default_space = "autoencoder"
    has_transferable_space = True
    duplicate_tolerance = 1e-3  # the encoder's rounding errors depend on the device and on the batch

    def read_input(self, data: Any, types: Mapping[Any, str] | None) -> Dataset:
        return from_array(data, types=types)

    def resolve_space_options(self, config: Config, dataset: Dataset, training_rows: np.ndarray) -> Config:
        if config.space.name != "autoencoder":
            return super().resolve_space_options(config, dataset, training_rows)
        SPACES.reject_unknown_options(config.space.options, (), "the autoencoder, which takes autoencoder.*")
        return replace(config, autoencoder=_resolve_autoencoder(config.autoencoder, dataset.values, training_rows))

    def write_sample_directory(self, sampler: Sampler, directory: Path, n: int, seed: int, **options: Any) -> None:
        from ifsgen.data.images.writing import write_images

        write_images(directory, sampler.iter_array_chunks(n, seed, **options), n)

    def plot_samples(self, sampler: Sampler, samples: np.ndarray) -> Image:
        from ifsgen.report.pictures import grid

        return grid(samples)

    def plot_for_report(self, sampler: Sampler, assessment: Assessment) -> dict[str, Image]:
        """Plot the samples and, if allowed, their nearest training images, held-out images, and reconstructions."""
        from ifsgen.report.pictures import grid

        data = sampler.data
        plots = super().plot_for_report(sampler, assessment)
        if not sampler.can_plot_rows:
            return plots

        latents = sampler.sample_latents(GRID_COLUMN_COUNT, sampler.config.seed, steps=assessment.burn_in).cpu()
        neighbor_indices = find_nearest_neighbors(latents, torch.from_numpy(data.latents), NEIGHBOR_COUNT).indices
        neighbors = sampler.decode(data.latents[neighbor_indices.T.flatten()])  # one grid row for each rank
        plots["neighbours"] = grid(np.concatenate([sampler.decode(latents), neighbors]), GRID_COLUMN_COUNT)

        originals = data.examples[:RECONSTRUCTION_COUNT]
        pairs = np.stack([originals, sampler.decode(data.held_out[: len(originals)])], axis=1)
        plots["reconstructions"] = grid(pairs.reshape(-1, *originals.shape[1:]), GRID_COLUMN_COUNT)
        plots["data"] = grid(data.examples[: self.get_plot_count(sampler)])
        return plots

    def validate_report_config(self, config: ReportConfig) -> None:
        """Accept all settings."""

    def fetch_report_features(self, session: Session) -> None:
        if session.report_features:
            from ifsgen.evaluation.metrics.features import PretrainedFeatures

            PretrainedFeatures(session.report_features, torch.device("cpu"))
            session.report_features = None  # it is now in the cache of Hugging Face

    def add_data_metrics(
        self, assessment: Assessment, sampler: Sampler, latent_samples: Tensor | None, config: ReportConfig
    ) -> Assessment:
        """Add the reconstruction error, the error attribution, and with `config.features` the Fréchet distances."""
        from ifsgen.evaluation.metrics.error_attribution import attribute_image_error
        from ifsgen.evaluation.metrics.features import PretrainedFeatures
        from ifsgen.evaluation.metrics.reconstruction import compute_reconstruction_error

        data = sampler.data
        images = data.examples
        reconstructions = sampler.decode(data.held_out[: len(images)])
        error = compute_reconstruction_error(images, reconstructions)
        assessment = replace(assessment, reconstruction=error.mean_squared_error, variance_lost=error.variance_fraction)
        if latent_samples is None:
            return assessment

        features = PretrainedFeatures(config.features, sampler.device) if config.features else None
        attribution = attribute_image_error(images, reconstructions, latent_samples, sampler.decode, features)
        if features is None:
            return replace(assessment, limit=attribution)

        samples = sampler.decode(latent_samples[: len(images)])
        training_reconstructions = sampler.decode(data.latents[: len(images)])
        frechet = features.compute_frechet_scores(images, samples, training_reconstructions)
        return replace(assessment, limit=attribution, frechet=frechet)


def _resolve_autoencoder(config: AutoencoderConfig, images: np.ndarray, training_rows: np.ndarray) -> AutoencoderConfig:
    """Fill the automatic settings of `config` from the shape, the number and the texture of the training images."""
    row_count = len(training_rows)
    is_color = images.shape[3] > 1
    if math.prod(images.shape[1:]) <= MAX_TINY_IMAGE_VALUES:
        latent_dim = TINY_LATENT_DIM
    else:
        latent_dim = COLOR_LATENT_DIM if is_color else GRAY_LATENT_DIM

    batch_size = config.batch or (LARGE_BATCH_SIZE if row_count >= MIN_LARGE_DATASET_ROWS else SMALL_BATCH_SIZE)
    step_count = config.steps or min(MAX_STEP_COUNT, max(MIN_STEP_COUNT, EPOCH_COUNT * row_count // batch_size))

    refinement_steps = config.sharpen
    if refinement_steps is None:
        divisor = COLOR_REFINEMENT_DIVISOR if is_color else GRAY_REFINEMENT_DIVISOR
        refinement_steps = math.ceil(step_count / divisor) if _is_textured(images, training_rows) else 0

    return replace(
        config,
        latent=config.latent or latent_dim,
        width=config.width or (COLOR_WIDTH if is_color else GRAY_WIDTH),
        depth=config.depth or 0,
        batch=batch_size,
        steps=step_count,
        rate=config.rate or LEARNING_RATE,
        sharpen=refinement_steps,
    )


def _is_textured(images: np.ndarray, training_rows: np.ndarray) -> bool:
    """Return whether perceptual refinement would help. Binary images decode sharply, and tiny ones have no texture."""
    if min(images.shape[1:3]) < MIN_TEXTURED_SIDE:
        return False
    subsample = images[training_rows[:TEXTURE_SAMPLE_SIZE]]
    is_midtone = (subsample > MAX_BLACK_VALUE) & (subsample < MIN_WHITE_VALUE)
    return bool(is_midtone.mean() > MIN_MIDTONE_FRACTION)
