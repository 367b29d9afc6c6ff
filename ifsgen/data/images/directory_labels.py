"""The labels of an image directory: those of StyleGAN's `dataset.json`, or else the names of the subdirectories."""

import json
import os
import re
from pathlib import Path

from ifsgen.data.dataset import Dataset
from ifsgen.data.formatting import format_error, format_list
from ifsgen.data.labels import encode_labels
from ifsgen.errors import IfsgenError

LABEL_FILE_NAME = "dataset.json"
# A shard is a directory of 1,000 consecutively numbered images, whose name follows from their numbers. Class
# directories can be numbered too, but their names are unrelated to those of their files.
SHARD_PATTERNS = (
    re.compile(r"(\d{5})/img\1\d{3}"),  # StyleGAN's dataset tool: 00012/img00012345.png
    re.compile(r"(\d{2})000/(img000)?\1\d{3}"),  # FFHQ: 12000/12345.png
)


def find_label_file(image_paths: list[str], other_paths: list[str]) -> str | None:
    """Return the `dataset.json` among `other_paths` whose directory contains all `image_paths`, if there is one."""
    ancestor = Path(_find_common_directory(image_paths))
    label_paths = (path for path in other_paths if os.path.basename(path) == LABEL_FILE_NAME)
    return next((path for path in label_paths if ancestor.is_relative_to(Path(path).parent)), None)


def add_directory_labels(dataset: Dataset, image_paths: list[str], label_path: str | None) -> None:
    """Set `dataset.labels` from the file `label_path`, or else from the subdirectories of `image_paths`.

    Labels are optional, so an invalid file only causes a note.
    """
    if label_path is not None:
        try:
            _add_file_labels(dataset, image_paths, label_path)
        except IfsgenError as error:
            dataset.notes.append(f"Ignored {label_path}: {error}")
        else:
            return
    _add_subdirectory_labels(dataset, image_paths)


def _add_file_labels(dataset: Dataset, image_paths: list[str], label_path: str) -> None:
    """Read `{"labels": [[relative_path, label], …]}`. A set without labels has `{"labels": null}`."""
    remedy = 'write {"labels": [[path, label], …]}'
    try:
        entries = json.loads(Path(label_path).read_bytes())["labels"]
        label_by_name = {name.replace("\\", "/"): label for name, label in entries or ()}
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise IfsgenError(f"it has no valid list of labels ({format_error(error)}); {remedy}.") from None
    if entries is None:
        return

    label_directory = Path(label_path).parent
    names = [Path(path).relative_to(label_directory).as_posix() for path in image_paths]
    unlabeled_names = [repr(name) for name in names if name not in label_by_name]
    if unlabeled_names:
        raise IfsgenError(f"it has no label for {format_list(unlabeled_names)}; list every image.")

    dataset.labels = encode_labels([label_by_name[name] for name in names], len(dataset.values), dataset.dropped_rows)
    dataset.notes.append(f"Read the labels {format_list(dataset.labels.names)} from {label_path}.")


def _add_subdirectory_labels(dataset: Dataset, paths: list[str]) -> None:
    """Label each image with the first directory below the common ancestor of `paths`, if every image has one."""
    ancestor = _find_common_directory(paths)
    relative_parts = [os.path.relpath(path, ancestor).split(os.sep) for path in paths]
    if any(len(parts) == 1 for parts in relative_parts) or all(map(_is_in_shard, relative_parts)):
        return

    dataset.labels = encode_labels([parts[0] for parts in relative_parts], len(dataset.values), dataset.dropped_rows)
    label_names = format_list([repr(name) for name in dataset.labels.names])
    dataset.notes.append(f"Read labels from the subdirectories {label_names}.")


def _is_in_shard(relative_parts: list[str]) -> bool:
    """Test whether the components of an image's relative path are a shard and a file of that shard."""
    path_without_suffix, _ = os.path.splitext("/".join(relative_parts))
    return any(pattern.fullmatch(path_without_suffix) for pattern in SHARD_PATTERNS)


def _find_common_directory(paths: list[str]) -> str:
    return os.path.commonpath([os.path.dirname(path) for path in paths])
