"""Read points and images from Python objects, and from .npy and .npz files."""

import sys
import tempfile
import zipfile
import zlib
from collections.abc import Mapping, Sized
from pathlib import Path
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np

from ifsgen.config import DataConfig
from ifsgen.data.dataset import Dataset
from ifsgen.data.formatting import format_error, format_list
from ifsgen.data.fractal_image.reader import is_fractal_image, read_fractal_image
from ifsgen.data.images.conversion import build_image_dataset, validate_temporary_space
from ifsgen.data.labels import LABEL_KEY, encode_labels
from ifsgen.data.limits import MAX_IN_MEMORY_BYTES, MAX_NPY_HEADER_BYTES, validate_point_limits
from ifsgen.data.tabular.frames import build_dataset, convert_user_frame
from ifsgen.data.tabular.table_source import TableSource
from ifsgen.errors import IfsgenError
from ifsgen.runtime.memory import require_memory

ARRAY_SUFFIXES = (".npy", ".npz")
# The name of the optional array of labels in an .npz file.
LABELS_ARRAY_NAME = "labels"


class StoredArray(NamedTuple):
    """An array from a file, and the notes that tell the user how it was selected."""

    array: np.ndarray
    notes: list[str]


def from_array(data: Any, name: str = "the data", types: Mapping[Any, str] | None = None) -> Dataset:
    """Build a dataset from a Python object.

    Args:
        data: A DataFrame; an array, tensor or list with 1 or 2 axes (a table) or with 3 or 4 axes (images); a
            map-style PyTorch dataset of rows or of `(row, label)` pairs; or one image of a fractal, as a PIL image or
            a path.
        name: How notes and error messages refer to `data`.
        types: For a table, the types of some columns, by column name or index.

    Raises:
        IfsgenError: If `data` is none of these, or `types` is given for data that is not a table.
    """
    if is_fractal_image(data):
        _reject_column_types(types, "a fractal image")
        return read_fractal_image(data)
    if _is_instance_of(data, "pandas", "DataFrame"):
        return convert_user_frame(data, name, types)
    if _is_torch_dataset(data):
        return _convert_torch_dataset(data, name, types)

    array = to_numeric_array(data, name)
    if array.ndim <= 2:
        return _build_table_dataset(array, name, DataConfig(types=dict(types or {})), from_file=False)
    _reject_column_types(types, "images")
    return build_image_dataset(array, name)


def add_labels(dataset: Dataset, labels: Any) -> None:
    """Set `dataset.labels` from `labels`, which has one entry for each row of the source, dropped rows included."""
    if any(name.strip().casefold() == LABEL_KEY for name in dataset.columns or ()):
        raise IfsgenError(
            f"the table has a column called {LABEL_KEY}, which given= already accepts; rename it, or omit labels."
        )
    dataset.labels = encode_labels(labels, len(dataset.values), dataset.dropped_rows)


def to_numeric_array(data: Any, name: str = "the data") -> np.ndarray:
    """Convert an array, a tensor or a list to an array of real numbers with 1 to 4 axes. Masked values become NaN.

    Raises:
        IfsgenError: If that is impossible. The message refers to `data` as `name`.
    """
    if _is_torch_dataset(data):
        data = _split_item_fields(data)[0]
    if _is_instance_of(data, "torch", "Tensor"):
        data = data.detach().cpu()
        if data.dtype == sys.modules["torch"].bfloat16:  # NumPy has no such dtype
            data = data.float()
    if isinstance(data, np.ma.MaskedArray):
        data = np.where(data.mask, np.nan, data.data) if data.mask.any() else data.data

    try:
        array = data if isinstance(data, np.memmap) else np.asarray(data)
        if array.dtype == object and array.ndim > 0:
            array = array.astype(np.float64)
    except (ValueError, TypeError, RuntimeError) as error:
        raise IfsgenError(
            f"{name} is not an array of numbers ({format_error(error)}); pass rows of equal length."
        ) from None

    if not 1 <= array.ndim <= 4:
        problem = f"has {array.ndim} axes" if array.ndim else f"is a single {type(data).__name__}"
        raise IfsgenError(f"{name} {problem}; pass an array of points (N,D) or of images (N,H,W,C).")
    _validate_real_dtype(array, name)
    return array


def read_point_array(path: Path, config: DataConfig) -> Dataset:
    """Read an array of shape `(N,)` or `(N, D)` from an .npy file, or from `points` in an .npz file."""
    array, notes = _open_array(path, "points")
    _validate_real_dtype(array, str(path))
    if array.ndim not in (1, 2):
        raise IfsgenError(f"{path} has shape {array.shape} and points must be N,D; for images, use data=images.")

    dataset = _build_table_dataset(array, str(path), config, from_file=True)
    dataset.notes += notes
    _add_stored_labels(dataset, path)
    return dataset


def read_image_array(path: Path, config: DataConfig) -> Dataset:
    """Read an array with 3 or 4 axes from an .npy file, or from `images` in an .npz file."""
    array, notes = _open_array(path, "images")
    _validate_real_dtype(array, str(path))
    if array.ndim not in (3, 4):
        raise IfsgenError(f"{path} has shape {array.shape} and images must be N,H,W,C; reshape it, or use data=points.")

    dataset = build_image_dataset(array, str(path), config.size, drop_invalid=config.missing == "drop")
    dataset.notes += notes
    _add_stored_labels(dataset, path)
    return dataset


def _is_instance_of(value: Any, module_name: str, class_name: str) -> bool:
    """Test the type of `value` without importing the module: if an instance exists, the module is already imported."""
    module = sys.modules.get(module_name)
    return module is not None and isinstance(value, getattr(module, class_name))


def _is_torch_dataset(data: Any) -> bool:
    """Test whether `data` is a map-style PyTorch dataset, whose items can be indexed."""
    is_dataset = _is_instance_of(data, "torch.utils.data", "Dataset")
    return is_dataset and isinstance(data, Sized) and not _is_instance_of(data, "torch.utils.data", "IterableDataset")


def _split_item_fields(data: Any) -> list[Any]:
    """Return one sequence for each field of a PyTorch dataset's items, such as the rows and their labels.

    An item that is not a tuple, or is a tuple of scalars, is one row.
    """
    if type(data) is sys.modules["torch.utils.data"].TensorDataset and data.tensors[0].ndim > 1:
        return list(data.tensors)  # without a copy

    items = [data[index] for index in range(len(data))]
    if not items or not isinstance(items[0], tuple) or all(np.ndim(value) == 0 for value in items[0]):
        return [items]
    if any(not isinstance(item, tuple) or len(item) != len(items[0]) for item in items):
        raise IfsgenError("the dataset's items have different numbers of fields; return (row, label) for every item.")
    return [_stack_field(values) for values in zip(*items, strict=True)]


def _stack_field(values: tuple[Any, ...]) -> Any:
    """Stack tensors of one shape. Return other `values` as they are, for NumPy to convert or to reject."""
    torch = sys.modules["torch"]
    is_stackable = all(torch.is_tensor(value) and value.shape == values[0].shape for value in values)
    return torch.stack(values) if is_stackable else values


def _convert_torch_dataset(data: Any, name: str, types: Mapping[Any, str] | None) -> Dataset:
    """Read the first field of each item as its row, and the second, if there is one, as its label."""
    rows, *other_fields = _split_item_fields(data)
    dataset = from_array(rows, name, types)
    if len(other_fields) > 1:
        dataset.notes.append(f"Used the first field of each item of {name}, and not the other {len(other_fields)}.")
    elif other_fields:
        try:
            add_labels(dataset, other_fields[0])
        except IfsgenError as error:
            dataset.notes.append(f"Ignored the second field of each item of {name}: {error}")
    return dataset


def _reject_column_types(types: Mapping[Any, str] | None, description: str) -> None:
    if types:
        raise IfsgenError(f"types applies only to the columns of a table, and this data is {description}; remove it.")


def _validate_real_dtype(array: np.ndarray, name: str) -> None:
    if array.dtype.kind not in "biuf":
        raise IfsgenError(f"{name} holds values of type {array.dtype}; convert them to real numbers.")


def _build_table_dataset(array: np.ndarray, name: str, config: DataConfig, from_file: bool) -> Dataset:
    import pandas as pd

    if array.ndim == 1:
        array = array[:, None]
    row_count, column_count = array.shape
    uses_all_columns = config.columns is None
    if uses_all_columns:  # before the indices of a huge number of columns are listed
        validate_point_limits(row_count, column_count, name)

    table = TableSource(name, column_count, requested_columns=config.columns, types=config.types, from_file=from_file)
    column_indices = table.select_columns()
    validate_point_limits(row_count, len(column_indices), name)

    values = np.asarray(array if uses_all_columns else array[:, column_indices], dtype=np.float64)
    return build_dataset(pd.DataFrame(values, columns=column_indices, copy=False), table, config.missing)


def _add_stored_labels(dataset: Dataset, path: Path) -> None:
    """Add the labels of an .npz file, if it has any. Labels are optional, so invalid ones only cause a note."""
    if path.suffix.lower() != ".npz":
        return
    with zipfile.ZipFile(path) as archive:
        member_names = archive.namelist()
    # The only array of a file is the data, whatever its name.
    if f"{LABELS_ARRAY_NAME}.npy" not in member_names or len(member_names) == 1:
        return

    try:
        add_labels(dataset, _open_array(path, LABELS_ARRAY_NAME).array)
    except IfsgenError as error:
        dataset.notes.append(f"Ignored the labels: {error}")


def _open_array(path: Path, array_name: str) -> StoredArray:
    """Open an .npy file, or the array `array_name` of an .npz file. Large arrays are memory-mapped."""
    try:
        if path.suffix.lower() == ".npy":
            return StoredArray(np.lib.format.open_memmap(path, mode="r"), [])
        return _open_archived_array(path, array_name)
    except IfsgenError:  # a subclass of ValueError
        raise
    except (ValueError, EOFError, MemoryError, TokenError, zipfile.BadZipFile, zlib.error) as error:
        if "max_header_size" in str(error):
            raise IfsgenError(
                f"{path} has a header over NumPy's limit of {MAX_NPY_HEADER_BYTES:,} bytes, as a structured array with "
                "many fields does; save a plain array of numbers, or save the table as Parquet."
            ) from None
        raise IfsgenError(
            f"{path} is damaged, is not a NumPy file or holds pickled objects, which are never loaded; "
            "save an array of numbers with numpy.save."
        ) from None


def _open_archived_array(path: Path, array_name: str) -> StoredArray:
    """Open the array `array_name` of an .npz file, or its only array. `np.load` cannot memory-map such an array."""
    with zipfile.ZipFile(path) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        if array_name in members:
            selected_name = array_name
        elif len(members) == 1:
            [selected_name] = members
        else:
            raise IfsgenError(
                f"{path} has no array called {array_name!r}, only: {format_list(list(members)) or 'nothing'}; "
                f"save it with numpy.savez(path, {array_name}=array)."
            )

        unused_names = [name for name in members if name not in (selected_name, LABELS_ARRAY_NAME)]
        notes = [f"Used {array_name!r} from {path}, and not {format_list(unused_names)}."] if unused_names else []

        member = members[selected_name]
        if member.file_size <= MAX_IN_MEMORY_BYTES:
            # After this check, a `MemoryError` means that the header declares a false shape.
            require_memory(member.file_size, str(path), "allow more memory, or use less data")
            with archive.open(member) as file:
                return StoredArray(np.lib.format.read_array(file, allow_pickle=False), notes)

        validate_temporary_space(member.file_size, str(path))
        # The mapping stays valid after the directory is deleted.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            return StoredArray(np.lib.format.open_memmap(archive.extract(member, directory), mode="r"), notes)
