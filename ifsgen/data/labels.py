"""Class labels: one integer or string for each row."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ifsgen.errors import IfsgenError

# The key that conditions on the label, as in `given={"label": 7}`.
LABEL_KEY = "label"


class Labels(NamedTuple):
    """The labels of a dataset. Row `i` has the label `names[indices[i]]`."""

    indices: np.ndarray
    names: list[Any]

    def select_rows(self, rows: np.ndarray) -> "Labels":
        """Return the labels of the rows with the indices `rows`. `names` stays complete."""
        return Labels(self.indices[rows], self.names)


def encode_labels(labels: Any, row_count: int, dropped_rows: Sequence[int] = ()) -> Labels:
    """Encode a user's labels as indices into their sorted distinct values, with integers before strings.

    Args:
        labels: A list, array, tensor or Series with one label for each row of the source, dropped rows included.
        row_count: The number of rows that the dataset kept.
        dropped_rows: The indices of the source's rows that the dataset did not keep.

    Raises:
        IfsgenError: If the shape is wrong, or a label is missing or is neither an integer nor a string.
    """
    import pandas as pd

    values = _to_label_vector(labels, row_count + len(dropped_rows))
    values = np.delete(values, np.asarray(dropped_rows, np.intp))
    is_missing = pd.isna(values)
    if is_missing.any():
        raise IfsgenError(
            f"the label of row {is_missing.argmax()} (counting from 0) is missing; add a label, or drop the row."
        )

    try:
        value_indices, distinct_values = pd.factorize(values.astype(object))
    except TypeError:
        raise IfsgenError("a label is not a single value; pass one integer or string for each row.") from None

    # Distinct values can have the same name, as "cat" and b"cat" do.
    value_names = [_normalize_label(value) for value in distinct_values]
    names = sorted(set(value_names), key=lambda name: (isinstance(name, str), name))
    index_by_name = {name: index for index, name in enumerate(names)}
    name_indices = np.array([index_by_name[name] for name in value_names], np.int64)
    return Labels(name_indices[value_indices], names)


def _to_label_vector(labels: Any, expected_count: int) -> np.ndarray:
    """Convert `labels` to an array of shape `(expected_count,)`. A single column is accepted too."""
    try:
        values = np.asarray(labels.detach().cpu() if hasattr(labels, "detach") else labels)
    except (ValueError, TypeError):
        values = np.empty(())  # ragged input is reported as a wrong shape
    if values.shape[1:] == (1,):
        values = values[:, 0]

    if values.shape != (expected_count,):
        remedy = "for one-hot rows, take their argmax" if values.ndim == 2 else "pass one label for each row"
        raise IfsgenError(f"the labels have shape {values.shape} and the data has {expected_count:,} rows; {remedy}.")
    return values


def _normalize_label(value: Any) -> int | str:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if not isinstance(value, int | str):
        raise IfsgenError(
            f"{value!r:.40} is not a valid label; pass integers or strings, such as the bins of a measurement."
        )
    return value
