"""Compare the attractor of an affine system with the image that the system was fitted to."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from ifsgen.constructor.distances import compute_directed_hausdorff
from ifsgen.constructor.rendering import Renderer
from ifsgen.evaluation.bounds.collage import CollageBound, compute_image_collage_bound
from ifsgen.evaluation.metrics.self_similarity import SelfSimilarityTest, evaluate_self_similarity
from ifsgen.masks import compute_foreground_centers, dilate_mask

# The cells along a side of the finest grid on which the attractor is sampled for the Hausdorff distance.
MAX_GRID_SIZE = 724
# Vertices far outside the image are clipped to this coordinate before Pillow draws them.
MAX_PIXEL_COORDINATE = 1e5


@dataclass(frozen=True)
class FractalImageFit:
    """How well an attractor matches an image. Distances are in pixels. Only `collage` is proved.

    Attributes:
        collage: The collage theorem's upper bound on the Hausdorff distance.
        hausdorff: The estimated Hausdorff distance between the attractor and the foreground pixels.
        precision: The fraction of the attractor's pixels in the image that are within one pixel of the foreground.
        recall: The fraction of the foreground pixels that are within one pixel of the attractor.
        f1: The harmonic mean of `precision` and `recall`.
        outside: The fraction of the attractor that lies outside the foreground's bounding box.
        likeness: The test of self-similarity.
    """

    collage: CollageBound
    hausdorff: float
    precision: float
    recall: float
    f1: float
    outside: float
    likeness: SelfSimilarityTest

    @property
    def self_similar(self) -> bool:
        """Whether the image appears to be self-similar."""
        return self.likeness.self_similar

    def to_json(self) -> dict[str, Any]:
        """Return the value of the key `picture` in `bound.json`."""
        return {"self_similar": self.self_similar, "reproduced": self.likeness.reproduced} | asdict(self)


def evaluate_image_fit(renderer: Renderer, mask: np.ndarray, attractor_mask: np.ndarray) -> FractalImageFit:
    """Compare an attractor with an image.

    Args:
        renderer: The renderer of the system, whose maps are in pixel coordinates.
        mask: The foreground of the image, as booleans of shape `(height, width)`.
        attractor_mask: The attractor, rendered in the same frame and at the same size.
    """
    collage = compute_image_collage_bound(renderer.system, mask)
    precision = _compute_matched_fraction(attractor_mask, mask)
    recall = _compute_matched_fraction(mask, attractor_mask)
    f1 = 2 * precision * recall / (precision + recall) if precision + recall else 0.0

    foreground_points = compute_foreground_centers(mask, collage.step)
    attractor_points = renderer.get_grid_points(min(MAX_GRID_SIZE, max(mask.shape)))
    hausdorff = max(
        compute_directed_hausdorff(attractor_points, foreground_points),
        compute_directed_hausdorff(foreground_points, attractor_points),
    )
    # The grid's error must not put the estimate above the proved bound.
    hausdorff = min(hausdorff, collage.bound or math.inf)

    self_similarity = evaluate_self_similarity(mask, attractor_mask, _draw_filled_hulls(renderer, mask.shape))
    lower_corner = foreground_points.min(0) - self_similarity.gap
    upper_corner = foreground_points.max(0) + self_similarity.gap
    is_outside = ((attractor_points < lower_corner) | (attractor_points > upper_corner)).any(1)

    return FractalImageFit(collage, hausdorff, precision, recall, f1, float(is_outside.mean()), self_similarity)


def _compute_matched_fraction(mask: np.ndarray, other_mask: np.ndarray) -> float:
    """Return the fraction of the pixels of `mask` that are within one pixel of `other_mask`, or 0 if there are none."""
    return int(np.count_nonzero(mask & dilate_mask(other_mask))) / max(1, int(np.count_nonzero(mask)))


def _draw_filled_hulls(renderer: Renderer, shape: tuple[int, ...]) -> np.ndarray:
    """Return a mask of the given `shape` in which each map's image of the attractor's convex hull is filled."""
    height, width = shape
    canvas = Image.new("1", (width, height))
    closed_hull = np.concatenate([renderer.hull, renderer.hull[:1]])
    for vertices in renderer.system.arrays.map_points(closed_hull):
        # The y-axis of the maps points up, and that of the image points down.
        pixels = np.floor(vertices * [1, -1] + [0, height]).clip(-MAX_PIXEL_COORDINATE, MAX_PIXEL_COORDINATE)
        ImageDraw.Draw(canvas).polygon(pixels.ravel().tolist(), fill=1, outline=1)
    return np.asarray(canvas)
