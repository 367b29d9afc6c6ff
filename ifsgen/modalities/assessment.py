"""The evaluation that all modalities share, which takes place in the latent space."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ifsgen.errors import IfsgenError
from ifsgen.evaluation.bounds.model_error import Bound
from ifsgen.latent.encoded_dataset import EncodedDataset
from ifsgen.neighbors import find_nearest_neighbors
from ifsgen.sampling.sampler import UNCONVERGED_WARNING, Sampler

if TYPE_CHECKING:
    from ifsgen.evaluation.assessment import Assessment

OVERLAP_SAMPLE_SIZE = 500  # about this many held-out rows are compared with the training rows
OVERLAP_Z_SCORE = 6  # the excess overlap, in standard errors, at which held-out data is rejected
MAX_CHANCE_DUPLICATES = 3  # the rule of three: an event that n rows never show has a rate below 3 / n


@contextmanager
def suppress_convergence_warning() -> Iterator[None]:
    """Ignore the warning that the pilot chains did not converge. The verdict of a report states it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", UNCONVERGED_WARNING)
        yield


def require_unseen_rows(latents: np.ndarray, data: EncodedDataset, tolerance: float) -> None:
    """Reject supposedly held-out `latents` that overlap the training rows.

    Data with repeated rows overlaps by chance, so the reference is the overlap of the run's own held-out split.

    Args:
        latents: The encoded rows, of shape `(row_count, dim)`.
        data: The training data.
        tolerance: The squared distance per axis below which two latents encode the same row.
    """
    max_distance = tolerance * latents.shape[1]
    training_rows = torch.from_numpy(data.space.to_comparable(data.latents))

    def estimate_overlap(rows: np.ndarray) -> float:
        subsample = rows[:: max(1, len(rows) // OVERLAP_SAMPLE_SIZE)]
        distances = find_nearest_neighbors(
            torch.from_numpy(data.space.to_comparable(subsample)), training_rows, 1
        ).distances
        return float((distances < max_distance).double().mean())

    overlap = estimate_overlap(latents)
    if overlap == 0:
        return

    expected_overlap = estimate_overlap(data.held_out)
    sample_size = min(OVERLAP_SAMPLE_SIZE, len(latents), len(data.held_out))
    standard_error = (overlap * (1 - expected_overlap) / sample_size) ** 0.5
    is_significant = overlap > expected_overlap + OVERLAP_Z_SCORE * standard_error
    is_unprecedented = expected_overlap == 0 and overlap > MAX_CHANCE_DUPLICATES / sample_size
    if is_significant or is_unprecedented:
        raise IfsgenError(f"{overlap:.0%} of this held-out data was trained on; pass unseen data, or omit held_out.")


def assess_latents(sampler: Sampler, bound: Bound, burn_in: int | None) -> tuple[Assessment, Tensor | None]:
    """Compute the metrics in the latent space.

    Args:
        sampler: The model.
        bound: Its bounds.
        burn_in: The number of steps of each chain, or `None` if the chains diverge.

    Returns:
        The assessment without the metrics on decoded data, and the latent samples that were scored, on the CPU.
    """
    from ifsgen.evaluation.assessment import Assessment, Units
    from ifsgen.evaluation.metrics.quality import MAX_SCORED_POINTS, compute_quality
    from ifsgen.evaluation.metrics.recursion import evaluate_recursion

    space = sampler.data.space
    units = Units.from_space(space, sampler.contexts.points_per_state)
    dynamics = None if bound.certified else sampler.dynamics
    assessment = Assessment(
        bound=bound,
        units=units,
        burn_in=burn_in,
        quality=None,
        recursion=None,
        dynamics=dynamics,
        reconstruction=None,
        variance_lost=None,
        frechet=None,
    )
    if burn_in is None:
        return assessment, None

    training_latents = torch.from_numpy(sampler.data.latents)
    held_out_latents = torch.from_numpy(sampler.data.held_out)
    samples = sampler.sample_latents(MAX_SCORED_POINTS, sampler.config.seed, steps=burn_in).cpu()
    quality = compute_quality(samples, training_latents, held_out_latents)
    generator = sampler.create_generator("recursion")
    recursion = evaluate_recursion(sampler.system, training_latents, held_out_latents, burn_in, generator)
    return replace(assessment, quality=quality, recursion=recursion), samples
