"""Blurred versions of the foreground, which `matching` compares with each other.

A map of scale `s` takes the foreground blurred by `σ` to its copy blurred by `s σ`. So a *template*, which samples the
boundary of the foreground at the blur `σ`, is compared with the *level* of an image pyramid whose blur is near `s σ`.
Blurs are the standard deviations of Gaussian filters, in cells.
"""

from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

from ifsgen.inverse.images.canvas import Canvas


class MatchingStage(NamedTuple):
    """One stage of the coarse-to-fine alignment. Each stage has its own template."""

    relative_blur: float  # of the template, as a fraction of `Canvas.radius`
    point_count: int  # of the template
    map_count: int  # the number of best maps that are aligned
    step_count: int


MATCHING_STAGES = (
    MatchingStage(relative_blur=1 / 8, point_count=128, map_count=2400, step_count=4),
    MatchingStage(relative_blur=1 / 16, point_count=256, map_count=320, step_count=5),
    MatchingStage(relative_blur=1 / 32, point_count=768, map_count=48, step_count=7),
)

LEVELS_PER_OCTAVE = 3
LEVEL_BLURS = 2 ** (np.arange(1, 15) / LEVELS_PER_OCTAVE)
# A blurred image is stored only at its *nodes*, which are one stride apart. At this density, little is lost.
LEVEL_NODES_PER_BLUR = 1.5
LEVEL_STRIDES = np.maximum(1, (LEVEL_BLURS / LEVEL_NODES_PER_BLUR).astype(int))
# A small copy would need a level below the finest. It is compared with a more blurred *variant* of the template.
VARIANTS_PER_OCTAVE = 2
VARIANT_BLUR_FACTORS = 2 ** (np.arange(5) / VARIANTS_PER_OCTAVE)

# Before blurring, a set is dilated by this fraction of the blur. A thin line has the same width in cells as its own
# small copy, so without this it would be fainter than the copy, which is blurred less.
DILATION_PER_BLUR = 0.3
MIN_DILATION = 0.5

TEMPLATE_NODES_PER_BLUR = 3
MIN_RELATIVE_GRADIENT = 0.12  # template points have at least this fraction of the largest gradient magnitude
MAX_UNKNOWN_FRACTION = 0.05  # where more of a neighborhood is beyond a crop, an edge is the crop's and not the set's
PREVIEW_POINT_RATIO = 4  # the first 1 / PREVIEW_POINT_RATIO of a template's points also cover the whole boundary


class BoundaryTemplate(NamedTuple):
    """Points spread along the blurred boundary of the foreground, with the blurred image's values there."""

    blur: float
    points: np.ndarray  # (3, point_count), as from `Canvas.whiten_points`
    intensities: np.ndarray  # (variant_count, point_count), from 0 for background to 1 for foreground
    gradients: np.ndarray  # (2, variant_count, point_count), in whitened coordinates


class TemplatePyramid:
    """The blurred data that all rounds on one canvas share.

    Attributes:
        levels: The foreground at each of `LEVEL_BLURS`, subsampled by `LEVEL_STRIDES`.
        templates: One for each of `MATCHING_STAGES`.
    """

    def __init__(self, canvas: Canvas, rng: np.random.Generator) -> None:
        self.canvas = canvas
        self.levels = [
            blur_set(canvas.distance_to_foreground, blur, stride)
            for blur, stride in zip(LEVEL_BLURS, LEVEL_STRIDES, strict=True)
        ]
        self.templates = [_build_template(canvas, stage, rng) for stage in MATCHING_STAGES]


def blur_set(distance_to_set: np.ndarray, blur: float, stride: int) -> np.ndarray:
    """Dilate, subsample and blur the set of cells at which `distance_to_set`, a float32 array, is 0."""
    dilation = max(DILATION_PER_BLUR * blur, MIN_DILATION)
    image = (np.float32(dilation + 0.5) - distance_to_set).clip(0, 1)  # with an antialiased edge
    if stride > 1:
        image = np.asarray(Image.fromarray(image).reduce(int(stride)))
    return ndimage.gaussian_filter(image, blur / stride, mode="constant", truncate=3)


def select_levels_and_variants(blurs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each copy's blur `s σ`, the index into `LEVEL_BLURS` and the index into `VARIANT_BLUR_FACTORS`."""
    octaves = np.log2(blurs / LEVEL_BLURS[0] + 1e-6)
    levels = np.rint(LEVELS_PER_OCTAVE * octaves).clip(0, len(LEVEL_BLURS) - 1)
    variants = np.rint(-VARIANTS_PER_OCTAVE * octaves).clip(0, len(VARIANT_BLUR_FACTORS) - 1)
    return levels.astype(int), variants.astype(int)


def _build_template(canvas: Canvas, stage: MatchingStage, rng: np.random.Generator) -> BoundaryTemplate:
    blur = max(1.0, stage.relative_blur * canvas.radius)
    stride = max(1, int(blur / TEMPLATE_NODES_PER_BLUR))
    images = np.array(
        [blur_set(canvas.distance_to_foreground, factor * blur, stride) for factor in VARIANT_BLUR_FACTORS]
    )
    gradients = np.array(np.gradient(images, axis=(1, 2))) / stride

    magnitudes = np.hypot(*gradients[:, 0])
    if not canvas.is_known.all():
        distance_to_unknown = np.where(canvas.is_known, np.float32(np.inf), np.float32(0))
        is_far_from_crop = blur_set(distance_to_unknown, blur, stride) < MAX_UNKNOWN_FRACTION
        magnitudes *= is_far_from_crop + 1e-6  # not 0, so that some points remain if all are near a crop

    # Sample in proportion to the gradient. Equal steps through the nodes, sorted by tiles of two blurs, cover the
    # boundary more evenly than independent draws.
    nodes = np.argwhere(magnitudes > MIN_RELATIVE_GRADIENT * magnitudes.max())
    tile_x, tile_y = (nodes * stride // (2 * blur)).T
    nodes = nodes[np.lexsort((rng.random(len(nodes)), tile_x, tile_y))]
    cumulative_magnitudes = magnitudes[tuple(nodes.T)].cumsum(dtype=float)
    quantiles = (np.arange(stage.point_count) + 0.5) / stage.point_count
    nodes = nodes[cumulative_magnitudes.searchsorted(quantiles * cumulative_magnitudes[-1])]
    nodes = np.concatenate([nodes[start::PREVIEW_POINT_RATIO] for start in range(PREVIEW_POINT_RATIO)])

    x, y = nodes.T
    whitened_gradients = np.tensordot(canvas.covariance_root.T, gradients[..., x, y], 1).astype(np.float32)
    return BoundaryTemplate(blur, canvas.whiten_points((nodes + 0.5) * stride), images[:, x, y], whitened_gradients)
