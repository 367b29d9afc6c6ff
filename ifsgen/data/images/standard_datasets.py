"""Read scikit-learn's digits, and the training partitions of MNIST, Fashion-MNIST, CIFAR-10 and CelebA.

Files on disk are read directly, because importing torchvision takes seconds and it rejects Kaggle's layouts.
torchvision is used only to download.
"""

import gzip
import io
import os
import pickletools
import re
import shutil
import socket
import tarfile
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ifsgen.data.dataset import Dataset
from ifsgen.data.formatting import format_count, format_error, format_list
from ifsgen.data.images.conversion import build_image_dataset
from ifsgen.data.images.directories import DEFAULT_IMAGE_SIDE, MAX_LISTED_FILES, read_image_files
from ifsgen.data.labels import Labels
from ifsgen.errors import IfsgenError

# torchvision sets no timeout, and would wait indefinitely for a host that does not respond.
DOWNLOAD_TIMEOUT_SECONDS = 20

# These two tables are keyed by the name of torchvision's dataset class.
CLASS_NAMES: dict[str, list[Any]] = {
    "MNIST": list(range(10)),
    "FashionMNIST": ["t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot"],
    "CIFAR10": ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"],
}
MANUAL_DOWNLOAD_URLS = {
    "MNIST": "https://ossci-datasets.s3.amazonaws.com/mnist/train-images-idx3-ubyte.gz",
    "FashionMNIST": "https://github.com/zalandoresearch/fashion-mnist",
    "CIFAR10": "https://www.cs.toronto.edu/~kriz/cifar.html",
}

DIGITS_MAX_VALUE = 16

IDX_IMAGES_NAME = "train-images-idx3-ubyte"
# Kaggle's copies have a dot in the name, or put each file in a directory of the same name.
IDX_IMAGES_PATHS = (
    IDX_IMAGES_NAME,
    f"{IDX_IMAGES_NAME}.gz",
    "train-images.idx3-ubyte",
    f"{IDX_IMAGES_NAME}/{IDX_IMAGES_NAME}",
)
# The magic number of an IDX file of unsigned bytes is this plus its number of axes.
IDX_UINT8_MAGIC = 0x800
# MNIST and Fashion-MNIST share their file names. The mean pixel value distinguishes them: MNIST's is 0.131.
FASHION_MNIST_MEAN = 0.286
FASHION_MNIST_MEAN_TOLERANCE = 0.02

CIFAR_ARCHIVE_NAME = "cifar-10-python.tar.gz"
CIFAR_DIRECTORY_NAME = "cifar-10-batches-py"
CIFAR_BATCH_NAMES = [f"data_batch_{number}" for number in range(1, 6)]
CIFAR_STORED_SHAPE = (3, 32, 32)

CELEBA_DIRECTORY_NAME = "img_align_celeba"
# A line of the partition file, as text or as CSV, that assigns a file name to partition 0: the training set.
CELEBA_TRAINING_LINE_PATTERN = re.compile(r'^"?([\w.-]+)"?[ \t,;]+"?0"?[ \t]*$', re.MULTILINE)


class CifarBatch(NamedTuple):
    """Images of shape `(N, 32, 32, 3)` and their class indices."""

    images: np.ndarray
    label_indices: np.ndarray


def read_digits(size: int | None) -> Dataset:
    """Read the 1,797 digits of 8×8 pixels that scikit-learn ships, resized to `size` if it is set."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    labels = Labels(digits.target.astype(np.int64), list(range(10)))
    return replace(build_image_dataset(digits.images / DIGITS_MAX_VALUE, "digits", size), labels=labels)


def read_idx_dataset(root: Path, name: str, size: int | None, allow_download: bool) -> Dataset:
    """Read MNIST or Fashion-MNIST, with labels if their file is next to that of the images.

    Args:
        root: The directory to search, and to download to if the images are not there.
        name: "MNIST" or "FashionMNIST".
        size: If set, the side to which the images are resized.
        allow_download: Whether absent images are downloaded instead of raising an error.
    """
    for directory in (root / name / "raw", root / name, root):
        for relative_path in IDX_IMAGES_PATHS:
            if not (directory / relative_path).is_file():
                continue
            images = _read_idx_file(directory / relative_path, axis_count=3)
            if directory == root and _identify_idx_dataset(images) != name:
                continue
            labels = _read_idx_labels(directory / _get_labels_path(relative_path), len(images), name)
            return replace(build_image_dataset(images, name, size), labels=labels)

    _download_file(root, name, f"{name}/raw/{IDX_IMAGES_NAME}.gz", allow_download)
    return read_idx_dataset(root, name, size, allow_download=False)


def read_cifar10(root: Path, size: int | None, allow_download: bool) -> Dataset:
    """Read CIFAR-10 from its batch files or its archive under `root`, which `allow_download` lets it download."""
    path = _find_cifar10(root) or _download_file(root, "CIFAR10", CIFAR_ARCHIVE_NAME, allow_download)
    try:
        batches = {name: _parse_cifar_batch(content) for name, content in _iter_cifar_batch_files(path)}
        images = np.concatenate([batches[name].images for name in CIFAR_BATCH_NAMES])
        label_indices = np.concatenate([batches[name].label_indices for name in CIFAR_BATCH_NAMES])
    except (ValueError, EOFError, KeyError, tarfile.TarError, zlib.error) as error:
        raise _create_damaged_file_error(path, format_error(error)) from None

    labels = _build_labels(label_indices, len(images), "CIFAR10")
    return replace(build_image_dataset(images, "CIFAR-10", size), labels=labels)


def read_celeba(root: Path, size: int | None, drop_invalid: bool) -> Dataset:
    """Read CelebA from the user's own copy, in torchvision's layout or Kaggle's.

    It is never downloaded: its terms must be accepted, and its host often responds with a quota page.

    Args:
        root: The directory that contains the dataset, directly or in `celeba/`.
        size: The side to which the images are scaled and cropped, by default `DEFAULT_IMAGE_SIDE`.
        drop_invalid: Whether to skip absent and unreadable images instead of raising an error.
    """
    partition_path, directory = _find_celeba(root)
    partition_text = partition_path.read_text(encoding="utf-8-sig", errors="replace")
    training_names = CELEBA_TRAINING_LINE_PATTERN.findall(partition_text)
    if not training_names:
        raise _create_damaged_file_error(partition_path, "it lists no image in partition 0")

    present_names = set(os.listdir(directory))
    paths = [os.path.join(directory, name) for name in training_names if name in present_names]
    absent_names = [name for name in training_names if name not in present_names]
    absent_images = (
        f"{format_count(len(absent_names), 'training image')} ({format_list(absent_names, MAX_LISTED_FILES)})"
    )
    if absent_names and not (drop_invalid and paths):
        raise IfsgenError(
            f"{directory} lacks {absent_images}; extract it again, or add data.missing=drop to use the others."
        )

    dataset = read_image_files(paths, directory, size or DEFAULT_IMAGE_SIDE, drop_invalid)
    if absent_names:
        dataset.notes.append(f"Skipped {absent_images} that {directory} lacks.")
    return dataset


def _build_labels(label_indices: np.ndarray, image_count: int, name: str) -> Labels | None:
    """Return the labels of the dataset `name`, or None unless there is one valid class index for each image."""
    class_names = CLASS_NAMES[name]
    if len(label_indices) != image_count or (label_indices >= len(class_names)).any():
        return None
    return Labels(label_indices.astype(np.int64), class_names)


def _read_idx_file(path: Path, axis_count: int) -> np.ndarray:
    """Read a possibly gzipped IDX file: a magic number and the shape as big-endian uint32, and then the bytes."""
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        header = np.frombuffer(content, ">u4", count=1 + axis_count)
        magic, *shape = header.tolist()
        if magic != IDX_UINT8_MAGIC + axis_count:
            raise ValueError(f"not an IDX file of {'images' if axis_count == 3 else 'labels'}")
        return np.frombuffer(content, np.uint8, offset=header.nbytes).reshape(shape).copy()
    except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise _create_damaged_file_error(path, format_error(error)) from None


def _read_idx_labels(path: Path, image_count: int, name: str) -> Labels | None:
    if not path.is_file():
        return None
    labels = _build_labels(_read_idx_file(path, axis_count=1), image_count, name)
    if labels is None:
        raise _create_damaged_file_error(path, "its labels do not match the images")
    return labels


def _get_labels_path(images_path: str) -> str:
    """Return the path of the IDX labels that belong to the IDX images at `images_path`. Other paths are unchanged."""
    return re.sub(r"images([-.])idx3", r"labels\1idx1", images_path)


def _identify_idx_dataset(images: np.ndarray) -> str:
    """Identify the dataset of a file whose directory does not name it. The default is MNIST."""
    if images.size and abs(images.mean() / 255 - FASHION_MNIST_MEAN) < FASHION_MNIST_MEAN_TOLERANCE:
        return "FashionMNIST"
    return "MNIST"


def _find_cifar10(root: Path) -> Path | None:
    """Return the directory of the batch files, or else the archive, or None."""
    for directory in (root / CIFAR_DIRECTORY_NAME, root):
        if (directory / CIFAR_BATCH_NAMES[0]).is_file():
            return directory
    archive_path = root / CIFAR_ARCHIVE_NAME
    return archive_path if archive_path.is_file() else None


def _iter_cifar_batch_files(path: Path) -> Iterator[tuple[str, bytes]]:
    """Yield the name and the content of each training batch in the directory or archive `path`."""
    if path.is_dir():
        for name in CIFAR_BATCH_NAMES:
            yield name, (path / name).read_bytes()
        return

    with tarfile.open(path) as archive:
        for member in archive:
            name = Path(member.name).name
            file = archive.extractfile(member)
            if file is not None and name in CIFAR_BATCH_NAMES:
                yield name, file.read()


def _parse_cifar_batch(content: bytes) -> CifarBatch:
    """Extract the images and labels from a pickled batch by scanning its opcodes, since unpickling can run code.

    The pixels are the longest string. The labels are the one-byte integers between the key "labels" and the next
    string.
    """
    strings = []
    label_indices = []
    is_in_labels = False
    for opcode, argument, _ in pickletools.genops(content):
        if isinstance(argument, str | bytes | bytearray):
            strings.append(argument)
            is_in_labels = argument == ("labels" if isinstance(argument, str) else b"labels")
        elif is_in_labels and opcode.name == "BININT1":
            label_indices.append(argument)

    pixels = max(strings, key=len)
    pixel_bytes = pixels.encode("latin-1") if isinstance(pixels, str) else pixels
    images = np.frombuffer(pixel_bytes, np.uint8).reshape(-1, *CIFAR_STORED_SHAPE).transpose(0, 2, 3, 1)
    return CifarBatch(np.ascontiguousarray(images), np.array(label_indices, np.int64))


def _find_celeba(root: Path) -> tuple[Path, Path]:
    """Return the path of the partition file and the directory of the images."""
    candidate_paths = [
        directory / f"list_eval_partition{suffix}"
        for directory in (root / "celeba", root)
        for suffix in (".txt", ".csv")
    ]
    partition_path = next(filter(Path.is_file, candidate_paths), None)
    if partition_path is None or not (partition_path.parent / CELEBA_DIRECTORY_NAME).is_dir():
        raise IfsgenError(
            f"CelebA is not in {root}; get it from https://mmlab.ie.cuhk.edu.hk/projects/CelebA.html or Kaggle and put "
            f"the extracted {CELEBA_DIRECTORY_NAME} directory and list_eval_partition.txt (or .csv) in "
            f"{root / 'celeba'}, or set data.root."
        )

    directory = partition_path.parent / CELEBA_DIRECTORY_NAME
    if (directory / CELEBA_DIRECTORY_NAME).is_dir():  # Kaggle's layout
        directory /= CELEBA_DIRECTORY_NAME
    return partition_path, directory


def _download_file(root: Path, name: str, relative_path: str, allow_download: bool) -> Path:
    """Download the dataset `name` with torchvision, which verifies checksums, and keep `relative_path` and its labels.

    Only complete files appear under `root`. The labels are moved first, so that the images never exist without them.
    """
    target_path = root / relative_path
    remedy = f"get {target_path.name} from {MANUAL_DOWNLOAD_URLS[name]} and put it in {target_path.parent}"
    if not allow_download:
        raise IfsgenError(f"{name} is not in {root}; {remedy}.")

    from torchvision import datasets

    try:
        with (
            _set_socket_timeout(DOWNLOAD_TIMEOUT_SECONDS),
            tempfile.TemporaryDirectory() as staging_directory,
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            getattr(datasets, name)(staging_directory, download=True)
            labels_path = _get_labels_path(relative_path)
            if labels_path != relative_path and Path(staging_directory, labels_path).is_file():
                _move_atomically(Path(staging_directory, labels_path), root / labels_path)
            _move_atomically(Path(staging_directory, relative_path), target_path)
    except Exception as error:  # urllib, ssl, http.client and torchvision each have their own types
        raise IfsgenError(
            f"{name} is not in {root} and could not be downloaded ({format_error(error)}); {remedy}, or set data.root."
        ) from None
    return target_path


@contextmanager
def _set_socket_timeout(seconds: float) -> Iterator[None]:
    previous_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(seconds)
    try:
        yield
    finally:
        socket.setdefaulttimeout(previous_timeout)


def _move_atomically(source_path: Path, target_path: Path) -> None:
    """Move a file, possibly between file systems, so that `target_path` never holds a partial copy."""
    target_path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = target_path.with_name(f".{target_path.name}.{os.getpid()}")
    shutil.move(source_path, partial_path)
    partial_path.replace(target_path)


def _create_damaged_file_error(path: Path, cause: str) -> IfsgenError:
    return IfsgenError(f"{path} is damaged ({cause}); remove it and download it again.")
