"""Decode one image file as a viewer shows it: in 8-bit color, with its EXIF orientation applied."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag

# The path of a file, or an image that is already open.
type ImageSource = str | Image.Image

IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
# Pillow picks a decoder by content and not by suffix, and some of its other decoders start external programs.
ALLOWED_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
# The transposition that displays an image correctly, for each value of the EXIF orientation tag.
ORIENTATION_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
COMMON_BIT_DEPTHS = (8, 10, 12, 14, 16, 24, 31, 32)
# Values of the TIFF tags SampleFormat and PhotometricInterpretation.
TIFF_UNSIGNED_INTEGER = 1
TIFF_WHITE_IS_ZERO = 0


@dataclass(frozen=True)
class PixelFormat:
    """How a file stores its pixels. Files with the same pixel format are assumed to share one brightness scale."""

    file_format: str | None
    bit_depth: int
    is_color: bool
    is_unsigned: bool
    is_white_zero: bool


@dataclass
class DecodedImage:
    """An image with its orientation applied. `image` may be smaller than `full_size`, the true width and height."""

    image: Image.Image
    full_size: tuple[int, int]
    pixel_format: PixelFormat


class BitDepthEstimator:
    """Finds how many bits a set of images really uses: a 12-bit camera writes 16-bit files and does not record that.

    The brightest pixel of the whole set decides, so that a dark image stays darker than the others. The set is
    scanned once for each pixel format, on first use. Several threads can share an estimator.
    """

    def __init__(self, sources: Sequence[ImageSource]) -> None:
        self._sources = sources
        self._bit_depths: dict[PixelFormat, int] = {}
        self._lock = threading.Lock()

    def estimate_bit_depth(self, pixel_format: PixelFormat) -> int:
        """Return the smallest common bit depth that holds every pixel of the images in `pixel_format`."""
        # These files state their scale: 12 bits are packed on purpose, and if white is zero, low values are bright.
        if pixel_format.bit_depth == 12 or pixel_format.is_white_zero:
            return pixel_format.bit_depth

        with self._lock:
            if pixel_format not in self._bit_depths:
                max_value = max(_read_max_value(source, pixel_format) for source in self._sources)
                if max_value == 0:
                    self._bit_depths[pixel_format] = pixel_format.bit_depth
                else:
                    self._bit_depths[pixel_format] = next(bits for bits in COMMON_BIT_DEPTHS if max_value < 2**bits)
            return self._bit_depths[pixel_format]

    def format_notes(self, name: str) -> list[str]:
        """Return a note for each grayscale format of the set `name` that was read at less than its stored depth."""
        return [
            f"Read the {pixel_format.bit_depth}-bit {pixel_format.file_format} files in {name} as {bit_depth}-bit, "
            "as no pixel needs more."
            for pixel_format, bit_depth in self._bit_depths.items()
            if bit_depth != pixel_format.bit_depth and not pixel_format.is_color
        ]


def has_image_suffix(path: str | os.PathLike[str]) -> bool:
    """Test whether the suffix of `path`, in any case, is that of a supported image format."""
    return os.path.splitext(path)[1].lower() in IMAGE_SUFFIXES


def read_stored_size(source: ImageSource) -> tuple[int, int]:
    """Return the width and the height before any rotation, without decoding the pixels."""
    with _open_image(source) as image:
        return image.size


def decode_image(source: ImageSource, target_side: int) -> DecodedImage:
    """Decode `source` and apply its EXIF orientation.

    Args:
        source: The image to decode.
        target_side: The side, in pixels, to which the caller will scale the image. A large JPEG is decoded at a
            reduced size of at least twice this, which is faster.
    """
    with _open_image(source) as image:
        pixel_format = _get_pixel_format(image)
        width, height = image.size
        image.draft(None, (2 * target_side, 2 * target_side))
        image.load()  # for a TIFF, this applies the orientation and removes the tag

        # `ImageOps.exif_transpose` rewrites every tag, and so fails on a malformed tag that is irrelevant here.
        transpose = None
        with suppress(Exception):
            transpose = ORIENTATION_TRANSPOSES.get(image.getexif().get(Tag.Orientation, 1))
        oriented_image = image if transpose is None else image.transpose(transpose)
        full_size = (width, height) if oriented_image.size == image.size else (height, width)
        return DecodedImage(oriented_image, full_size, pixel_format)


def convert_to_color(decoded: DecodedImage, estimator: BitDepthEstimator) -> Image.Image:
    """Convert an image to 8-bit RGB, or to RGBA if any pixel is not opaque.

    Raises:
        ValueError: If the pixel values cannot be scaled to 8 bits.
    """
    image = decoded.image
    pixel_format = decoded.pixel_format
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these modes at 255 instead of scaling them
        image = Image.fromarray(_scale_grayscale_to_uint8(image, pixel_format, estimator))
    elif pixel_format.is_color and pixel_format.bit_depth == 16 and estimator.estimate_bit_depth(pixel_format) <= 12:
        # Pillow keeps only the upper 8 bits of 16-bit color, and here they are almost all zero.
        raise ValueError("its color uses at most 12 of its 16 bits: export it as 8-bit")

    if image.has_transparency_data:
        image = image.convert("RGBA")
        if np.asarray(image.getchannel("A")).min() < 255:
            return image
    return image.convert("RGB")


def composite_on_white(image: Image.Image) -> Image.Image:
    """Composite an RGBA image on a white background, and return it as RGB."""
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def fill_transparent_pixels(image: np.ndarray) -> np.ndarray:
    """Return a copy of the RGBA `image` in which fully transparent pixels have the alpha-weighted mean color.

    Their stored color is arbitrary, and would tint the edges of samples.
    """
    alpha = image[..., 3]
    weights = alpha / max(1, alpha.sum())
    filled_image = image.copy()
    filled_image[alpha == 0, :3] = np.tensordot(weights, image[..., :3]).round()
    return filled_image


@contextmanager
def _open_image(source: ImageSource) -> Iterator[Image.Image]:
    if isinstance(source, Image.Image):
        yield source
        return

    Image.init()
    formats = [name for name in ALLOWED_FORMATS if name in Image.OPEN]
    # Given a path instead of a file object, Pillow memory-maps a rotated TIFF at the wrong size and scrambles it.
    with open(source, "rb") as file, Image.open(file, formats=formats) as image:
        yield image


def _get_pixel_format(image: Image.Image) -> PixelFormat:
    """Return the pixel format. Call this before `image.load()`, which discards how the image was stored."""
    tiff_tags = getattr(image, "tag_v2", {})
    is_16_bit_png = image.format == "PNG" and ";16" in str(getattr(image, "tile", ""))
    default_bit_depth = 16 if image.mode.startswith("I") or is_16_bit_png else 8
    return PixelFormat(
        file_format=image.format,
        bit_depth=tiff_tags.get(Tag.BitsPerSample, [default_bit_depth])[0],
        is_color=image.mode.startswith("RGB"),
        is_unsigned=tiff_tags.get(Tag.SampleFormat, [TIFF_UNSIGNED_INTEGER])[0] == TIFF_UNSIGNED_INTEGER,
        is_white_zero=tiff_tags.get(Tag.PhotometricInterpretation) == TIFF_WHITE_IS_ZERO,
    )


def _read_max_value(source: ImageSource, pixel_format: PixelFormat) -> int:
    """Return the largest pixel value of `source`, or 0 if it is not an integer image in `pixel_format`."""
    with suppress(Exception), _open_image(source) as image:  # a damaged file is reported when it is decoded
        if image.mode != "F" and _get_pixel_format(image) == pixel_format:
            if pixel_format.is_color:  # Pillow has dropped the lower 8 bits
                return int(np.asarray(image.convert("RGB")).max()) << 8
            return int(_get_grayscale_values(image, pixel_format).max())
    return 0


def _get_grayscale_values(image: Image.Image, pixel_format: PixelFormat) -> np.ndarray:
    values = np.asarray(image)
    if image.mode == "I" and pixel_format.is_unsigned:  # Pillow has no uint32 mode
        return values.view(np.uint32)
    return values


def _scale_grayscale_to_uint8(
    image: Image.Image, pixel_format: PixelFormat, estimator: BitDepthEstimator
) -> np.ndarray:
    values = _get_grayscale_values(image, pixel_format)
    is_float = image.mode == "F"
    is_in_range = values.min() >= 0 and (not is_float or values.max() <= 1)  # false for NaN
    if not is_in_range:
        raise ValueError("its pixels are neither non-negative integers nor floats from 0 to 1")

    if is_float:
        scaled_values = np.rint(values * 255)
    else:
        # This inverts the usual way of widening 8 bits: multiplication by 257 for 16 bits, and otherwise a shift.
        bit_depth = estimator.estimate_bit_depth(pixel_format)
        scaled_values = np.rint(values / 257) if bit_depth == 16 else values >> (bit_depth - 8)
    if pixel_format.is_white_zero:
        scaled_values = 255 - scaled_values
    return scaled_values.astype(np.uint8)
