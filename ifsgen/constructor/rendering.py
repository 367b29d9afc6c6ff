"""Rasterization of any window on a planar attractor, with the same detail at every zoom.

Here a *cell* is the image of the attractor under a word. Only the cells that intersect the window are subdivided,
until they are small relative to it. Each is then drawn as the image of a *net*: points of the whole attractor that are
dense enough for the size of that cell. So every foreground pixel contains a point of the attractor, and the number of
points drawn does not grow with the zoom.

Internally, the attractor is normalized to fit the square [−1, 1]², and a cell is stored as the 2×3 matrix
`[u, v, center]` that maps this square, in homogeneous coordinates, to a parallelogram in pixel coordinates.
"""

import math
import warnings
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from ifsgen.constructor.affine import AffineSystem
from ifsgen.constructor.catalog import SystemLike, resolve
from ifsgen.constructor.contraction import compute_collage_factor, explain_missing_collage_factor
from ifsgen.constructor.extreme_points import find_extreme_points
from ifsgen.constructor.validation import to_finite_array, validate_number
from ifsgen.errors import IfsgenError

Window = tuple[float, float, float, float]  # x0, y0, x1, y1
Size = tuple[int, int]  # width, height

DEFAULT_IMAGE_SIDE = 1024
MAX_IMAGE_SIDE = 2**14  # float32 pixel coordinates stay accurate to about 0.001 pixel
MAX_PIXEL_COUNT = 2**26  # bounds the memory
MIN_RELATIVE_PIXEL_SIZE = 1e-14  # relative to the coordinates; float64 resolves little more
FALLBACK_SAMPLE_COUNT = 200_000  # drawn for an attractor that cannot be subdivided into cells

CELLS_PER_SIDE = 8  # cells are subdivided until this many fit across the window
# These three bound the time of subdivision where the maps overlap heavily or contract slowly.
MAX_BEAM_WIDTH = 4096  # cells subdivided at one level
MAX_VISITED_CELLS = 2**22
MAX_WORD_LENGTH = 20_000
MIN_RETAINED_FRACTION = 1e-9  # if pruning retains a smaller fraction of the cells, holes become visible

BASE_POINT_BUDGET = 2**24  # points drawn for one image, in addition to POINT_BUDGET_PER_PIXEL for each pixel
POINT_BUDGET_PER_PIXEL = 16
CHUNK_POINT_COUNT = 2**16  # points computed at once, which fit in the CPU cache
MIN_OVERSAMPLING = 2  # points along the side of a pixel
MAX_OVERSAMPLING = 4
NET_BASE_RESOLUTION = 64  # of the image whose cells all nets are built from

HULL_DIRECTION_COUNT = 256
MAX_HULL_CHUNK_SIZE = 2**14  # points projected at once; bounds the memory
MAX_HULL_ITERATIONS = 500  # ends the growth of the hull for maps that contract slowly


class Renderer:
    """Rasterizes the attractor of one planar system, and caches the nets between calls.

    Attributes:
        system: The maps.
        exact: Whether the maps are proved to contract. If not, samples are drawn instead of cells.
        hull: The vertices of an inner approximation of the attractor's convex hull, of shape `(vertex_count, 2)`.
        center: The center of the attractor's bounding box.
        half_extent: Half the width and half the height of that box, including a margin.
    """

    def __init__(self, system: AffineSystem) -> None:
        if system.dimension != 2:
            raise IfsgenError(f"only a system in the plane can be rendered, and this one is {system.dimension}-D.")
        self.system = system
        self.exact = compute_collage_factor(system) is not None
        if self.exact:
            seed_points = system.fixed_points()
            self.hull = _grow_attractor_hull(system, seed_points)
        else:
            seed_points = system.sample(FALLBACK_SAMPLE_COUNT)
            self.hull = _approximate_hull(seed_points[:: FALLBACK_SAMPLE_COUNT // 10_000])

        # The hull is an inner approximation, so the box has a margin. A line or a point also needs some thickness.
        low = self.hull.min(0)
        high = self.hull.max(0)
        min_half_extent = max(1e-3 * (high - low).max(), 1e-9 * np.abs(high).max()) or 1
        self.center = (low + high) / 2
        self.half_extent = np.maximum(0.52 * (high - low), min_half_extent)

        # The maps and the points in normalized homogeneous coordinates. Points are columns.
        self._maps = np.zeros((system.map_count, 3, 3))
        self._maps[:, :2, :2] = system.linear * self.half_extent / self.half_extent[:, None]
        self._maps[:, :2, 2] = (system.hutchinson(self.center[None]) - self.center) / self.half_extent
        self._maps[:, 2, 2] = 1
        self._seed_points = np.c_[(seed_points - self.center) / self.half_extent, np.ones(len(seed_points))].T
        self._nets_by_resolution: dict[int, np.ndarray] = {}

    @property
    def full_window(self) -> Window:
        """A window that contains the whole attractor."""
        x0, y0 = self.center - self.half_extent
        x1, y1 = self.center + self.half_extent
        return x0, y0, x1, y1

    def get_grid_points(self, resolution: int) -> np.ndarray:
        """Return one point of the attractor in each square that it intersects, of a grid over `full_window`.

        The grid has `resolution` squares along each side, and the result has the shape `(point_count, 2)`.
        If `exact` is false, the result is the samples instead.
        """
        normalized_points = self._get_net(resolution) if self.exact else self._seed_points
        return normalized_points[:2].T * self.half_extent + self.center

    def draw(self, window: Window, size: Size) -> np.ndarray:
        """Return the pixels that the attractor intersects, as booleans of shape `(height, width)`, top row first."""
        pixels_per_unit = np.divide(size, np.subtract(window[2:], window[:2]))
        root_cell = np.c_[np.diag(pixels_per_unit * self.half_extent), pixels_per_unit * (self.center - window[:2])]

        point_chunks: Iterable[np.ndarray]
        if self.exact:
            cells = self._subdivide_cell(root_cell, size)
            # If the budget allows, denser points also find the pixels that the attractor barely intersects.
            total_area = 1 + np.square(_compute_cell_lengths(cells)).sum()
            oversampling = np.sqrt(BASE_POINT_BUDGET / 2 / total_area).clip(MIN_OVERSAMPLING, MAX_OVERSAMPLING)
            point_chunks = self._iter_cell_points(cells, size, oversampling)
        else:
            point_chunks = [root_cell @ self._seed_points]

        width, height = size
        padded_mask = np.zeros((height + 2, width + 2), bool)
        for points in point_chunks:
            padded_mask.ravel()[_compute_pixel_indices(points, size)] = True
        return np.ascontiguousarray(padded_mask[-2:0:-1, 1:-1])  # removes the padding, and puts the top row first

    def _subdivide_cell(self, root_cell: np.ndarray, size: Size) -> np.ndarray:
        """Return the small descendants of `root_cell` that intersect the window, the most important first."""
        max_length = max(1, math.sqrt(size[0] * size[1]) / CELLS_PER_SIDE)
        cells = root_cell[None]
        small_cells = []
        remaining_visits = MAX_VISITED_CELLS
        retained_fraction = 1.0
        for _ in range(MAX_WORD_LENGTH):
            cells = cells[_intersects_window(cells, size)]
            lengths = _compute_cell_lengths(cells)
            small_cells.append(cells[lengths <= max_length])
            cells = cells[lengths > max_length]
            if not len(cells):
                break

            # Where maps overlap, the number of cells over one point grows exponentially, so the most redundant are
            # pruned. The beam is narrower while all cells are much larger than the window, and as the budget runs out.
            needed_width = MAX_BEAM_WIDTH if lengths.min() < 4 * max(size) else MAX_BEAM_WIDTH // 8
            affordable_width = max(16, remaining_visits // (32 * self.system.map_count))
            beam_width = min(needed_width, affordable_width)
            if len(cells) > beam_width:
                retained_fraction = retained_fraction * beam_width / len(cells)
                cells = _order_by_diversity(cells, bins_per_length=8)[:beam_width]
            cells = (cells[:, None] @ self._maps).reshape(-1, 2, 3)
            remaining_visits -= len(cells)

        if retained_fraction < MIN_RETAINED_FRACTION or len(cells):
            warnings.warn(
                "the maps overlap too much or contract too slowly to render completely; parts may be missing.",
                stacklevel=1,
            )
        return _order_by_diversity(np.concatenate(small_cells), bins_per_length=2)

    def _iter_cell_points(
        self, cells: np.ndarray, size: Size, oversampling: float = MIN_OVERSAMPLING
    ) -> Iterator[np.ndarray]:
        """Yield points of the cells in pixel coordinates, in chunks of shape `(2, point_count)`.

        There are `oversampling` points along the side of a pixel. Cells beyond the point budget are omitted.
        """
        # Rounding up to powers of √2 lets many cells share one net.
        min_resolutions = np.maximum(oversampling * _compute_cell_lengths(cells), 1)
        rounded_resolutions = np.ceil(2 ** (np.ceil(2 * np.log2(min_resolutions)) / 2))
        resolutions, net_indices = np.unique(rounded_resolutions, return_inverse=True)
        nets = [self._get_net(int(resolution)) for resolution in resolutions]

        point_counts = np.array([net.shape[1] for net in nets])[net_indices]
        is_within_budget = np.cumsum(point_counts) <= BASE_POINT_BUDGET + POINT_BUDGET_PER_PIXEL * size[0] * size[1]
        for net_index, net in enumerate(nets):
            # With the shape (2, cell_count, 3), one matrix product gives all x and then all y coordinates.
            cell_rows = cells[is_within_budget & (net_indices == net_index)].swapaxes(0, 1).astype(np.float32)
            net_points = net.astype(np.float32)
            cells_per_chunk = max(1, CHUNK_POINT_COUNT // net.shape[1])
            for start in range(0, cell_rows.shape[1], cells_per_chunk):
                yield (cell_rows[:, start : start + cells_per_chunk].reshape(-1, 3) @ net_points).reshape(2, -1)

    @cached_property
    def _base_cells(self) -> np.ndarray:
        """The small cells of the whole attractor, in a square image of `NET_BASE_RESOLUTION` pixels a side."""
        half_side = NET_BASE_RESOLUTION / 2
        root_cell = np.array([[half_side, 0, half_side], [0, half_side, half_side]])
        return self._subdivide_cell(root_cell, (NET_BASE_RESOLUTION, NET_BASE_RESOLUTION))

    def _get_net(self, resolution: int) -> np.ndarray:
        """Return the points of `get_grid_points` as normalized columns `(x, y, 1)`, from the cache if possible."""
        if resolution == 1:
            return self._seed_points[:, :1]
        if resolution not in self._nets_by_resolution:
            self._nets_by_resolution[resolution] = self._build_net(resolution)
        return self._nets_by_resolution[resolution]

    def _build_net(self, resolution: int) -> np.ndarray:
        """Render the whole attractor, which recursively uses coarser nets, and keep one point in each pixel."""
        size = (resolution, resolution)
        pixel_points = np.full((2, (resolution + 2) ** 2), np.nan, np.float32)
        for points in self._iter_cell_points(self._base_cells * (resolution / NET_BASE_RESOLUTION), size):
            pixel_indices = _compute_pixel_indices(points, size)
            pixel_points[0, pixel_indices] = points[0]
            pixel_points[1, pixel_indices] = points[1]
        x, y = pixel_points[:, ~np.isnan(pixel_points[0])].astype(float) * (2 / resolution) - 1
        return np.stack([x, y, np.ones_like(x)])


def _approximate_hull(points: np.ndarray) -> np.ndarray:
    """Return the distinct extreme points in `HULL_DIRECTION_COUNT` directions, in order around the convex hull."""
    if len(points) > MAX_HULL_CHUNK_SIZE:
        points = np.concatenate([_approximate_hull(chunk) for chunk in np.array_split(points, 8)])
    normalized_points = (points - points[0]) / np.ptp(points, axis=0).clip(1e-300)
    angles = np.linspace(0, 2 * np.pi, HULL_DIRECTION_COUNT, endpoint=False)
    indices = find_extreme_points(normalized_points, angles).indices
    return points[list(dict.fromkeys(indices.tolist()))]


def _grow_attractor_hull(system: AffineSystem, vertices: np.ndarray) -> np.ndarray:
    """Approximate the attractor's convex hull, by adding the images of `vertices` until the hull stops growing."""
    for _ in range(MAX_HULL_ITERATIONS):
        previous_vertices = vertices
        vertices = _approximate_hull(np.r_[vertices, system.hutchinson(vertices)])
        tolerance = 1e-5 * np.ptp(vertices, axis=0)
        if previous_vertices.shape == vertices.shape and (np.abs(vertices - previous_vertices) <= tolerance).all():
            break
    return vertices


def _compute_cell_lengths(cells: np.ndarray) -> np.ndarray:
    """Return `2 ‖[u, v]‖₂` for each cell, in closed form: an upper bound on the length of its sides in pixels."""
    (ux, vx), (uy, vy) = cells[:, :, :2].transpose(1, 2, 0)
    return np.hypot(ux + vy, vx - uy) + np.hypot(ux - vy, vx + uy)


def _intersects_window(cells: np.ndarray, size: Size) -> np.ndarray:
    """Test whether each cell's parallelogram intersects the window, by the separating axis theorem."""
    (ux, vx, center_x), (uy, vy, center_y) = cells.transpose(1, 2, 0)
    dx = center_x - size[0] / 2
    dy = center_y - size[1] / 2
    # A margin of one pixel absorbs rounding error, which matters for a cell that is a line segment.
    half_width = size[0] / 2 + 1
    half_height = size[1] / 2 + 1
    determinant = abs(ux * vy - vx * uy)
    return (
        (abs(dx) <= half_width + abs(ux) + abs(vx))
        & (abs(dy) <= half_height + abs(uy) + abs(vy))
        & (abs(uy * dx - ux * dy) <= determinant + abs(uy) * half_width + abs(ux) * half_height)
        & (abs(vy * dx - vx * dy) <= determinant + abs(vy) * half_width + abs(vx) * half_height)
    )


def _order_by_diversity(cells: np.ndarray, bins_per_length: int) -> np.ndarray:
    """Order cells so that every prefix is diverse: one cell of each group, then a second of each, and so on.

    Cells are grouped by size, aspect ratio and position. About `bins_per_length` position bins span a cell's length.
    """
    cells = np.random.default_rng(0).permutation(cells)
    lengths = _compute_cell_lengths(cells).clip(1)
    size_bins = np.ceil(np.log2(lengths))
    aspect_ratios = (abs(np.linalg.det(cells[:, :, :2])) / lengths**2).clip(1e-4)
    aspect_bins = np.floor(np.log2(aspect_ratios) / 2)
    x_bins, y_bins = np.floor(cells[:, :, 2].T * bins_per_length / 2**size_bins)
    group_keys = ((x_bins * 2**14 + y_bins) * 2**8 + size_bins) * 2**4 + aspect_bins

    order = np.argsort(group_keys, kind="stable")
    ranks_in_group = np.empty(len(cells), int)
    ranks_in_group[order] = np.arange(len(cells)) - np.searchsorted(group_keys[order], group_keys[order])
    return cells[np.argsort(ranks_in_group, kind="stable")]


def _compute_pixel_indices(points: np.ndarray, size: Size) -> np.ndarray:
    """Return the row-major indices of `points`, of shape `(2, point_count)`, in an image padded by one pixel.

    All points outside the image fall into the padding.
    """
    width, height = size
    columns = np.clip(np.floor(points[0]), -1, width).astype(np.int32)
    rows = np.clip(np.floor(points[1]), -1, height).astype(np.int32)
    padded_width = width + 2
    return rows * padded_width + columns + (padded_width + 1)


def resolve_view(window: Any, size: Any, default_side: int = DEFAULT_IMAGE_SIDE) -> tuple[Window, Size]:
    """Validate a user's `window` and `size`, and derive the missing sides so that pixels are square.

    Args:
        window: `[x0, y0, x1, y1]`.
        size: `[width, height]`, a width, or None.
        default_side: The longer side of the image if `size` is None.
    """
    bounds = to_finite_array(window, "window")
    if bounds.shape != (4,) or not (bounds[:2] < bounds[2:]).all():
        raise IfsgenError(f"window is {window}; give [x0,y0,x1,y1] with x0 < x1 and y0 < y1.")
    x0, y0, x1, y1 = bounds.tolist()

    if size is None:
        extents = (x1 - x0, y1 - y0)
        size = [max(1, round(default_side * (extent / max(extents)))) for extent in extents]
    elif not isinstance(size, list | tuple):
        width = validate_number("size", size, 1, MAX_IMAGE_SIDE)
        exact_height = min(width * (y1 - y0) / (x1 - x0), 1e18)  # the quotient can be infinite, which round rejects
        size = [width, max(1, round(exact_height))]
    if len(size) != 2:
        raise IfsgenError(f"size is {size}; give a width, or [width,height].")

    width = validate_number("size's width", size[0], 1, MAX_IMAGE_SIDE)
    height = validate_number("size's height", size[1], 1, MAX_IMAGE_SIDE)
    if width * height > MAX_PIXEL_COUNT:
        raise IfsgenError(
            f"size {width:,} × {height:,} exceeds {MAX_PIXEL_COUNT:,} pixels; decrease size, or render several windows."
        )
    return (x0, y0, x1, y1), (width, height)


def render(system: SystemLike, window: Any = None, size: Any = None) -> np.ndarray:
    """Rasterize a system's attractor as a set, regardless of the probabilities.

    Args:
        system: A planar `AffineSystem`, or a name or path that `resolve` accepts.
        window: `[x0, y0, x1, y1]`, with y pointing up. By default it contains the whole attractor.
        size: A width, or `[width, height]`. By default the longer side has 1,024 pixels.

    Returns:
        Booleans of shape `(height, width)`, top row first, that are true where a pixel intersects the attractor.

    >>> render("cantor_dust", [0, 0, 1e-9, 1e-9], 64).sum() > 100
    np.True_
    """
    renderer = Renderer(resolve(system))
    window, size = resolve_view(renderer.full_window if window is None else window, size)
    pixel_size = np.subtract(window[2:], window[:2]) / size
    if (pixel_size < MIN_RELATIVE_PIXEL_SIZE * (np.abs(renderer.center) + renderer.half_extent)).any():
        raise IfsgenError(
            f"a pixel size of {pixel_size.min():.3g} is too fine for float64 at these coordinates; "
            "enlarge window, or decrease size."
        )
    if not renderer.exact:
        warnings.warn(
            f"{explain_missing_collage_factor(renderer.system)}, so {FALLBACK_SAMPLE_COUNT:,} samples are drawn, "
            "which become sparse in a small window.",
            stacklevel=2,
        )
    return renderer.draw(window, size)
