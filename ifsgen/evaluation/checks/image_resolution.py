"""Estimate how accurately an image shows a set: its stroke or markers, the gaps between its dots, and its cropping."""

from itertools import product

import numpy as np
from scipy.spatial import cKDTree

from ifsgen.evaluation.metrics.self_similarity import PIXEL_TOLERANCE, measure_markers
from ifsgen.masks import (
    compute_foreground_centers,
    downsample_mask,
    estimate_dot_spacing,
    estimate_stroke,
    find_bounding_box,
)

# A drawing is resolved to about this many pixels along its longer side.
TARGET_SIZE = 1000
# The gap between dots is this multiple of the distance within which this fraction of them have this many neighbors.
GAP_FACTOR = 1.5
GAP_QUANTILE = 0.99
GAP_NEIGHBOR_COUNT = 4
MAX_GAP_QUERIES = 20_000
# The gap is also at least this multiple of the empty space between separate dots.
SPACING_FACTOR = 4
# A side is a straight cut if its outermost row or column has this many foreground pixels. A tip has fewer.
MIN_CUT_LENGTH = 10
# The attractor crosses such a cut if it has points in this range of distances beyond it, in downsampled pixels.
MIN_CROSSING_DISTANCE = 3
MAX_CROSSING_DISTANCE = 6


class ImageResolution:
    """The tolerances that an image needs, in pixels.

    They are estimated from the foreground `mask` alone, so that a bad fit cannot increase its own tolerances.

    Attributes:
        step: The downsampling factor, which is above 1 only for a large drawing.
        points: The centers of the foreground pixels, one for each square of `step` pixels.
        tolerance: How far one of those points may be from the set that was drawn.
        gap: How far a point of that set may be from all of those points, because it was not plotted.
    """

    def __init__(self, mask: np.ndarray) -> None:
        self.shape = mask.shape
        drawing = mask[find_bounding_box(mask)]
        drawing_size = max(drawing.shape)
        self.step = max(1, drawing_size // TARGET_SIZE)
        self.points = compute_foreground_centers(mask, self.step)

        downsampled = downsample_mask(drawing, self.step)
        stroke = estimate_stroke(downsampled)
        markers = measure_markers(downsampled)
        radius = max(stroke.radius, markers.radius)
        self.tolerance = radius * self.step + PIXEL_TOLERANCE * max(1, drawing_size / TARGET_SIZE)

        # If dots have uneven sizes, the nearest neighbors of a pixel are in its own dot and do not reveal the gaps.
        gap_from_spacing = SPACING_FACTOR * (estimate_dot_spacing(downsampled) - 1)
        self.gap = self.step * max(_estimate_gap_from_neighbors(stroke.centerline), gap_from_spacing, markers.gap)

    def find_cropped_points(self, attractor_points: np.ndarray) -> np.ndarray:
        """Return whether each of the `attractor_points`, of shape `(count, 2)`, lies beyond a cropped side.

        A side is cropped if the drawing reaches the image's border there, or ends in a straight cut that the attractor
        crosses.
        """
        is_cropped = np.zeros(len(attractor_points), bool)
        for axis, sign in product((0, 1), (-1, 1)):
            # All coordinates increase outwards, across the side.
            coordinates = sign * self.points[:, axis]
            extent = coordinates.max()
            border = max(sign * self.shape[1 - axis], 0)
            overshoot = (sign * attractor_points[:, axis] - extent) / self.step

            reaches_border = extent + self.step > border
            is_straight_cut = (coordinates > extent - self.step).sum() >= MIN_CUT_LENGTH
            is_crossed = ((overshoot > MIN_CROSSING_DISTANCE) & (overshoot < MAX_CROSSING_DISTANCE)).any()
            if reaches_border or (is_straight_cut and is_crossed):
                is_cropped |= overshoot > PIXEL_TOLERANCE
        return is_cropped


def _estimate_gap_from_neighbors(centerline: np.ndarray) -> float:
    """Estimate the largest gap between the pixels of the mask `centerline`, from their distances to each other."""
    centers = compute_foreground_centers(centerline)
    queries = centers[:: 1 + len(centers) // MAX_GAP_QUERIES]
    neighbor_rank = min(GAP_NEIGHBOR_COUNT + 1, len(centers))  # The nearest is the point itself.
    distances, _ = cKDTree(centers).query(queries, [neighbor_rank])
    return GAP_FACTOR * float(np.quantile(distances, GAP_QUANTILE))
