"""Convert images to one uint8 array of shape `(N, H, W, C)`, chunk by chunk, so they are never all held as floats."""

import math
import shutil
import tempfile
from collections.abc import Iterable, Iterator

import numpy as np
from PIL import Image, ImageOps

from ifsgen.data.dataset import Dataset, iter_chunks
from ifsgen.data.formatting import format_count, format_list
from ifsgen.data.limits import MAX_IN_MEMORY_BYTES, validate_image_limits
from ifsgen.errors import IfsgenError

# An axis of at most this length is likely to hold channels: RGBA has four.
MAX_TYPICAL_CHANNEL_COUNT = 4
# Resampling can leave float pixels this far outside [0, 1].
FLOAT_RANGE_TOLERANCE = 1e-3


def build_image_dataset(array: np.ndarray, name: str, size: int | None = None, drop_invalid: bool = False) -> Dataset:
    """Build a dataset of images. A contiguous uint8 array that needs no conversion is not copied.

    Args:
        array: Integers from 0 to 255 or floats from 0 to 1, of shape `(N, H, W)`, `(N, H, W, C)` or `(N, C, H, W)`.
        name: How notes and error messages refer to `array`.
        size: If set, each image is scaled and center-cropped to `size × size` pixels.
        drop_invalid: Whether to drop images with NaN or infinite values instead of raising an error.

    Raises:
        IfsgenError: If the array is empty or too large, its layout is ambiguous, or a pixel value is invalid.
    """
    if array.size == 0:
        raise IfsgenError(f"{name} has shape {array.shape} and so holds no images; provide at least one.")

    notes = []
    if array.ndim == 3:
        array = array[..., None]
    elif _is_channels_first(array.shape, name):
        notes.append(f"Read {name}, of shape {array.shape}, as N,C,H,W.")
        array = array.transpose(0, 2, 3, 1)

    image_count, height, width, channel_count = array.shape
    output_height = size or height
    output_width = size or width
    output_shape = (image_count, output_height, output_width, channel_count)
    validate_image_limits(image_count, output_height, output_width, name)
    if array.dtype == np.uint8 and output_shape == array.shape and array.flags.c_contiguous:
        return Dataset(array, notes=notes, kind="images")

    invalid_rows: list[int] = []
    chunks = _iter_uint8_chunks(array, name, invalid_rows)
    if output_shape != array.shape:
        notes.append(format_resize_note(f"the {width}×{height} images", output_width, output_height))
        chunks = (_resize_channels(image, output_width, output_height) for chunk in chunks for image in chunk)
    values = concatenate_images(chunks, output_shape, name)

    if invalid_rows:
        description = (
            f"{format_count(len(invalid_rows), 'image')} with NaN or infinite values "
            f"(row {format_list(invalid_rows)}, counting from 0)"
        )
        if not drop_invalid or len(invalid_rows) == image_count:
            raise IfsgenError(f"{name} has {description}; correct or drop them (for a file, add data.missing=drop).")
        notes.append(f"Dropped {description} from {name}.")
    return Dataset(values, notes=notes, dropped_rows=invalid_rows, kind="images")


def resize_and_crop(image: Image.Image, width: int, height: int) -> np.ndarray:
    """Scale `image` to cover `width × height` pixels, keeping its aspect ratio, and crop it about its center."""
    if image.size != (width, height):
        image = ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)
    return np.asarray(image)


def format_resize_note(description: str, width: int, height: int) -> str:
    """Return the note that the images called `description` went through `resize_and_crop`."""
    return f"Resized {description} to {width}×{height} pixels, cropping about the center; data.size changes this."


def concatenate_images(chunks: Iterable[np.ndarray], max_shape: tuple[int, ...], name: str) -> np.ndarray:
    """Collect uint8 images in one array, which is memory-mapped from an unlinked temporary file if it is large.

    Args:
        chunks: Single images or batches of images.
        max_shape: `(N, H, W, C)`, where `N` is an upper bound on the number of images.
        name: How an error message refers to the images.
    """
    image_shape = max_shape[1:]
    max_byte_count = math.prod(max_shape)
    if max_byte_count <= MAX_IN_MEMORY_BYTES:
        buffer = bytearray()
        for chunk in chunks:
            buffer += chunk.tobytes()
        return np.frombuffer(buffer, np.uint8).reshape(-1, *image_shape)

    validate_temporary_space(max_byte_count, name)
    # The file is written before it is mapped: with a writable mapping, a full disk kills the process without an error.
    with tempfile.TemporaryFile() as file:
        for chunk in chunks:
            file.write(chunk.tobytes())
        file.flush()
        image_count = file.tell() // math.prod(image_shape)
        if image_count == 0:  # an empty file cannot be mapped
            return np.empty((0, *image_shape), np.uint8)
        return np.memmap(file, np.uint8, "r", shape=(image_count, *image_shape))


def validate_temporary_space(byte_count: int, name: str) -> None:
    """Raise `IfsgenError` if the temporary directory has fewer than `byte_count` bytes free for the data `name`."""
    directory = tempfile.gettempdir()
    free_bytes = shutil.disk_usage(directory).free
    if byte_count > free_bytes:
        raise IfsgenError(
            f"{name} needs {byte_count / 1e9:.1f} GB of temporary space and {directory} has {free_bytes / 1e9:.1f} GB "
            "free; set TMPDIR to a larger disk, or use less data or a smaller data.size."
        )


def _is_channels_first(shape: tuple[int, ...], name: str) -> bool:
    """Distinguish N,C,H,W from N,H,W,C by assuming that channels are few or that images are square."""
    _, first, middle, last = shape
    if first < min(middle, last) and (first <= MAX_TYPICAL_CHANNEL_COUNT < last or middle == last):
        return True
    if last <= max(MAX_TYPICAL_CHANNEL_COUNT, min(first, middle)) or first == middle:
        return False
    raise IfsgenError(
        f"{name} has shape {shape}, which may be N,H,W,C or N,C,H,W; "
        "put the channels last, and make the images square if they have more channels than pixels per side."
    )


def _iter_uint8_chunks(array: np.ndarray, name: str, invalid_rows: list[int]) -> Iterator[np.ndarray]:
    """Yield chunks of uint8 images. Skip images that are not finite, and append their indices to `invalid_rows`."""
    is_integer = array.dtype.kind in "iu"
    min_allowed = 0 if is_integer else -FLOAT_RANGE_TOLERANCE
    max_allowed = 255 if is_integer else 1 + FLOAT_RANGE_TOLERANCE

    start = 0
    for chunk in iter_chunks(array):
        is_finite = np.isfinite(chunk).all(axis=(1, 2, 3))
        invalid_rows.extend((start + np.flatnonzero(~is_finite)).tolist())
        start += len(chunk)

        images = chunk[is_finite]
        for extreme_value in (float(images.min(initial=0)), float(images.max(initial=0))):
            if not min_allowed <= extreme_value <= max_allowed:
                raise IfsgenError(
                    f"{name} has the pixel value {extreme_value:g} ({array.dtype}); "
                    "rescale the images to integers from 0 to 255, or to floats from 0 to 1."
                )
        if not is_integer:
            images = np.rint(images.astype(np.float32) * 255)
        yield images.astype(np.uint8)


def _resize_channels(image: np.ndarray, width: int, height: int) -> np.ndarray:
    """Resize each channel separately: Pillow supports few channel counts, and treats a fourth channel as alpha."""
    return np.dstack([resize_and_crop(Image.fromarray(channel), width, height) for channel in image.transpose(2, 0, 1)])
