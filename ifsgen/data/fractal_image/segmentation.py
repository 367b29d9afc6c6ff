"""Separate the foreground pixels of an image from its background.

In an image that was plotted pixel by pixel, every color but the background's is foreground. Anti-aliasing, resizing
and JPEG compression add blur, *ringing* (false ripples next to an edge) and noise. These artifacts are measured, and
each pixel is then compared with the contrast of the foreground near it.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from ifsgen.data.fractal_image.borders import Window
from ifsgen.data.fractal_image.colors import compute_color_distance

# The weights of red, green and blue in luma (ITU-R BT.601).
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
# The weight of a difference in color, which JPEG blurs, relative to one in luma, which it preserves.
CHROMA_WEIGHT = np.float32(0.3)
# A blurred edge lies where the contrast has fallen to this fraction of the foreground's contrast next to it.
EDGE_CONTRAST_RATIO = np.float32(0.45)
MAX_BLUR_RADIUS = 16

# Ringing extends over one JPEG block.
RINGING_RADIUS = 8
# The range of the ringing's estimated contrast, relative to that of the foreground that causes it.
MIN_RINGING_RATIO = 0.08
MAX_RINGING_RATIO = 0.35
# The smallest noise floor, relative to the contrast of the foreground.
MIN_NOISE_RATIO = 0.05
# In an image plotted pixel by pixel, over this fraction of the faintest pixels are isolated points.
MIN_ISOLATED_FRACTION = 0.002

# A large image is processed in bands of rows with about this many pixels, to save memory.
BAND_PIXEL_COUNT = 2**21
MIN_BAND_HEIGHT = 64


class Artifacts(NamedTuple):
    """The effects of smoothing and compression on an image.

    Attributes:
        blur_radius: The number of pixels over which an edge is spread.
        ringing_ratio: The strongest false contrast next to the foreground, relative to that foreground's contrast.
        noise_floor: The strongest false contrast anywhere.
    """

    blur_radius: int
    ringing_ratio: float
    noise_floor: float


def compute_contrast(pixels: np.ndarray, background: np.ndarray) -> np.ndarray:
    """Return each pixel's contrast with the color `background`, as uint8. Only that exact color gives 0."""
    if pixels.shape[2] != 3:
        return compute_color_distance(pixels, background)

    contrast = np.empty(pixels.shape[:2], np.uint8)
    for rows in _split_into_bands(contrast):
        luma_difference = np.abs((pixels[rows].astype(np.float32) - background) @ LUMA_WEIGHTS)
        color_difference = CHROMA_WEIGHT * compute_color_distance(pixels[rows], background)
        contrast[rows] = np.ceil(np.maximum(luma_difference, color_difference)).clip(0, 255)
    return contrast


def segment_foreground(contrast: np.ndarray, window: Window, background: np.ndarray) -> np.ndarray:
    """Return the foreground mask, of the same shape as `contrast`.

    Args:
        contrast: The result of `compute_contrast` for the whole image. A frame is included because it causes ringing.
        window: The region inside any frame. The mask is false outside it.
        background: The background color.
    """
    mask = np.zeros(contrast.shape, bool)
    artifacts = _estimate_artifacts(contrast[window], background)
    if artifacts is None:
        mask[window] = contrast[window] > 0
        return mask

    overlap = max(artifacts.blur_radius, RINGING_RADIUS)
    for rows in _split_into_bands(contrast):
        start = max(0, rows.start - overlap)
        band_mask = _threshold_contrast(contrast[start : rows.stop + overlap], artifacts)
        mask[rows] = band_mask[rows.start - start : rows.stop - start]

    is_in_window = np.zeros_like(mask)
    is_in_window[window] = True
    mask &= is_in_window
    return mask


def _split_into_bands(image: np.ndarray) -> list[slice]:
    band_height = max(MIN_BAND_HEIGHT, BAND_PIXEL_COUNT // image.shape[1])
    return [slice(start, start + band_height) for start in range(0, len(image), band_height)]


def _compute_local_max(image: np.ndarray, radius: int) -> np.ndarray:
    return ndimage.maximum_filter(image, 2 * radius + 1)


def _estimate_strong_value(values: np.ndarray) -> float:
    """Return the 90th percentile of the `values` that exceed an eighth of the maximum, which must be positive."""
    return float(np.quantile(values[values > values.max() // 8], 0.9))


def _is_pixel_exact(contrast: np.ndarray) -> bool:
    """Test whether the image was plotted pixel by pixel, with a palette or with a shade for each count of points."""
    level_counts = np.bincount(contrast.ravel(), minlength=256)[1:]
    if level_counts[:4].all():  # resizing and compression produce every faint level
        return False

    # Anti-aliased dots have few levels too, but their faintest pixels are always on the rim of a stronger pixel.
    first_decile = 1 + np.searchsorted(level_counts.cumsum(), 0.1 * level_counts.sum())
    is_faint = (contrast > 0) & (contrast <= first_decile)
    is_isolated = (contrast == _compute_local_max(contrast, 1)) & (contrast > _compute_local_max(contrast, 3) // 10)
    return not is_faint.any() or is_isolated[is_faint].mean() > MIN_ISOLATED_FRACTION


def _estimate_artifacts(contrast: np.ndarray, background: np.ndarray) -> Artifacts | None:
    """Measure the artifacts, or return None if there are none and every pixel with any contrast is foreground."""
    # The band with the most contrast represents a large image.
    band = max((contrast[rows] for rows in _split_into_bands(contrast)), key=lambda band: band.sum(dtype=np.int64))
    if _is_pixel_exact(band):
        return None

    foreground_contrast = max(1.0, _estimate_strong_value(_compute_local_max(band, 2)))
    block_max = _compute_local_max(band, RINGING_RADIUS)
    is_solid = band > EDGE_CONTRAST_RATIO * block_max

    # The emptiest blocks of a scan hold only noise, and those of a clean image hold nothing.
    noise_level = 1.5 * float(np.quantile(block_max, 0.02))
    if noise_level >= foreground_contrast / 3:  # no block is empty
        noise_level = 0

    # In a density plot, the faint pixels lie far from any strong foreground that could have caused them.
    is_density_plot = (
        noise_level == 0
        and np.median(block_max[band > 0]) < foreground_contrast / 2
        and np.median(band[is_solid]) < foreground_contrast / 4
    )
    if is_density_plot:
        return None

    blur_radius = _estimate_blur_radius(band, foreground_contrast)
    is_near_foreground = (block_max > foreground_contrast / 2) & ~_compute_local_max(is_solid, blur_radius + 1)
    if is_near_foreground.any():
        ringing_ratio = 2 * float(np.quantile(band[is_near_foreground] / block_max[is_near_foreground], 0.995))
    else:
        ringing_ratio = MAX_RINGING_RATIO
    # Resampling overshoots right next to an edge, as far as the background's distance from black or white allows.
    overshoot_ratio = 1.1 * int(np.minimum(background, 255 - background).max()) / foreground_contrast

    return Artifacts(
        blur_radius=blur_radius,
        ringing_ratio=min(MAX_RINGING_RATIO, max(MIN_RINGING_RATIO, ringing_ratio, overshoot_ratio)),
        noise_floor=max(noise_level, MIN_NOISE_RATIO * foreground_contrast),
    )


def _estimate_blur_radius(contrast: np.ndarray, foreground_contrast: float) -> int:
    """Return the number of pixels that a steep edge takes to rise from 0 to `foreground_contrast`."""
    gradient = np.maximum(
        ndimage.morphological_gradient(contrast, (1, 2)), ndimage.morphological_gradient(contrast, (2, 1))
    )
    edge_gradient = _estimate_strong_value(gradient) if gradient.any() else foreground_contrast
    return min(MAX_BLUR_RADIUS, math.ceil(foreground_contrast / edge_gradient))


def _threshold_contrast(contrast: np.ndarray, artifacts: Artifacts) -> np.ndarray:
    """Threshold each pixel relative to the contrast near it, so that faint lines stay and strong ones do not widen."""
    ringing_ratio = np.float32(artifacts.ringing_ratio)
    ringing_level = ringing_ratio * _compute_local_max(contrast, RINGING_RADIUS)
    # Ringing oscillates from pixel to pixel, so a smooth patch of faint foreground needs only half of its contrast.
    is_above_ringing = (contrast > ringing_level) | (ndimage.grey_opening(contrast, 3) > ringing_level / 2)
    is_above_noise = contrast > artifacts.noise_floor
    is_inside_edge = contrast >= EDGE_CONTRAST_RATIO * _compute_local_max(contrast, artifacts.blur_radius)

    # A thin line next to strong foreground fails that test, but it is a ridge, and the slope of an edge is not.
    padded = np.pad(contrast, 1, mode="edge").astype(np.int16)
    ridge_height = np.maximum(
        contrast - np.maximum(padded[:-2, 1:-1], padded[2:, 1:-1]),
        contrast - np.maximum(padded[1:-1, :-2], padded[1:-1, 2:]),
    )
    is_ridge = ridge_height > ringing_ratio * _compute_local_max(contrast, 1)
    return is_above_noise & is_above_ringing & (is_inside_edge | is_ridge)
