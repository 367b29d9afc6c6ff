"""Operations on binary images.

A *mask* is a boolean array of shape `(height, width)`, top row first, that is true on the foreground pixels. Points are
in *image coordinates*: pixels, with x to the right and y up from the bottom edge. The functions that neither take nor
return points treat both axes alike, so they also work on a transposed or flipped mask.
"""

from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

# Dot spacing.
# The fraction of the foreground that the spacing describes. The remainder may be isolated noise or a sparse fringe.
DOT_SPACING_QUANTILE = 0.9
# A connected component is a dot if it is no larger than a square with the larger of these two side lengths.
MAX_DOT_SIDE_PIXELS = 3
IMAGE_SIDE_PER_DOT_SIDE = 100
# Limits the time of the nearest-neighbor query; this many dots determine the quantile well enough.
MAX_QUERIED_DOT_COUNT = 20_000

# Stroke radius.
# In pixels. A shape that is at least this thick everywhere counts as solid, not as drawn with a stroke.
MAX_STROKE_WIDTH = 12
# A brush fits if it can reach this fraction of the boundary pixels without leaving the foreground.
MIN_FITTING_BOUNDARY_FRACTION = 0.98
# A brush that reaches less than this fraction is so far from fitting that no wider brush is tried.
MIN_PLAUSIBLE_BOUNDARY_FRACTION = 0.8
# Drawing programs rasterize small disks differently, so each width is tried with its radius reduced by each of these.
BRUSH_RADIUS_REDUCTIONS = (0.25, 0)
# The radii, in pixels, that `list_possible_strokes` tests, and the fraction of the boundary that each must reach.
POSSIBLE_STROKE_RADII = (1, 1.5, 2, 3, 4, 5)
MIN_POSSIBLE_BOUNDARY_FRACTION = 0.9


class ImageFrame(NamedTuple):
    """The region that an image shows, in image coordinates, and the image's size in pixels."""

    window: tuple[int, int, int, int]  # left, bottom, right, top
    size: tuple[int, int]  # width, height


class Stroke(NamedTuple):
    """The round brush with which an image was drawn."""

    radius: float  # in pixels, from the brush's center to its farthest pixel center; 0 for a one-pixel brush
    centerline: np.ndarray  # the mask of the positions of the brush's center


def compute_foreground_centers(mask: np.ndarray, step: int = 1) -> np.ndarray:
    """Return the centers of the foreground pixels in image coordinates, of shape `(point_count, 2)`.

    With `step > 1`, return one center for each square of `step × step` pixels that contains any foreground.

    >>> compute_foreground_centers(np.array([[False, True], [True, False]])).tolist()
    [[1.5, 1.5], [0.5, 0.5]]
    """
    rows, columns = np.divmod(np.flatnonzero(mask), mask.shape[1])
    if step > 1:
        square_counts = (np.array(mask.shape) + step - 1) // step
        pixel_index_by_square = np.full(square_counts, -1)
        pixel_index_by_square[rows // step, columns // step] = np.arange(len(rows))
        selected = pixel_index_by_square[pixel_index_by_square >= 0]
        rows = rows[selected]
        columns = columns[selected]
    return np.column_stack([columns + 0.5, len(mask) - rows - 0.5])


def get_image_frame(mask: np.ndarray) -> ImageFrame:
    """Return the window and the size with which a rendering aligns with `mask` pixel for pixel."""
    height, width = mask.shape
    return ImageFrame(window=(0, 0, width, height), size=(width, height))


def downsample_mask(mask: np.ndarray, step: int) -> np.ndarray:
    """Reduce each square of `step × step` pixels, counted from the top left, to whether it contains any foreground."""
    padded = np.pad(mask, [(0, -side % step) for side in mask.shape])
    merged_rows = np.logical_or.reduce(padded.reshape(-1, step, padded.shape[1]), 1)
    return np.logical_or.reduce([merged_rows[:, first_column::step] for first_column in range(step)])


def dilate_mask(mask: np.ndarray) -> np.ndarray:
    """Add the eight neighbors of each foreground pixel to the foreground."""
    # The map search calls this in its inner loop, where slicing is much faster than `ndimage.binary_dilation`.
    padded = np.pad(mask, 1)
    dilated_rows = padded[:-2] | padded[1:-1] | padded[2:]
    return dilated_rows[:, :-2] | dilated_rows[:, 1:-1] | dilated_rows[:, 2:]


def find_boundary(mask: np.ndarray) -> np.ndarray:
    """Return the mask of the foreground pixels that touch the background or the image border, even diagonally."""
    background = ~np.pad(mask, 1)
    return mask & dilate_mask(background)[1:-1, 1:-1]


def compute_distance_to_foreground(mask: np.ndarray) -> np.ndarray:
    """Return the Euclidean distance from each pixel to the nearest foreground pixel, or infinity if there is none."""
    if not mask.any():
        return np.full(mask.shape, np.inf)
    return ndimage.distance_transform_edt(~mask)


def compute_inner_distance(mask: np.ndarray) -> np.ndarray:
    """Return the Euclidean distance from each pixel to the nearest background pixel.

    Everything beyond the image border counts as background.
    """
    background = ~np.pad(mask, 1)
    return compute_distance_to_foreground(background)[1:-1, 1:-1]


def find_bounding_box(mask: np.ndarray) -> tuple[slice, slice]:
    """Return the row slice and the column slice that crop `mask` to its foreground, which must not be empty."""
    rows = np.flatnonzero(mask.any(1))
    columns = np.flatnonzero(mask.any(0))
    return slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)


def estimate_dot_spacing(mask: np.ndarray) -> float:
    """Estimate the gap, in pixels, that plotting too few points has left in the foreground. It is 1 if there is none.

    A *dot* is a connected component about as small as one plotted point. The result is the smallest distance such that
    `DOT_SPACING_QUANTILE` of the foreground pixels are either in a larger component, or in a dot within that distance
    of another component. For random dots it is close to their mean spacing.

    >>> grid = np.zeros((100, 100), bool)
    >>> grid[::5, ::5] = True
    >>> estimate_dot_spacing(grid), estimate_dot_spacing(~grid)
    (5.0, 1.0)
    """
    labels, component_count = ndimage.label(mask, np.ones((3, 3)))
    pixel_components = labels[mask] - 1
    areas = np.bincount(pixel_components)
    max_dot_side = max(MAX_DOT_SIDE_PIXELS, max(mask.shape) / IMAGE_SIDE_PER_DOT_SIDE)
    is_dot = areas <= max_dot_side**2
    dot_areas = areas[is_dot]
    ignored_area = (1 - DOT_SPACING_QUANTILE) * len(pixel_components)
    if component_count < 2 or dot_areas.sum() <= ignored_area:
        return 1.0

    pixels = np.argwhere(mask)
    centroids = np.stack([np.bincount(pixel_components, coordinates) / areas for coordinates in pixels.T], 1)
    dot_centroids = centroids[is_dot]
    tree = KDTree(np.concatenate([dot_centroids, pixels[~is_dot[pixel_components]]]), balanced_tree=False)

    queried = slice(None, None, 1 + len(dot_centroids) // MAX_QUERIED_DOT_COUNT)
    # A dot's nearest neighbor is the dot itself, so take the second. The dot's own width is not part of the gap.
    neighbor_distances = tree.query(dot_centroids[queried], [2])[0][:, 0]
    gaps = neighbor_distances - (np.sqrt(dot_areas[queried]) - 1)
    quantile = 1 - ignored_area / dot_areas.sum()
    return max(1.0, float(np.quantile(gaps, quantile, weights=dot_areas[queried], method="inverted_cdf")))


def estimate_stroke(mask: np.ndarray) -> Stroke:
    """Find the widest round brush that could have drawn the whole boundary of the foreground.

    A brush fits if the morphological opening by it keeps nearly all boundary pixels. A solid shape, which every brush
    fits, gets the radius 0, because its boundary is located as precisely as a thin line. The estimate errs on the thin
    side, so it is safe to erode by or to use as a tolerance.

    >>> line = np.zeros((20, 100), bool)
    >>> line[9:12] = True
    >>> stroke = estimate_stroke(line)
    >>> round(stroke.radius, 2), np.flatnonzero(stroke.centerline.any(1)).tolist()
    (1.41, [10])
    """
    boundary = find_boundary(mask)
    thin_stroke = Stroke(0.0, mask)
    widest_stroke = thin_stroke
    for width, radius_reduction in product(range(2, MAX_STROKE_WIDTH + 1), BRUSH_RADIUS_REDUCTIONS):
        offsets = np.arange(width) - (width - 1) / 2
        radii = np.hypot(*np.meshgrid(offsets, offsets))
        brush = radii <= width / 2 - radius_reduction
        reached_fraction = ndimage.binary_opening(mask, brush)[boundary].mean()
        if reached_fraction >= MIN_FITTING_BOUNDARY_FRACTION:
            widest_stroke = Stroke(float(radii[brush].max()), ndimage.binary_erosion(mask, brush))
        elif reached_fraction < MIN_PLAUSIBLE_BOUNDARY_FRACTION and radius_reduction == 0 and width > 2:
            # Small brushes differ in shape, so stop only after the last variant of a width above 2 has failed.
            return widest_stroke
    return thin_stroke


def list_possible_strokes(mask: np.ndarray) -> list[Stroke]:
    """List the strokes that the boundary does not rule out, by increasing radius, starting with the radius 0.

    This errs on the thick side, unlike `estimate_stroke`: a disk need only come within half a pixel of most of the
    boundary, and a solid shape allows every radius. Use it to try each stroke against a known attractor.

    >>> line = np.zeros((20, 100), bool)
    >>> line[9:12] = True
    >>> [stroke.radius for stroke in list_possible_strokes(line)]
    [0, 1, 1.5]
    """
    inner_distance = compute_inner_distance(mask)
    boundary = find_boundary(mask)
    strokes = [Stroke(0, mask)]
    for radius in POSSIBLE_STROKE_RADII:
        centerline = inner_distance > radius
        is_reached = compute_distance_to_foreground(centerline)[boundary] <= radius + 0.5
        if is_reached.mean() <= MIN_POSSIBLE_BOUNDARY_FRACTION:
            break
        strokes.append(Stroke(radius, centerline))
    return strokes
