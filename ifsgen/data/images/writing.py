"""Write image samples to a directory, one PNG file each."""

import re
import tempfile
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import numpy as np
from PIL import Image

from ifsgen.errors import IfsgenError, translate_write_errors

SAMPLE_NAME_PATTERN = re.compile(r"sample_\d+\.png")
# Indices are zero-padded so that the names sort in sample order.
MIN_INDEX_DIGITS = 5
# PNG holds at most RGBA.
MAX_PNG_CHANNELS = 4


def write_images(directory: Path, chunks: Iterable[np.ndarray], count: int) -> None:
    """Write images as `sample_00000.png`, `sample_00001.png` and so on.

    Earlier samples in `directory` are replaced only after all the new ones are written. Other files are kept.

    Args:
        directory: The output directory, which is created if necessary.
        chunks: Batches of uint8 images, each of shape `(batch_size, height, width, channels)`.
        count: The total number of images, which sets the width of the index in the file names.

    Raises:
        IfsgenError: If the samples are not images of at most four channels, or writing fails.
    """
    remaining_chunks = iter(chunks)
    first_chunk = next(remaining_chunks)
    if first_chunk.ndim != 4 or first_chunk.shape[3] > MAX_PNG_CHANNELS:
        description = "points" if first_chunk.ndim != 4 else f"images of {first_chunk.shape[3]} channels"
        raise IfsgenError(
            f"a directory takes one PNG per sample, and these samples are {description}; set out to a .npy file."
        )
    images = chain(first_chunk, chain.from_iterable(remaining_chunks))
    index_digits = max(MIN_INDEX_DIGITS, len(str(count - 1)))

    with translate_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=directory) as staging_directory:
            for index, image in enumerate(images):
                pixels = image[..., 0] if image.shape[2] == 1 else image
                Image.fromarray(pixels).save(Path(staging_directory, f"sample_{index:0{index_digits}}.png"))
            _replace_samples(directory, Path(staging_directory))


def _replace_samples(directory: Path, staging_directory: Path) -> None:
    for path in list(directory.iterdir()):
        if SAMPLE_NAME_PATTERN.fullmatch(path.name):
            path.unlink()
    for path in list(staging_directory.iterdir()):
        path.replace(directory / path.name)
