"""Sampling of given labels: from the mixture components of those labels, or else by a nearest-neighbor filter."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ifsgen.data.formatting import format_list
from ifsgen.data.labels import LABEL_KEY
from ifsgen.data.limits import MIN_GROUP_SIZE
from ifsgen.errors import IfsgenError
from ifsgen.latent.summary import LabelSummary
from ifsgen.neighbors import find_nearest_neighbors
from ifsgen.systems import Block, get_component_labels, get_component_logits

NEIGHBOR_COUNT = 5
MIN_REFERENCE_ROWS = 20_000  # the training rows that are searched for neighbors
MIN_POSITIVE_ROWS = 200  # more rows are searched if fewer than this many would have the label
PREFILTER_ROWS = 1000  # rows of other labels, which reject most proposals cheaply
VOTE_QUANTILE = 0.1  # the fraction of real rows with fewer votes than a sample needs
CHUNK_SIZE = 1024


def resolve_label_indices(values: Sequence[Any], labels: LabelSummary) -> np.ndarray:
    """Return the index in `labels.names` of each of `values`.

    A value matches a name exactly, then without case and surrounding spaces, then without leading zeros (Hydra parses
    `007` as 7). If no name is a number, an integer value is an index.

    Raises:
        IfsgenError: If a value matches no label, or one with fewer than `MIN_GROUP_SIZE` rows.
    """
    row_counts = labels.row_counts
    names = [str(name) for name in labels.names]
    normalized_names = [name.strip().casefold() for name in names]
    unpadded_names = [(name.lstrip("0") or "0") if name.isdecimal() else None for name in names]
    has_numeric_names = any(unpadded_names) or any(type(name) is int for name in labels.names)
    index_names = [] if has_numeric_names else [str(index) for index in range(len(names))]

    def find_index(value: Any) -> int:
        if getattr(value, "ndim", None) == 0:  # a NumPy scalar or a tensor
            value = value.item()
        text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
        lookups: list[tuple[str, Sequence[str | None]]] = [
            (text, names),
            (text.strip().casefold(), normalized_names),
            (text, unpadded_names),
            (text, index_names),
        ]
        index = next((candidates.index(key) for key, candidates in lookups if key in candidates), None)
        if index is not None and row_counts[index] >= MIN_GROUP_SIZE:
            return index

        common = [repr(name) for name, count in zip(labels.names, row_counts, strict=True) if count >= MIN_GROUP_SIZE]
        remedy = f"choose among {format_list(common, 10)}" if common else "train on labels that have more rows each"
        raise IfsgenError(f"{LABEL_KEY}={value!r:.60} was never seen, or in too few training rows; {remedy}.")

    return np.array([find_index(value) for value in values], np.int64)


def restrict_to_labels(block: Block, label_indices: np.ndarray) -> Block | None:
    """Copy `block` so that it draws only the mixture components of the given labels.

    Returns:
        The copy, or `None` if the components of `block` have no labels.
    """
    component_labels = get_component_labels(block.get_core())
    if component_labels is None:
        return None

    restricted_block = copy.deepcopy(block)
    logits = get_component_logits(restricted_block.get_core())
    assert logits is not None
    is_allowed = torch.isin(component_labels, torch.from_numpy(label_indices).to(component_labels))
    logits.data.masked_fill_(~is_allowed, -math.inf)
    return restricted_block


class NeighborLabelFilter:
    """Accepts the latents whose nearest training rows have one of the given labels ("positive" rows).

    The nearest row must be positive. That rule alone accepts a point with the conditional probability of the labels
    at that point. In addition, as many of the `NEIGHBOR_COUNT` nearest rows must be positive as for most real positive
    rows, which is stricter only if the labels are well separated.

    Args:
        latents: The training latents, of shape `(row_count, dim)`.
        is_positive: The mask of the positive rows, of shape `(row_count,)`.
    """

    def __init__(self, latents: np.ndarray, is_positive: np.ndarray) -> None:
        row_count = max(MIN_REFERENCE_ROWS, round(MIN_POSITIVE_ROWS / is_positive.mean()))
        self.rows = torch.from_numpy(latents[:row_count])
        self.is_positive = torch.from_numpy(is_positive[:row_count])
        self.positive_rows = self.rows[self.is_positive]
        self.prefilter_rows = self.rows[~self.is_positive][:PREFILTER_ROWS]

        votes = self._count_votes(self.positive_rows[:MIN_POSITIVE_ROWS], skip=1)  # a row is its own nearest neighbor
        self.min_votes = max(1, int(votes[votes > 0].float().quantile(VOTE_QUANTILE))) if votes.any() else 1

    def __call__(self, latents: Tensor) -> Tensor:
        """Return the mask of the accepted `latents`. Only their first `dim` coordinates are compared."""
        points = latents[:, : self.rows.shape[1]].cpu()
        return torch.cat([self._compute_mask(chunk) for chunk in points.split(CHUNK_SIZE)])

    def _count_votes(self, points: Tensor, skip: int = 0) -> Tensor:
        """Count the positive neighbors of each point, after its first `skip`. A negative nearest one gives 0."""
        neighbor_indices = find_nearest_neighbors(points, self.rows, NEIGHBOR_COUNT + skip).indices[:, skip:]
        is_positive = self.is_positive[neighbor_indices]
        return is_positive.sum(1) * is_positive[:, 0]

    def _compute_mask(self, points: Tensor) -> Tensor:
        is_candidate = torch.ones(len(points), dtype=torch.bool)
        if len(self.prefilter_rows):
            positive_distances = find_nearest_neighbors(points, self.positive_rows, 1).distances[:, 0]
            negative_distances = find_nearest_neighbors(points, self.prefilter_rows, 1).distances[:, 0]
            is_candidate = positive_distances <= negative_distances
        if not is_candidate.any():
            return is_candidate
        return is_candidate.masked_scatter(is_candidate, self._count_votes(points[is_candidate]) >= self.min_votes)
