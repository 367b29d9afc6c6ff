"""The working grid of the image search, and the representation of maps on it.

The search represents a map `f(x) = Ax + b` by its *copy matrix* `M = [A R | f(c)]`, of shape `(2, 3)`, where `c` is the
centroid of the foreground and `R Rᵀ` its covariance. `M` takes a point in whitened homogeneous coordinates,
`(R⁻¹(x − c), 1)`, to `f(x)`. In this form, the Frobenius distance between two matrices is about the root mean square
distance, in cells, between the two maps' images of a foreground point. An argument named `matrices` is always a batch
of copy matrices, of shape `(map_count, 2, 3)`.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from ifsgen.constructor.extreme_points import find_extreme_points
from ifsgen.inverse.packing import FloatArray
from ifsgen.masks import compute_distance_to_foreground, dilate_mask, find_boundary
from ifsgen.systems.affine import AffineMaps

MARGIN = 32  # background cells on each side, so that blurs and most outlying points stay on the canvas
MAX_SEARCH_SIDE = 700  # in cells; limits the time of a round
MIN_SIDE = 64  # in cells; a sparse image is not downsampled below this, as it would lose its shape
CELL_SIZE_PER_DOT_SPACING = 0.75  # cells of this size leave gaps small enough for `close_gaps`

# To close gaps, each foreground cell is joined to its nearest neighbors by lines of up to MAX_LINE_LENGTH cells.
JOINED_NEIGHBOR_COUNT = 6
MAX_LINE_LENGTH = 6
MAX_ADJACENT_DISTANCE = 1.5  # between cells that touch, even diagonally

# The identity fits every image, so the spectral radius must stay below 1 by a margin. The powers of a map then
# contract, even if its spectral norm exceeds 1.
MAX_SPECTRAL_RADIUS = 0.96
MAX_SPECTRAL_NORM = 1.1

# The image may have been cropped at a side of the bounding box if the outermost row or column there has at least
# MIN_CROP_PIXEL_COUNT foreground pixels, and at least MIN_CROP_RATIO times the mean count of the outermost
# CROP_TEST_LINE_COUNT rows or columns. In an uncropped attractor, the count falls toward the side.
MIN_CROP_PIXEL_COUNT = 5
MIN_CROP_RATIO = 0.6
CROP_TEST_LINE_COUNT = 8

HULL_ANGLES = np.linspace(0, 2 * np.pi, 64)  # the directions in which the convex hull is probed


class Side(NamedTuple):
    """One of the four sides of a bounding box."""

    axis: int
    is_upper: bool


class Canvas:
    """The foreground of an image on a grid of cells, cropped to its bounding box plus a margin.

    Args:
        pixels: The integer coordinates of the foreground pixels, of shape `(pixel_count, 2)`.
        cell_size: The side of a cell in pixels, or one for each axis.
        is_cropped: Whether to treat the cells beyond each of `find_cropped_sides` as unknown instead of background.
        close_gaps: Whether to fill small gaps, for an image in which they come from plotting too few points.

    Attributes:
        foreground: The mask of the cells that contain a foreground pixel.
        is_known: The mask of the cells that are not beyond a crop.
        distance_to_foreground: For each cell, in cells.
        foreground_indices: The flat indices of the foreground cells.
        foreground_points: Their centers, in the same order, of shape `(cell_count, 2)`.
        centroid: `c` in the module's docstring.
        covariance_root: `R`.
        whitening: `R⁻¹`.
        radius: The root mean square distance of the foreground from its centroid.
        hull_points: The foreground points that are extreme in the directions `HULL_ANGLES`.
    """

    def __init__(
        self, pixels: np.ndarray, cell_size: int | np.ndarray, is_cropped: bool = False, close_gaps: bool = False
    ) -> None:
        self.cell_size = cell_size
        self._origin = pixels.min(0) - MARGIN * cell_size
        self.foreground = np.zeros(np.ptp(pixels, axis=0) // cell_size + 1 + 2 * MARGIN, bool)
        x, y = ((pixels - self._origin) // cell_size).T
        self.foreground[x, y] = True
        if close_gaps:
            # A morphological closing: a dilation, then an erosion, which is a dilation of the background.
            dilated = dilate_mask(self.foreground | self._draw_lines_to_neighbors())
            self.foreground = ~dilate_mask(~dilated)

        self.is_known = np.ones_like(self.foreground)
        if is_cropped:
            for side in find_cropped_sides(pixels):
                margin = slice(-MARGIN, None) if side.is_upper else slice(MARGIN)
                self.is_known.swapaxes(0, side.axis)[margin] = False

        self.distance_to_foreground = compute_distance_to_foreground(self.foreground).astype(np.float32)
        self.foreground_indices = np.flatnonzero(self.foreground)
        self.foreground_points = compute_cell_centers(self.foreground)

        self.centroid = self.foreground_points.mean(0)
        # The added variance of one cell keeps the root invertible for a straight line.
        self.covariance_root = np.linalg.cholesky(np.cov(self.foreground_points.T, bias=True) + np.eye(2))
        self.whitening = np.linalg.inv(self.covariance_root)
        self.radius = float(np.linalg.norm(self.covariance_root))

        boundary_points = compute_cell_centers(find_boundary(self.foreground))
        self.hull_points = boundary_points[find_extreme_points(boundary_points, HULL_ANGLES).indices]

    def whiten_points(self, points: FloatArray) -> np.ndarray:
        """Convert points `(point_count, 2)` to the inputs of copy matrices: homogeneous columns `(3, point_count)`."""
        return np.vstack([self.whitening @ (points - self.centroid).T, np.ones(len(points))]).astype(np.float32)

    def find_cell_indices(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the flat index of the cell of each point. A point beyond the canvas gets the nearest border cell."""
        width, height = self.foreground.shape
        return x.clip(0, width - 1).astype(np.intp) * height + y.clip(0, height - 1).astype(np.intp)

    def rasterize_points(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the mask of the cells that contain a point."""
        mask = np.zeros_like(self.foreground)
        mask.ravel()[self.find_cell_indices(x, y)] = True
        return mask

    def compute_scales(self, matrices: np.ndarray) -> np.ndarray:
        """Return the *scale* `√|det A|` of each map."""
        determinants = matrices[:, 0, 0] * matrices[:, 1, 1] - matrices[:, 0, 1] * matrices[:, 1, 0]
        return np.sqrt(np.abs(determinants) * float(np.linalg.det(self.whitening)))

    def compute_spectral_norms(self, matrices: np.ndarray) -> np.ndarray:
        """Return each map's spectral norm in cell coordinates or in whitened coordinates, whichever is smaller."""
        cell_linear = matrices[..., :2] @ self.whitening
        whitened_linear = self.whitening @ matrices[..., :2]
        # The squared singular values of a 2 × 2 matrix have the sum ‖A‖_F² and the product (det A)².
        sums = np.minimum(np.square(cell_linear).sum((1, 2)), np.square(whitened_linear).sum((1, 2)))
        products = self.compute_scales(matrices) ** 4
        return np.sqrt((sums + np.sqrt(np.maximum(sums**2 - 4 * products, 0))) / 2)

    def is_contractive(self, matrices: np.ndarray) -> np.ndarray:
        """Return whether each map is within `MAX_SPECTRAL_RADIUS` and `MAX_SPECTRAL_NORM`."""
        linear = matrices[..., :2] @ self.whitening
        half_traces = np.trace(linear, axis1=1, axis2=2) / 2
        discriminants = half_traces**2 - np.linalg.det(linear)
        # Complex eigenvalues both have the modulus √det A.
        spectral_radii = np.where(
            discriminants > 0, np.abs(half_traces) + np.sqrt(np.abs(discriminants)), self.compute_scales(matrices)
        )
        return (spectral_radii < MAX_SPECTRAL_RADIUS) & (self.compute_spectral_norms(matrices) < MAX_SPECTRAL_NORM)

    def to_uniform_scalings(self, matrices: np.ndarray) -> np.ndarray:
        """Return the copy matrices with the same scales and centroids whose `A` is a multiple of the identity."""
        linear = self.compute_scales(matrices)[:, None, None] * self.covariance_root
        return np.concatenate([linear, matrices[..., 2:]], -1).astype(np.float32)

    def to_maps(self, matrices: np.ndarray, probabilities: FloatArray | None) -> AffineMaps:
        """Convert copy matrices to maps in cell coordinates."""
        linear = matrices[..., :2] @ self.whitening
        return AffineMaps(linear, matrices[..., 2] - linear @ self.centroid, probabilities)

    def to_copy_matrices(self, maps: AffineMaps) -> np.ndarray:
        """Convert maps in cell coordinates to copy matrices."""
        centroids = maps.linear @ self.centroid + maps.offset
        return np.concatenate([maps.linear @ self.covariance_root, centroids[..., None]], -1).astype(np.float32)

    def to_pixel_coordinates(self, maps: AffineMaps) -> AffineMaps:
        """Convert maps from cell coordinates to the coordinates of `pixels`."""
        return maps.change_coordinates(self.cell_size * np.eye(2), self._origin)

    def to_cell_coordinates(self, maps: AffineMaps) -> AffineMaps:
        """Convert maps from the coordinates of `pixels` to cell coordinates."""
        return maps.change_coordinates(np.eye(2) / self.cell_size, -self._origin / self.cell_size)

    def _draw_lines_to_neighbors(self) -> np.ndarray:
        """Return the mask of the lines from each foreground cell to its nearest neighbors.

        The lines are longer where the foreground is sparser, so they adapt to the local density of the plot.
        """
        points = compute_cell_centers(self.foreground)
        ranks = range(2, JOINED_NEIGHBOR_COUNT + 2)  # the nearest neighbor of a point is the point itself
        distances, neighbors = KDTree(points).query(points, ranks, distance_upper_bound=MAX_LINE_LENGTH)
        needs_line = np.isfinite(distances) & (distances > MAX_ADJACENT_DISTANCE)
        starts = points[np.nonzero(needs_line)[0]]
        ends = points[neighbors[needs_line]]
        x, y = np.linspace(starts, ends, MAX_LINE_LENGTH).T
        return self.rasterize_points(x, y)


def compute_cell_centers(mask: np.ndarray) -> FloatArray:
    """Return the centers of the true cells of a mask indexed `[x, y]`, in the order of their flat indices."""
    return np.argwhere(mask) + 0.5


def find_cropped_sides(pixels: np.ndarray) -> list[Side]:
    """Return the sides of the bounding box of the foreground `pixels` at which the image may have been cropped."""
    sides = []
    for axis, coordinates in enumerate(pixels.T):
        counts_by_line = np.bincount(coordinates - coordinates.min())
        for is_upper, counts_inward in (False, counts_by_line), (True, counts_by_line[::-1]):
            nearby_mean = counts_inward[:CROP_TEST_LINE_COUNT].mean()
            if counts_inward[0] >= max(MIN_CROP_PIXEL_COUNT, MIN_CROP_RATIO * nearby_mean):
                sides.append(Side(axis, is_upper))
    return sides


def choose_cell_size(pixels: np.ndarray, dot_spacing: float, max_side: int) -> int:
    """Return a cell size in pixels that gives at most `max_side` cells per side, and bridges gaps of `dot_spacing`."""
    extent = int(np.ptp(pixels, axis=0).max()) + 1
    size_for_max_side = math.ceil(extent / max_side)
    size_for_gaps = min(round(CELL_SIZE_PER_DOT_SPACING * dot_spacing), extent // MIN_SIDE)
    return max(size_for_max_side, size_for_gaps, 1)
