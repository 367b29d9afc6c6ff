"""Read a directory of image files of mixed sizes, modes and orientations."""

import os
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from ifsgen.data.dataset import Dataset, iter_chunks
from ifsgen.data.formatting import format_count, format_error, format_list
from ifsgen.data.images.conversion import concatenate_images, format_resize_note, resize_and_crop
from ifsgen.data.images.decoding import (
    BitDepthEstimator,
    composite_on_white,
    convert_to_color,
    decode_image,
    fill_transparent_pixels,
    has_image_suffix,
)
from ifsgen.data.images.directory_labels import add_directory_labels, find_label_file
from ifsgen.data.limits import validate_image_count, validate_image_limits
from ifsgen.errors import IfsgenError

# Without `data.size`, images are scaled down until their longer side is at most this.
DEFAULT_IMAGE_SIDE = 64
# The default size is the median of about this many images.
SIZE_SAMPLE_COUNT = 64
# Files are decoded in batches, which bounds the memory in use and reports a damaged file early.
DECODE_BATCH_SIZE = 256
MAX_DECODE_THREADS = 8
# Alpha is kept if a larger fraction of the images has transparency, so that one odd file does not add a channel.
MIN_TRANSPARENT_FRACTION = 0.01
# The number of unreadable files that a message names.
MAX_LISTED_FILES = 3


class DirectoryListing(NamedTuple):
    """The paths of the visible files under a directory, split by whether they have an image suffix."""

    image_paths: list[str]
    other_paths: list[str]


def read_image_directory(directory: Path, size: int | None, drop_invalid: bool) -> Dataset:
    """Read all the images under `directory`, with the labels of a `dataset.json` or of their subdirectories.

    See `read_image_files` for `size` and `drop_invalid`.
    """
    image_paths, other_paths = _list_files(directory)
    if not image_paths:
        contents = f"no images, only {_format_file_names(other_paths, directory)}" if other_paths else "no images"
        raise IfsgenError(
            f"{directory} holds {contents}; "
            "set data.path to a directory of PNG, JPEG, BMP, GIF, TIFF, WebP, AVIF or PPM files."
        )

    dataset = read_image_files(image_paths, directory, size, drop_invalid)
    label_path = find_label_file(image_paths, other_paths)
    add_directory_labels(dataset, image_paths, label_path)

    skipped_paths = [path for path in other_paths if path != label_path]
    if skipped_paths:
        dataset.notes.append(
            f"Skipped {format_count(len(skipped_paths), 'file')} with no image suffix in {directory}: "
            f"{_format_file_names(skipped_paths, directory)}."
        )
    return dataset


def read_image_files(paths: list[str], directory: Path, size: int | None, drop_invalid: bool) -> Dataset:
    """Decode image files to one size.

    The result is RGBA if over 1% of the images have transparency, grayscale if every image is, and otherwise RGB.

    Args:
        paths: The files, in row order.
        directory: The directory that contains them, for messages.
        size: The side of the square to which images are scaled and cropped. By default their median size is used,
            scaled down to at most `DEFAULT_IMAGE_SIDE`.
        drop_invalid: Whether to drop unreadable files instead of raising an error.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Pillow warns of malformed metadata and of large images
        width, height = (size, size) if size else _compute_default_size(paths)
        validate_image_limits(len(paths), height, width, str(directory))

        decoder = _FileDecoder(paths, directory, width, height, drop_invalid)
        values = decoder.decode_files(keep_alpha=False)
        keep_alpha = len(decoder.transparent_paths) > MIN_TRANSPARENT_FRACTION * len(paths)
        if keep_alpha:  # only such a set is decoded twice
            values = decoder.decode_files(keep_alpha=True)

    if len(values) == 0:
        raise IfsgenError(f"no image in {directory} can be read: {decoder.format_errors()}; replace them.")
    if not keep_alpha and _is_grayscale(values):
        first_channel = (chunk[..., :1] for chunk in iter_chunks(values))
        values = concatenate_images(first_channel, (len(values), height, width, 1), str(directory))
    return Dataset(values, notes=decoder.format_notes(keep_alpha), dropped_rows=list(decoder.errors), kind="images")


class _FileDecoder:
    """Decodes files in a thread pool, and records what the user must be told about them."""

    def __init__(self, paths: list[str], directory: Path, width: int, height: int, drop_invalid: bool) -> None:
        self.paths = paths
        self.directory = directory
        self.width = width
        self.height = height
        self.drop_invalid = drop_invalid
        self.bit_depth_estimator = BitDepthEstimator(paths)
        self.original_sizes: set[tuple[int, int]] = set()
        self.transparent_paths: set[str] = set()
        self.errors: dict[int, str] = {}  # why each unreadable file failed, by its index in `paths`

    def decode_files(self, keep_alpha: bool) -> np.ndarray:
        """Return the readable images as RGBA if `keep_alpha` is true, and otherwise as RGB."""
        self.errors = {}
        max_shape = (len(self.paths), self.height, self.width, 4 if keep_alpha else 3)
        with ThreadPoolExecutor(min(MAX_DECODE_THREADS, os.cpu_count() or 1)) as pool:
            return concatenate_images(self._iter_images(pool, keep_alpha), max_shape, str(self.directory))

    def format_errors(self) -> str:
        """List the first unreadable files, each with its cause."""
        descriptions = [
            f"{os.path.relpath(self.paths[index], self.directory)!r} ({cause})" for index, cause in self.errors.items()
        ]
        return format_list(descriptions, MAX_LISTED_FILES)

    def format_notes(self, keep_alpha: bool) -> list[str]:
        """Describe how the images were converted, and which were dropped."""
        notes = self.bit_depth_estimator.format_notes(str(self.directory))

        transparent_images = format_count(len(self.transparent_paths), "image")
        if keep_alpha:
            notes.append(f"Kept the transparency of {transparent_images} as a fourth channel.")
        elif self.transparent_paths:
            notes.append(f"Composited {transparent_images} with transparency on white.")

        if len(self.original_sizes) > 1:
            notes.append(format_resize_note(f"images of {len(self.original_sizes):,} sizes", self.width, self.height))
        elif self.original_sizes != {(self.width, self.height)}:
            [(width, height)] = self.original_sizes
            notes.append(format_resize_note(f"the {width}×{height} images", self.width, self.height))

        if self.errors:
            unreadable_images = format_count(len(self.errors), "unreadable image")
            notes.append(f"Dropped {unreadable_images} from {self.directory}: {self.format_errors()}.")
        return notes

    def _iter_images(self, pool: ThreadPoolExecutor, keep_alpha: bool) -> Iterator[np.ndarray]:
        for start in range(0, len(self.paths), DECODE_BATCH_SIZE):
            batch = self.paths[start : start + DECODE_BATCH_SIZE]
            futures = [pool.submit(self._decode_file, path, keep_alpha) for path in batch]
            for index, future in enumerate(futures, start):
                try:
                    image = future.result()
                except Image.UnidentifiedImageError:
                    self.errors[index] = "not an image"
                except Exception as error:  # Pillow's decoders raise many types
                    self.errors[index] = format_error(error)
                else:
                    yield image

            if self.errors and not self.drop_invalid:
                raise IfsgenError(
                    f"{self.directory} has unreadable images, starting with {self.format_errors()}; "
                    "remove them, or add data.missing=drop."
                )

    def _decode_file(self, path: str, keep_alpha: bool) -> np.ndarray:
        decoded = decode_image(path, max(self.width, self.height))
        self.original_sizes.add(decoded.full_size)
        image = convert_to_color(decoded, self.bit_depth_estimator)
        if image.mode == "RGBA":
            self.transparent_paths.add(path)

        if keep_alpha:
            return fill_transparent_pixels(resize_and_crop(image.convert("RGBA"), self.width, self.height))
        if image.mode == "RGBA":
            image = composite_on_white(image)
        return resize_and_crop(image, self.width, self.height)


def _list_files(directory: Path) -> DirectoryListing:
    """List the files recursively, in an order that does not depend on the file system. Hidden files are ignored."""

    def raise_error(error: OSError) -> None:
        raise error

    listing = DirectoryListing([], [])
    visited_directories = set()
    for parent, subdirectory_names, file_names in os.walk(directory, onerror=raise_error, followlinks=True):
        real_parent = os.path.realpath(parent)
        if real_parent in visited_directories:  # reached again through a symbolic link
            subdirectory_names.clear()
            continue
        visited_directories.add(real_parent)

        subdirectory_names[:] = sorted(
            name for name in subdirectory_names if not name.startswith(".") and name != "__MACOSX"
        )
        for name in sorted(file_names):
            if not name.startswith("."):
                paths = listing.image_paths if has_image_suffix(name) else listing.other_paths
                paths.append(os.path.join(parent, name))
        validate_image_count(len(listing.image_paths), str(directory))
    return listing


def _format_file_names(paths: list[str], directory: Path) -> str:
    return format_list([repr(os.path.relpath(path, directory)) for path in paths])


def _compute_default_size(paths: list[str]) -> tuple[int, int]:
    """Return the median width and height of evenly spaced images, scaled down to at most `DEFAULT_IMAGE_SIDE`."""
    sizes = []
    for path in paths[:: max(1, len(paths) // SIZE_SAMPLE_COUNT)]:
        with suppress(Exception):  # a damaged file is reported when it is decoded
            sizes.append(decode_image(path, target_side=1).full_size)
    if not sizes:
        return DEFAULT_IMAGE_SIDE, DEFAULT_IMAGE_SIDE

    median_size = np.median(sizes, axis=0)
    width, height = median_size * min(1, DEFAULT_IMAGE_SIDE / median_size.max())
    return max(1, round(width)), max(1, round(height))


def _is_grayscale(images: np.ndarray) -> bool:
    return all((chunk == chunk[..., :1]).all() for chunk in iter_chunks(images))
