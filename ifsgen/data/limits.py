"""Limits on the size of a dataset."""

from ifsgen.errors import IfsgenError

# With fewer rows, too few remain for training after the held-out rows are taken.
MIN_ROWS = 50
# A value that fewer rows share could identify those rows, so it never appears in samples or messages.
MIN_GROUP_SIZE = 5
# The most columns of a table, whose latent space fits a conditional distribution to each column.
MAX_COLUMNS = 256
# The most coordinates of a point. Whitening needs a covariance matrix of this size.
MAX_DIMENSION = 4096
# Points are held in memory, and this many float64 values take 4 GB.
MAX_NUMBERS = 500_000_000
# The paths of all the images of a directory are held in memory.
MAX_IMAGE_COUNT = 5_000_000
# The largest width or height, in pixels, of the images of a dataset.
MAX_IMAGE_SIDE = 1024
# A larger array that is decompressed or decoded goes to a memory-mapped temporary file.
MAX_IN_MEMORY_BYTES = 256 * 2**20
# `numpy.load` refuses a longer header. Only a structured array's field names can make it so long.
MAX_NPY_HEADER_BYTES = 10_000


def validate_point_limits(row_count: int, column_count: int, name: str) -> None:
    """Raise `IfsgenError` if the points or the table called `name` exceed `MAX_DIMENSION` or `MAX_NUMBERS`."""
    if column_count > MAX_DIMENSION:
        raise IfsgenError(
            f"{name} has {column_count} columns and the limit is {MAX_DIMENSION}; select some with data.columns, "
            "or reshape flattened images to N,H,W,C."
        )
    if row_count * column_count > MAX_NUMBERS:
        raise IfsgenError(f"{name} holds more than the limit of {MAX_NUMBERS:,} numbers; use fewer rows.")


def validate_image_count(image_count: int, name: str) -> None:
    """Raise `IfsgenError` if the dataset called `name` has more than `MAX_IMAGE_COUNT` images."""
    if image_count > MAX_IMAGE_COUNT:
        raise IfsgenError(f"{name} holds more than the limit of {MAX_IMAGE_COUNT:,} images; use a subset.")


def validate_image_limits(image_count: int, height: int, width: int, name: str) -> None:
    """Raise `IfsgenError` if the images called `name` exceed `MAX_IMAGE_COUNT` or `MAX_IMAGE_SIDE`."""
    validate_image_count(image_count, name)
    if max(height, width) > MAX_IMAGE_SIDE:
        raise IfsgenError(
            f"{name} has images of {width}×{height} pixels and the limit is {MAX_IMAGE_SIDE} per side; "
            "resize them, for example with data.size=64."
        )
