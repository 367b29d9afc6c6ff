"""Undo a thick stroke.

A map shrinks the stroke together with the set, so a thickly drawn fractal is not the union of its own copies until it
is eroded to the centerline of the stroke.
"""

import math

import numpy as np

from ifsgen.constructor.extreme_points import find_extreme_points
from ifsgen.inverse.images.canvas import HULL_ANGLES
from ifsgen.masks import compute_inner_distance, downsample_mask, estimate_stroke, find_boundary

MIN_STROKE_RADIUS = 1  # in pixels; a thinner stroke needs no thinning
MIN_REMAINING_FRACTION = 0.01  # of the foreground; an erosion that leaves less has removed the set itself

# Tip radii are tried in steps of TIP_RADIUS_STEP pixels, up to the side of the image over IMAGE_SIDE_PER_TIP_RADIUS.
TIP_RADIUS_STEP = 0.5
IMAGE_SIDE_PER_TIP_RADIUS = 40
MAX_HULL_SHRINKAGE = 0.8  # in pixels; rasterization alone can explain this much


def thin_foreground(foreground: np.ndarray, max_side: int) -> np.ndarray | None:
    """Return the mask of the stroke's centerline, or None if `foreground` does not appear to have a thick stroke.

    The stroke's radius is measured on a version that is downsampled to at most `max_side` pixels per side.
    """
    downsampling_factor = math.ceil(max(foreground.shape) / max_side)
    downsampled = downsample_mask(foreground, downsampling_factor)
    radius = max(estimate_stroke(downsampled).radius, _estimate_sharpest_tip_radius(downsampled) - TIP_RADIUS_STEP)
    if radius < MIN_STROKE_RADIUS:
        return None

    downsampling_thickening = (downsampling_factor - 1) / 2
    centerline = compute_inner_distance(foreground) > radius * downsampling_factor - downsampling_thickening
    if centerline.sum() <= MIN_REMAINING_FRACTION * foreground.sum():
        return None
    return centerline


def _estimate_sharpest_tip_radius(foreground: np.ndarray) -> float:
    """Return the radius of curvature at the sharpest tip of the convex hull, or 0 if the hull has no tip.

    No stroke can be wider than that tip. Unlike `estimate_stroke`, this also works where thick dots have merged. The
    radius is the largest for which an erosion followed by a dilation restores the hull.
    """
    inner_distance = compute_inner_distance(foreground)

    def compute_extents_after_opening(radius: float) -> np.ndarray:
        eroded_boundary = np.argwhere(find_boundary(inner_distance > radius))
        if len(eroded_boundary) == 0:
            return np.full(len(HULL_ANGLES), -np.inf)
        return find_extreme_points(eroded_boundary, HULL_ANGLES).support + radius

    original_extents = compute_extents_after_opening(0)
    for radius in np.arange(MIN_STROKE_RADIUS, max(foreground.shape) / IMAGE_SIDE_PER_TIP_RADIUS, TIP_RADIUS_STEP):
        if (original_extents - compute_extents_after_opening(radius)).max() > MAX_HULL_SHRINKAGE:
            return radius - TIP_RADIUS_STEP
    return 0.0
