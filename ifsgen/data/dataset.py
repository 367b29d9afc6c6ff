"""`Dataset`, the result of every reader."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ifsgen.data.labels import Labels
from ifsgen.data.tabular.schema import Schema

# A chunk of this many float64 values takes 32 MB, so it is cheap to copy.
CHUNK_VALUE_COUNT = 2**22


@dataclass
class Dataset:
    """The rows that a reader produced, and what is known about them.

    Attributes:
        values: For images, uint8 of shape `(row_count, height, width, channels)`, possibly a read-only memory map.
            Otherwise float64 of shape `(row_count, dim)`, with NaN for missing values.
        columns: The column names, if the source has any.
        notes: One-line messages that tell the user how the data was read.
        map_count: For `data=fractal`, the number of maps of the system that generated the points.
        schema: For a table, how the numbers in each column of `values` encode the original cells.
        labels: The class label of each row, if the source has labels.
        dropped_rows: The indices of the source's rows that are not in `values`. Labels that are given for all the
            source's rows are filtered by them.
        foreground_mask: For a fractal image, a bool array of shape `(height, width)`. `values` holds the centers of
            its true pixels.
        kind: What the rows are. The built-in readers give "images", "fractal_image", "table" (typed columns with a
            `schema`, which includes a user's array of numbers) or "points" (coordinates without a `schema`).
    """

    values: np.ndarray
    columns: list[str] | None = None
    notes: list[str] = field(default_factory=list)
    map_count: int | None = None
    schema: Schema | None = None
    labels: Labels | None = None
    dropped_rows: Sequence[int] = ()
    foreground_mask: np.ndarray | None = None
    kind: str = field(default="points", kw_only=True)

    def compute_fingerprint(self) -> str:
        """Return the fingerprint of `values`, by which a resumed run recognizes its data."""
        return compute_fingerprint(self.values)


def compute_fingerprint(values: np.ndarray) -> str:
    """Return the SHA-256 hex digest of the shape and the elements of `values`, independent of the memory layout."""
    digest = hashlib.sha256(repr(values.shape).encode())
    for chunk in iter_chunks(values):
        digest.update(chunk.tobytes())
    return digest.hexdigest()


def iter_chunks(values: np.ndarray) -> Iterator[np.ndarray]:
    """Yield views of consecutive rows of `values`, each of at most `CHUNK_VALUE_COUNT` elements or of one row."""
    row_size = max(1, math.prod(values.shape[1:]))
    rows_per_chunk = max(1, CHUNK_VALUE_COUNT // row_size)
    for start in range(0, len(values), rows_per_chunk):
        yield values[start : start + rows_per_chunk]
