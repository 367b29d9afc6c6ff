"""The parts of a report that show an affine system: its table of maps, its collage, and its attractor with a zoom."""

import math
from colorsys import hsv_to_rgb
from typing import Any

import numpy as np
from matplotlib.colors import to_hex
from PIL import Image, ImageColor, ImageDraw, ImageOps

from ifsgen.constructor.affine import AffineSystem
from ifsgen.constructor.rendering import Renderer, Size, Window
from ifsgen.masks import compute_distance_to_foreground, compute_foreground_centers, downsample_mask, find_boundary

# These three keep the page readable.
MAX_DISPLAY_SIDE = 720  # pixels
MAX_TABLE_ROWS = 64
MAX_TABLE_DIMENSION = 4  # above it, the table omits the matrices and offsets

ZOOM_FACTOR = 64
ZOOM_PREVIEW_SIZE = (96, 96)  # of the renderings that compare candidate zoom locations
MISSED_COLOR = "#000000"  # foreground pixels that the collage does not cover
EXTRA_COLOR = "#ff1010"  # pixels of the collage that are far from the foreground
ZOOM_MARKER_COLOR = "#ff1010"


def get_map_colors(map_count: int) -> list[str]:
    """Return a hex color for each map. Hues run from orange to violet, as red and black mark errors."""
    colors = []
    for index in range(map_count):
        hue = 0.08 + 0.74 * ((0.7 + 0.618 * index) % 1)  # steps of the golden ratio keep consecutive hues distinct
        saturation = 0.85 if index % 8 < 4 else 0.5
        value = 0.8 if index % 16 < 8 else 0.6
        colors.append(to_hex(hsv_to_rgb(hue, saturation, value)))
    return colors


def build_map_table(system: AffineSystem, colors: list[str] | None = None) -> dict[str, Any]:
    """Build the argument of the `map_table` macro in `parts.html`. `colors` are those of the maps in a nearby plot."""
    shows_matrices = system.dimension <= MAX_TABLE_DIMENSION
    rows = [
        {
            "color": colors[index] if colors else None,
            "linear": system.linear[index].tolist() if shows_matrices else None,
            "offset": system.offset[index].tolist() if shows_matrices else None,
            "probability": system.probabilities[index],
            "determinant": determinant,
            "norm": system.norms[index],
        }
        for index, determinant in enumerate(np.linalg.det(system.linear[:MAX_TABLE_ROWS]))
    ]
    return {
        "rows": rows,
        "map_count": system.map_count,
        "shows_matrices": shows_matrices,
        "constant": float(system.arrays.compute_contraction_constant()),
    }


def mask_to_image(mask: np.ndarray) -> Image.Image:
    """Convert a boolean mask to a grayscale image with a white foreground on black."""
    return Image.fromarray(mask).convert("L")


def _get_downsampling_factor(mask: np.ndarray) -> int:
    return math.ceil(max(mask.shape) / MAX_DISPLAY_SIDE)


def _upscale_for_display(image: Image.Image) -> Image.Image:
    """Enlarge `image` by the largest integer factor that keeps it within `MAX_DISPLAY_SIDE`."""
    return ImageOps.scale(image, max(1, MAX_DISPLAY_SIDE // max(image.size)), Image.Resampling.NEAREST)


def draw_mask(mask: np.ndarray) -> Image.Image:
    """Draw a boolean mask at display size. Downsampling takes the maximum, which preserves thin lines."""
    return _upscale_for_display(mask_to_image(downsample_mask(mask, _get_downsampling_factor(mask))))


def draw_collage(system: AffineSystem, mask: np.ndarray, tolerance: float) -> Image.Image:
    """Draw each map's image of the foreground in that map's color, and mark the errors.

    Args:
        system: Maps in pixel coordinates, with y pointing up from the bottom edge.
        mask: The fractal image, as booleans of shape `(height, width)`.
        tolerance: Pixels of the mask or of the collage that are farther than this from the other set are errors.
    """
    factor = _get_downsampling_factor(mask)
    foreground = downsample_mask(mask, factor)
    points = compute_foreground_centers(mask, factor)

    # Index 0 of the palette is the background, and index j + 1 is map j.
    palette = ["white", *get_map_colors(system.map_count), MISSED_COLOR, EXTRA_COLOR]
    color_indices = np.zeros(foreground.shape, int)
    # Small copies are drawn last, so that large ones do not hide them.
    for map_index in np.argsort(-np.abs(np.linalg.det(system.linear)), kind="stable"):
        x, y = (points @ system.linear[map_index].T + system.offset[map_index]).T
        positions = np.stack([len(mask) - y, x], 1) / factor
        is_inside = ((positions >= 0) & (positions < foreground.shape)).all(1)
        rows, columns = positions[is_inside].astype(int).T
        color_indices[rows, columns] = map_index + 1

    collage = color_indices > 0
    is_missed = foreground & (compute_distance_to_foreground(collage) > tolerance / factor)
    is_extra = collage & (compute_distance_to_foreground(foreground) > tolerance / factor)
    color_indices[is_missed] = palette.index(MISSED_COLOR)
    color_indices[is_extra] = palette.index(EXTRA_COLOR)

    rgb_palette = np.array([ImageColor.getrgb(color) for color in palette], np.uint8)
    return _upscale_for_display(Image.fromarray(rgb_palette[color_indices]))


def _select_points_in_window(points: np.ndarray, window: Window) -> np.ndarray:
    return points[((points > window[:2]) & (points < window[2:])).all(1)]


def _render_zoom(renderer: Renderer, window: Window, center: np.ndarray, size: Size) -> np.ndarray:
    """Render the window around `center` that is `ZOOM_FACTOR` times smaller than `window`."""
    half_extent = np.subtract(window[2:], window[:2]) / 2 / ZOOM_FACTOR
    return renderer.draw((*(center - half_extent), *(center + half_extent)), size)


def _select_zoom_center(renderer: Renderer, window: Window) -> np.ndarray | None:
    """Select a point of the attractor in `window` whose zoom has many boundary pixels, or None if there is none."""
    grid_points = _select_points_in_window(renderer.get_grid_points(32), window)
    if not renderer.exact or not len(grid_points):
        return None
    hull_vertices = _select_points_in_window(renderer.hull[:: 1 + len(renderer.hull) // 3], window)
    candidates = np.r_[np.random.default_rng(0).permutation(grid_points)[:10], hull_vertices]

    # Heavily overlapping maps are slow to render, and their attractor is mostly solid except near the hull.
    if np.abs(np.linalg.det(renderer.system.linear)).sum() >= 2:
        return candidates[-1]

    def count_boundary_pixels(center: np.ndarray) -> int:
        return find_boundary(_render_zoom(renderer, window, center, ZOOM_PREVIEW_SIZE))[1:-1, 1:-1].sum()

    return max(candidates, key=count_boundary_pixels)


def _mark_zoom_location(image: Image.Image, window: Window, center: np.ndarray) -> None:
    """Draw the outline of the zoomed window on `image`, and a circle that makes it easy to find."""
    x0, y0, x1, y1 = window
    x = (center[0] - x0) / (x1 - x0) * image.width
    y = (y1 - center[1]) / (y1 - y0) * image.height
    half_width, half_height = np.divide(image.size, 2 * ZOOM_FACTOR)

    canvas = ImageDraw.Draw(image)
    canvas.rectangle((x - half_width, y - half_height, x + half_width, y + half_height), outline=ZOOM_MARKER_COLOR)
    canvas.circle((x, y), 20, outline=ZOOM_MARKER_COLOR, width=3)


def draw_attractor_and_zoom(renderer: Renderer, window: Window, attractor_mask: np.ndarray) -> dict[str, Image.Image]:
    """Draw the attractor, and a detailed part of it enlarged `ZOOM_FACTOR` times.

    Args:
        renderer: The renderer of the system.
        window: The window that `attractor_mask` shows.
        attractor_mask: The result of `renderer.draw` for that window.

    Returns:
        The images under the keys "whole" and "zoom". "zoom" is absent if the renderer is not exact, or if the attractor
        misses the window.
    """
    overview = draw_mask(attractor_mask).convert("RGB")
    center = _select_zoom_center(renderer, window)
    if center is None:
        return {"whole": overview}
    _mark_zoom_location(overview, window, center)
    return {"whole": overview, "zoom": mask_to_image(_render_zoom(renderer, window, center, overview.size))}
