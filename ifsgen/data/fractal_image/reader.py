"""The reader of `data=picture`: from an image file to a foreground mask and its points."""

import os
import warnings
from typing import Any

import numpy as np
from PIL import Image

from ifsgen.data.dataset import Dataset
from ifsgen.data.formatting import format_count, format_error
from ifsgen.data.fractal_image import colors
from ifsgen.data.images import decoding
from ifsgen.data.limits import MIN_ROWS
from ifsgen.errors import IfsgenError

# The image is held in memory, with up to four bytes per pixel.
MAX_PIXEL_COUNT = 100_000_000
# `Dataset.values` holds at most this many points. The mask keeps every foreground pixel.
MAX_POINT_COUNT = 500_000
# The image's background may differ from `data.background` by this many levels: its "white" may be light gray.
MAX_BACKGROUND_DISTANCE = 48


def is_fractal_image(data: Any) -> bool:
    """Test whether an object passed from Python is a single image: a PIL image, or the path of an image file."""
    if isinstance(data, str | os.PathLike):
        return decoding.has_image_suffix(data)
    return isinstance(data, Image.Image)


def read_fractal_image(source: str | os.PathLike[str] | Image.Image, background: str | None = None) -> Dataset:
    """Read the foreground pixels of an image.

    Args:
        source: A PIL image, or the path of an image file.
        background: The name of the background color. By default it is detected.

    Returns:
        A dataset with the foreground mask. Its values are the centers of the foreground pixels: the pixel at
        `(row, column)` is the point `(column + 0.5, height − row − 0.5)`, so y points up.

    Raises:
        IfsgenError: If the image is unreadable or too large, or has fewer than `MIN_ROWS` foreground pixels.
    """
    # These import SciPy's filters, which takes long.
    from ifsgen.data.fractal_image import axes_removal, borders, segmentation

    image_source = source if isinstance(source, Image.Image) else os.path.expanduser(source)
    name = image_source if isinstance(image_source, str) else "the image"
    pixels = _read_pixels(image_source, name)
    if colors.compute_dynamic_range(pixels) == 0:
        raise IfsgenError(
            f"{name} is blank: every pixel is {colors.format_color(pixels[0, 0])}; use an image of a fractal."
        )

    background_color = None if background is None else _match_background_color(background, pixels, name)
    layout = borders.detect_layout(pixels, background_color)
    contrast = segmentation.compute_contrast(pixels, layout.background)
    del pixels  # frees up to 400 MB
    if layout.has_axes:
        axes_removal.erase_grid_lines(contrast[layout.window])
    mask = segmentation.segment_foreground(contrast, layout.window, layout.background)
    if layout.has_axes:
        axes_removal.erase_ticks(mask[layout.window])

    background_name = colors.format_color(layout.background)
    foreground_count = int(np.count_nonzero(mask))
    foreground_pixels = format_count(foreground_count, "foreground pixel")
    if foreground_count < MIN_ROWS:
        raise IfsgenError(
            f"{name} has {foreground_pixels} on its {background_name} background, and at least {MIN_ROWS} are "
            "required; plot more points, or render it larger."
        )

    note = f"Used {background_name} as the background of {name}, which leaves {foreground_pixels}"
    height, width = mask[layout.window].shape
    if (height, width) != mask.shape:
        rows, columns = layout.window
        border = "the axes and labels" if layout.has_axes else "the frame"
        note += f", and dropped {border} around the {width}×{height} pixels from column {columns.start}, "
        note += f"row {rows.start}"
    return Dataset(_sample_pixel_centers(mask), notes=[f"{note}."], foreground_mask=mask, kind="fractal_image")


def _read_pixels(source: decoding.ImageSource, name: str) -> np.ndarray:
    """Decode `source`, and translate Pillow's errors."""
    size_message = f"{name} has more than the limit of {MAX_PIXEL_COUNT:,} pixels; resize it."
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Pillow warns of malformed metadata and of large images
            width, height = decoding.read_stored_size(source)
            if width * height > MAX_PIXEL_COUNT:
                raise IfsgenError(size_message)
            return _decode_pixels(source, max(width, height))
    except (IfsgenError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise IfsgenError(size_message) from None
    except Exception as error:  # Pillow's decoders raise many types
        cause = "unknown format" if isinstance(error, Image.UnidentifiedImageError) else format_error(error)
        raise IfsgenError(f"cannot read {name} as an image ({cause}); use a PNG, JPEG or TIFF file.") from None


def _decode_pixels(source: decoding.ImageSource, longer_side: int) -> np.ndarray:
    """Return uint8 pixels of shape `(height, width, channels)`: grayscale, RGB, or RGBA with premultiplied alpha."""
    decoded = decoding.decode_image(source, longer_side)
    if decoded.image.mode in ("1", "L") and not decoded.image.has_transparency_data:
        return np.asarray(decoded.image.convert("L"))[..., None]  # a third of the memory of RGB

    image = decoding.convert_to_color(decoded, decoding.BitDepthEstimator([source]))
    del decoded
    # With premultiplied alpha, all fully transparent pixels are equal, whatever color they store.
    return np.asarray(image.convert("RGBa") if image.mode == "RGBA" else image)


def _match_background_color(color_name: str, pixels: np.ndarray, name: str) -> np.ndarray:
    """Return the dominant color among the image's pixels that are close to the color `color_name`."""
    channel_count = pixels.shape[2]
    subsample = colors.subsample_image(pixels)
    distances = colors.compute_color_distance(subsample, colors.parse_color(color_name, channel_count))
    matching_pixels = subsample[distances <= MAX_BACKGROUND_DISTANCE]
    lacks_alpha = color_name == colors.TRANSPARENT and channel_count < 4
    if len(matching_pixels) == 0 or lacks_alpha:
        raise IfsgenError(f"data.background is {color_name}, and {name} has no such color; correct it, or remove it.")
    return colors.find_dominant_color(matching_pixels)


def _sample_pixel_centers(mask: np.ndarray) -> np.ndarray:
    """Return the centers of all foreground pixels, or of a fixed random subset of `MAX_POINT_COUNT`, in row order.

    The mask is scanned row by row, because the indices of all its foreground pixels can take gigabytes.
    """
    row_counts = [np.count_nonzero(row) for row in mask]
    foreground_count = int(sum(row_counts))
    # A rank is the index of a pixel among the foreground pixels.
    if foreground_count > MAX_POINT_COUNT:
        rng = np.random.default_rng(0)
        ranks = np.sort(rng.choice(foreground_count, MAX_POINT_COUNT, replace=False, shuffle=False))
    else:
        ranks = np.arange(foreground_count)

    first_ranks = np.cumsum([0, *row_counts[:-1]])
    ranks_by_row = np.split(ranks, np.searchsorted(ranks, first_ranks[1:]))
    columns_by_row = [
        np.flatnonzero(row)[row_ranks - first_rank]
        for row, row_ranks, first_rank in zip(mask, ranks_by_row, first_ranks, strict=True)
    ]
    rows = np.repeat(np.arange(len(mask)), [len(row_ranks) for row_ranks in ranks_by_row])
    return np.stack([np.concatenate(columns_by_row) + 0.5, len(mask) - rows - 0.5], axis=1)
