"""What the architectures' defaults need to know about the training latents."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ifsgen.architectures.base import MAX_LOW_DIM
from ifsgen.architectures.registry import get_architecture
from ifsgen.config import ComponentConfig, Config, validate_range, validate_type
from ifsgen.errors import IfsgenError
from ifsgen.latent.principal_whitening import MAX_DENSE_DIM, WHITENED_DIRECTION_COUNT
from ifsgen.systems import Shape

# Statistics are estimated from at most this many rows.
MAX_SAMPLE_SIZE = 10_000
MAX_RADIUS_SAMPLE_SIZE = 100_000

# The training rows that each leading coordinate needs. A mixture without a noise layer needs an expert for each.
ROWS_PER_LEADING_DIM = 10
ROWS_PER_LEADING_DIM_WITHOUT_NOISE = 40
DEFAULT_FACTOR_RANK = 32

MAX_LABEL_COUNT = 1024
MIN_ROWS_PER_LABEL = 40
# Labels are informative if nearest neighbors agree on them by this fraction of the way from chance to always.
MIN_LABEL_AGREEMENT_GAIN = 0.05
NEIGHBOR_QUERY_COUNT = 1000


def resolve_principal_subspace(config: Config, latents: Tensor, is_pca_ordered: bool) -> Config:
    """Return `config` with `model.leading` and `model.rank` set, if the latents are wide.

    The blocks act on the first `model.leading` coordinates, and a factor model of `model.rank` draws the others.
    Dense blocks on all coordinates would have too few rows for their weights, and cost the square of the dimension.

    Args:
        config: The user's settings.
        latents: The training latents, of shape `(row_count, dim)`.
        is_pca_ordered: Whether the latents are principal coordinates, in order of decreasing variance.
    """
    model = config.model
    dim = latents.shape[1]
    leading_dim = validate_type(int | None, model.get("leading"), "model.leading")
    validate_range("model.leading", leading_dim, 1, dim)
    if leading_dim is not None and not is_pca_ordered:
        raise IfsgenError(f"model.leading applies only to new latents of over {MAX_DENSE_DIM} dimensions; remove it.")

    defaults = {}
    if is_pca_ordered:
        defaults["leading"] = leading_dim or _choose_leading_dim(model.name, latents)
    if defaults.get("leading", dim) < dim:
        defaults["rank"] = DEFAULT_FACTOR_RANK
    elif "rank" in model:
        raise IfsgenError("model.rank does nothing, as the blocks act on all of the latents; remove it.")
    return replace(config, model=ComponentConfig(defaults | model))


def _choose_leading_dim(model_name: str, latents: Tensor) -> int:
    row_count, dim = latents.shape
    # Whitened coordinates have a variance of 1. Data of low rank has fewer of them.
    variances = latents[:MAX_SAMPLE_SIZE, :WHITENED_DIRECTION_COUNT].var(0)
    whitened_count = int((variances > 0.5).sum()) or WHITENED_DIRECTION_COUNT

    is_lone_mixture = get_architecture(model_name).is_independent_mixture
    rows_per_dim = ROWS_PER_LEADING_DIM_WITHOUT_NOISE if is_lone_mixture else ROWS_PER_LEADING_DIM
    return min(whitened_count, dim, max(MAX_LOW_DIM + 1, row_count // rows_per_dim))


def compute_data_statistics(latents: Tensor, labels: Tensor | None = None, map_count: int | None = None) -> Shape:
    """Measure the training data.

    Args:
        latents: The coordinates of the training latents that the blocks act on, of shape `(row_count, dim)`.
        labels: The label index of each row, of shape `(row_count,)`, if the data has labels.
        map_count: The number of maps of the fractal that generated the data, if that is known.
    """
    norms = latents.norm(dim=1).cpu().numpy()
    return Shape(
        dim=latents.shape[1],
        points=len(latents),
        radius=round(float(np.quantile(norms[:MAX_RADIUS_SAMPLE_SIZE], 0.999)) + 0.05, 1),
        map_count=map_count,
        max_norm=float(norms.max()),
        label_count=0 if labels is None else count_conditioning_labels(latents, labels),
    )


def count_conditioning_labels(latents: Tensor, labels: Tensor) -> int:
    """Return the number of labels, or 0 if clustering each label separately would harm the samples.

    The cluster of a rare label would reproduce its rows. Labels that say nothing about the latents would only make
    each cluster smaller.

    Args:
        latents: The training latents, of shape `(row_count, dim)`.
        labels: The label index of each row, of shape `(row_count,)`.
    """
    label_sizes = labels.unique(return_counts=True)[1]
    if not 2 <= len(label_sizes) <= MAX_LABEL_COUNT:
        return 0
    if label_sizes.min() < max(MIN_ROWS_PER_LABEL, 2 * latents.shape[1]):
        return 0

    sample = latents[:MAX_SAMPLE_SIZE].double()
    neighbors = torch.cdist(sample[:NEIGHBOR_QUERY_COUNT], sample).fill_diagonal_(math.inf).argmin(1)
    agreement = float((labels[neighbors] == labels[: len(neighbors)]).double().mean())
    chance_agreement = float((label_sizes / len(labels)).square().sum())
    standard_error = (chance_agreement * (1 - chance_agreement) / len(neighbors)) ** 0.5
    min_gain = MIN_LABEL_AGREEMENT_GAIN * (1 - chance_agreement) + 2 * standard_error
    return len(label_sizes) if agreement - chance_agreement > min_gain else 0
