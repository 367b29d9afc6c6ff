"""Test whether an attractor reproduces an image, and whether that shows the image to be self-similar.

Overlap of area cannot decide this, because a near miss of a solid shape overlaps nearly all of it. The measure is
therefore the *misfit*: the number of mismatched pixels divided by the number of boundary pixels of the image, including
the boundaries of its holes. `docs/pictures.md` describes the rule.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from ifsgen.masks import (
    DOT_SPACING_QUANTILE,
    MAX_QUERIED_DOT_COUNT,
    MAX_STROKE_WIDTH,
    compute_distance_to_foreground,
    downsample_mask,
    estimate_dot_spacing,
    find_boundary,
    find_bounding_box,
    list_possible_strokes,
)

# Larger images are downsampled to about this many pixels along their longer side.
TARGET_SIZE = 512
# Pixels within this distance match. It includes diagonal neighbors.
PIXEL_TOLERANCE = 1.5
# A pixel of the attractor is mismatched if it is more than this many dot spacings from the foreground.
MAX_GAP_IN_SPACINGS = 2.5
# An image with fewer connected components is not a scatter plot.
MIN_DOT_COUNT = 30
# The area of one marker is this quantile of the areas of the small components, as the larger ones are several markers.
MARKER_AREA_QUANTILE = 0.1
# A smaller marker is within `PIXEL_TOLERANCE` anyway.
MIN_MARKER_RADIUS = PIXEL_TOLERANCE
# The gap between markers is this multiple of the distance within which most separate ones have a neighbor.
MARKER_GAP_FACTOR = 1.5
# Corners make up at most this fraction of a smooth boundary. For fractals it is over 0.15, even with a thick stroke.
MAX_SMOOTH_CORNER_FRACTION = 0.05
# The standard deviations, in pixels, over which gradients are computed and their orientations are averaged.
GRADIENT_STD = 1
ORIENTATION_STD = 3
# A boundary pixel is a corner if the coherence of the orientations around it, from 0 to 1, is below this.
MIN_EDGE_COHERENCE = 0.75


@dataclass(frozen=True)
class SelfSimilarityTest:
    """The estimates that decide whether an image is self-similar.

    Attributes:
        misfit: The misfit of the attractor.
        plain_misfit: The misfit when each map's copy of the attractor is replaced by its filled convex hull.
        pen: The stroke radius, in pixels, with which the attractor fits best.
        gap: The distance, in pixels, that is allowed from the attractor to the foreground.
        smooth: Whether the image is one connected component with almost no corners, such as a plotted curve.
    """

    MAX_MISFIT: ClassVar[float] = 0.05
    MIN_PLAIN_MISFIT: ClassVar[float] = 0.15

    misfit: float
    plain_misfit: float
    pen: float
    gap: float
    smooth: bool

    @property
    def reproduced(self) -> bool:
        """Whether the attractor matches the image."""
        return self.misfit <= self.MAX_MISFIT

    @property
    def self_similar(self) -> bool:
        """Whether the match depends on the detail within the copies. Enough small copies can tile any shape."""
        return self.reproduced and self.plain_misfit > self.MIN_PLAIN_MISFIT and not self.smooth


class Markers(NamedTuple):
    """The radius of a scatter plot's markers, and the gap that they leave where they are sparse. Both are in pixels."""

    radius: float = 0.0
    gap: float = 0.0


class _StrokeFit(NamedTuple):
    misfit: float
    stroke_radius: float


def evaluate_self_similarity(mask: np.ndarray, attractor: np.ndarray, filled_hulls: np.ndarray) -> SelfSimilarityTest:
    """Compare an image with an attractor. All arguments are booleans of the same shape `(height, width)`.

    Args:
        mask: The foreground of the image.
        attractor: The rendered attractor.
        filled_hulls: The attractor with each map's copy replaced by its filled convex hull.
    """
    # Only the foreground's bounding box is compared, because the image may be cropped.
    box = find_bounding_box(mask)
    step = max(1, round(max(mask[box].shape) / TARGET_SIZE))
    mask = downsample_mask(mask[box], step)
    attractor = downsample_mask(attractor[box], step)
    filled_hulls = downsample_mask(filled_hulls[box], step)

    strokes = list_possible_strokes(mask)
    component_count = ndimage.label(mask, np.ones((3, 3)))[1]
    dot_spacing = estimate_dot_spacing(mask)
    if component_count >= MIN_DOT_COUNT:
        # Large dots overlap each other, so measure the spacing of their centers too.
        dot_spacing = max(dot_spacing, estimate_dot_spacing(strokes[-1].centerline))
    max_gap = max(MAX_GAP_IN_SPACINGS * dot_spacing, measure_markers(mask).gap)

    # The gaps between plotted dots are not part of the boundary, so close them first.
    distance_to_mask = compute_distance_to_foreground(mask)
    closed_mask = compute_distance_to_foreground(distance_to_mask > max_gap / 2) > max_gap / 2
    boundary_length = int(find_boundary(closed_mask).sum())

    def fit_stroke(candidate: np.ndarray, allowed_gap: float) -> _StrokeFit:
        """Return the smallest misfit of `candidate` over all possible stroke radii."""
        distance_to_candidate = compute_distance_to_foreground(candidate)
        foreground_distances = distance_to_candidate[mask]
        background_distances = distance_to_candidate[distance_to_mask > allowed_gap]
        fits = []
        for stroke in strokes:
            missing_count = (foreground_distances > stroke.radius + PIXEL_TOLERANCE).sum()
            extra_count = (background_distances <= stroke.radius).sum()
            fits.append(_StrokeFit(float(missing_count + extra_count) / boundary_length, stroke.radius))
        return min(fits)

    attractor_fit = fit_stroke(attractor, max_gap)
    plain_misfit = fit_stroke(filled_hulls, max_gap).misfit
    if plain_misfit <= SelfSimilarityTest.MIN_PLAIN_MISFIT:
        # A small image's holes are narrower than `max_gap`. They count if the attractor is exact enough to keep them.
        strict_misfit = fit_stroke(attractor, 1).misfit
        if strict_misfit <= SelfSimilarityTest.MAX_MISFIT:
            plain_misfit = max(plain_misfit, fit_stroke(filled_hulls, 1).misfit - strict_misfit)

    return SelfSimilarityTest(
        misfit=attractor_fit.misfit,
        plain_misfit=plain_misfit,
        pen=float(attractor_fit.stroke_radius * step),
        gap=max_gap * step,
        smooth=bool(component_count == 1 and _compute_corner_fraction(mask) <= MAX_SMOOTH_CORNER_FRACTION),
    )


def measure_markers(mask: np.ndarray) -> Markers:
    """Measure the markers that touch no others, or return zeros if `mask` is not a scatter plot with large markers.

    Anti-aliased markers differ by a few pixels, so no one brush fits them all. Where the plot is dense they also merge,
    so statistics over all foreground pixels miss the gaps of its sparse parts.
    """
    labels, _ = ndimage.label(mask, np.ones((3, 3)))
    pixel_components = labels[mask] - 1
    areas = np.bincount(pixel_components)
    is_small = areas <= MAX_STROKE_WIDTH**2
    if is_small.sum() < MIN_DOT_COUNT:
        return Markers()

    radius = float(np.sqrt(np.quantile(areas[is_small], MARKER_AREA_QUANTILE) / np.pi))
    if radius >= MIN_MARKER_RADIUS:  # A thinner line anywhere in the image rules out such markers.
        radius = min(radius, list_possible_strokes(mask)[-1].radius)
    if radius < MIN_MARKER_RADIUS:
        return Markers()

    # Among random points, the nearest neighbor of one of them is as far as that of any other position.
    pixels = np.argwhere(mask)
    centroids = np.column_stack([np.bincount(pixel_components, coordinates) / areas for coordinates in pixels.T])
    queried_components = np.flatnonzero(is_small)[:: 1 + is_small.sum() // MAX_QUERIED_DOT_COUNT]
    neighbor_count = min(areas[is_small].max() + 1, len(pixels))  # So at least one is in another component.
    distances, neighbors = KDTree(pixels).query(centroids[queried_components], neighbor_count)
    distances[pixel_components[neighbors] == queried_components[:, None]] = np.inf
    gap = MARKER_GAP_FACTOR * np.quantile(distances.min(1), DOT_SPACING_QUANTILE)
    return Markers(float(radius), float(gap))


def _compute_corner_fraction(mask: np.ndarray) -> float:
    """Return the fraction of boundary pixels near which edges run in several directions."""
    padded = np.pad(mask, 4 * ORIENTATION_STD)  # SciPy truncates its Gaussian filters at four standard deviations.
    horizontal_gradient = ndimage.gaussian_filter(padded.astype(float), GRADIENT_STD, order=(0, 1))
    vertical_gradient = ndimage.gaussian_filter(padded.astype(float), GRADIENT_STD, order=(1, 0))

    # Squaring doubles the angle, so that the opposite gradients on the two sides of a line have the same orientation.
    orientations = (horizontal_gradient + 1j * vertical_gradient) ** 2
    coherent_magnitude = abs(ndimage.gaussian_filter(orientations, ORIENTATION_STD))
    total_magnitude = ndimage.gaussian_filter(abs(orientations), ORIENTATION_STD)
    is_corner = coherent_magnitude < MIN_EDGE_COHERENCE * total_magnitude
    return float(is_corner[find_boundary(padded)].mean())
