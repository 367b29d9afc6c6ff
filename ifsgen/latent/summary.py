"""The counts that sampling needs from the training rows. A run stores them in place of the rows."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from ifsgen.data import compute_fingerprint
from ifsgen.data.labels import Labels
from ifsgen.data.limits import MAX_COLUMNS, MIN_GROUP_SIZE
from ifsgen.data.splitting import hash_rows
from ifsgen.latent import Space
from ifsgen.runtime.storage import SUMMARY_FILE, RunDirectory

MAX_REFERENCE_ROWS = 200_000  # The values of the columns are counted in the first this many training rows.


class ValueCounts(NamedTuple):
    """The common `values` of one column, ascending with NaN last, and the number of reference rows that have each."""

    values: np.ndarray
    row_counts: np.ndarray


NO_VALUE_COUNTS = ValueCounts(np.empty(0), np.empty(0, np.int64))


class LabelSummary(NamedTuple):
    """The distinct labels, the number of training rows that have each, and a hash of the labels of all rows."""

    names: list[Any]
    row_counts: list[int]
    fingerprint: str

    @classmethod
    def from_labels(cls, labels: Labels, training_rows: np.ndarray) -> Self:
        """Summarize the `labels` of a whole dataset, given the indices of its training rows."""
        row_counts = np.bincount(labels.indices[training_rows], minlength=len(labels.names))
        return cls(labels.names, row_counts.tolist(), compute_fingerprint(labels.indices))

    def matches(self, labels: Labels) -> bool:
        """Return whether this is the summary of `labels`."""
        return labels.names == self.names and compute_fingerprint(labels.indices) == self.fingerprint


@dataclass
class RowSummary:
    """Sizes and counts. No count relates two columns, so no row can be recovered from them.

    Attributes:
        training_count: The number of training rows.
        value_counts: By column index, the values that at least `MIN_GROUP_SIZE` distinct training rows have.
        labels: The summary of the class labels, or None.
        picture_shape: For `data=picture`, the image's `[height, width]`.
    """

    training_count: int
    value_counts: dict[int, ValueCounts]
    labels: LabelSummary | None
    picture_shape: list[int] | None

    @property
    def reference_count(self) -> int:
        """The number of training rows in which `value_counts` was counted."""
        return min(self.training_count, MAX_REFERENCE_ROWS)

    def save(self, directory: RunDirectory) -> None:
        """Write `summary.safetensors` to `directory`."""
        tensors = {}
        for index, counts in self.value_counts.items():
            tensors[f"{index}.values"] = torch.from_numpy(counts.values)
            tensors[f"{index}.counts"] = torch.from_numpy(counts.row_counts)
        info = {
            "training_count": self.training_count,
            "columns": list(self.value_counts),
            "labels": None if self.labels is None else self.labels._asdict(),
            "picture_shape": self.picture_shape,
        }
        directory.write_tensors(SUMMARY_FILE, tensors, info)

    @classmethod
    def load(cls, directory: RunDirectory) -> Self:
        """Read what `save` wrote to `directory`."""
        with directory.guard_read(SUMMARY_FILE):
            tensors, info = directory.read_tensors(SUMMARY_FILE)
            value_counts = {
                index: ValueCounts(tensors[f"{index}.values"].numpy(), tensors[f"{index}.counts"].numpy())
                for index in info["columns"]
            }
            labels = None if info["labels"] is None else LabelSummary(**info["labels"])
            return cls(info["training_count"], value_counts, labels, info["picture_shape"])


def count_common_values(space: Space, latents: np.ndarray) -> dict[int, ValueCounts]:
    """Count the common values of each column that has any, by column index.

    Images, embeddings and points without a schema have no discrete columns. The copies of a row do not make its values
    common, because the counts would then reveal that row.

    Args:
        space: The fitted space.
        latents: The latents of the training rows, of shape `(row_count, space.dim)`.
    """
    if space.schema is None or len(space.shape) != 1 or space.shape[0] > MAX_COLUMNS:
        return {}

    reference_latents = latents[:MAX_REFERENCE_ROWS]
    _, distinct_indices = np.unique(hash_rows(reference_latents), return_index=True)
    value_counts = {}
    for index, cells in enumerate(space.decode(reference_latents).T):
        values, value_indices, row_counts = np.unique(cells, return_inverse=True, return_counts=True)
        is_common = np.bincount(value_indices[distinct_indices], minlength=len(values)) >= MIN_GROUP_SIZE
        if is_common.any():
            value_counts[index] = ValueCounts(values[is_common], row_counts[is_common])
    return value_counts
