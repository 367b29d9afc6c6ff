"""Find the region of an image that holds the fractal, inside any frame or plot axes.

Rows and columns of one color (*uniform lines*) are trimmed from each side. They are the *margin*, and what remains is
the *content*. A margin line can be background, a straight edge of the fractal itself, or part of a *frame*: a border
line or a colored band around the image. Only the frame is excluded from the region.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from ifsgen.data.fractal_image.background import SAME_COLOR_TOLERANCE, find_background_color
from ifsgen.data.fractal_image.colors import (
    Sides,
    compute_color_distance,
    compute_dynamic_range,
    find_dominant_color,
    get_edge_lines,
    get_edge_pixels,
    subsample_image,
)

# The rows and the columns of a rectangle in an image.
type Window = tuple[slice, slice]

# For each side, the indices in `Sides` of the two sides that it meets.
ADJACENT_SIDES = Sides(top=(2, 3), bottom=(2, 3), left=(0, 1), right=(0, 1))

# The pixels of a uniform line stay within this fraction of the dynamic range from its color, which allows for JPEG.
UNIFORM_LINE_TOLERANCE = 0.25
# The color of a line is the median of about this many of its pixels.
LINE_SAMPLE_COUNT = 64
# The corners of a frame are blurred, so up to this many pixels at each end of a line are ignored.
MAX_CORNER_BLUR = 8
# Next to a fractal's own straight edge, at least this fraction of the line is foreground. Next to a frame, less is.
MIN_EDGE_NEIGHBOR_FRACTION = 0.3
# A whole line must differ from the background by more than this many levels to be visible.
MAX_INVISIBLE_CONTRAST = 4
# A border line is at most this many pixels wide.
MAX_BORDER_WIDTH = 3
# The fractal has a color if at least this fraction of the content's pixels match it.
MIN_CONTENT_COLOR_FRACTION = 0.002
# Compression artifacts extend this many lines into the margin.
INNER_MARGIN_WIDTH = 16

# Ticks, labels, a title and a color bar cover less than this fraction of the area around the axes.
MAX_LABEL_DENSITY = 0.35
# Without a margin, the presumed background may be one color of a carpet, whose holes are denser than any labels.
MAX_LABEL_DENSITY_WITHOUT_MARGIN = 0.15
# An axis spans at least this fraction of its connected component, from which ticks protrude.
MIN_AXIS_LENGTH_FRACTION = 0.7
# At least this fraction of the perimeter of a closed axes box is drawn.
MIN_BOX_PERIMETER_FRACTION = 0.97
# The axes cover a fraction of the image in this range.
MIN_AXES_AREA_FRACTION = 0.2
MAX_AXES_AREA_FRACTION = 0.98
# Connected components are labeled on at most about this many rows and columns, to save memory.
MAX_LABELING_SIDE = 1500


class ImageLayout(NamedTuple):
    """The `window` inside any frame or axes, the background color, and whether the image is a plot with axes."""

    window: Window
    background: np.ndarray
    has_axes: bool


class TrimmedImage(NamedTuple):
    """The window of the content, and the colors of each side's margin lines, ordered from the inside out."""

    content_window: Window
    margin_colors: Sides[np.ndarray]


def detect_layout(pixels: np.ndarray, background: np.ndarray | None) -> ImageLayout:
    """Find the region inside any frame or axes.

    Args:
        pixels: The image, uint8 of shape `(height, width, channels)`.
        background: The background color, or None to detect it.
    """
    tolerance = UNIFORM_LINE_TOLERANCE * compute_dynamic_range(pixels)
    window = (slice(0, pixels.shape[0]), slice(0, pixels.shape[1]))
    trimmed = _trim_uniform_lines(pixels, window, tolerance)
    if trimmed is None:  # solid blocks or stripes, which cannot be distinguished from a frame
        if background is None:
            background = find_dominant_color(get_edge_pixels(pixels))
        return ImageLayout(window, background, has_axes=False)

    has_axes = False
    axes_window = _find_axes(pixels, trimmed, tolerance)
    if axes_window is not None and (trimmed_axes := _trim_inside_axes(pixels, axes_window)) is not None:
        window = axes_window
        trimmed = trimmed_axes
        has_axes = True

    content = pixels[trimmed.content_window]
    if background is None:
        background = find_background_color(content, trimmed.margin_colors)
    frame_widths = _measure_frame_widths(content, trimmed.margin_colors, background)
    return ImageLayout(_shrink_window(window, frame_widths), background, has_axes)


def _shrink_window(window: Window, widths: Sides[int]) -> Window:
    rows, columns = window
    return (
        slice(rows.start + widths.top, rows.stop - widths.bottom),
        slice(columns.start + widths.left, columns.stop - widths.right),
    )


def _compose_windows(outer: Window, inner: Window) -> Window:
    """Return the window that selects `image[outer][inner]`."""
    outer_rows, outer_columns = outer
    rows, columns = inner
    return (
        slice(outer_rows.start + rows.start, outer_rows.start + rows.stop),
        slice(outer_columns.start + columns.start, outer_columns.start + columns.stop),
    )


def _trim_uniform_lines(
    pixels: np.ndarray, window: Window, tolerance: float, corner_blur_depth: float = math.inf
) -> TrimmedImage | None:
    """Trim uniform lines from the sides of `window` in turn, until no side has one.

    Args:
        pixels: The whole image.
        window: The region to trim.
        tolerance: How far the pixels of a uniform line may be from its color.
        corner_blur_depth: The ends of this many outer lines on each side are ignored, as corners are blurred.

    Returns:
        None if nothing remains.
    """
    margins: Sides[list[np.ndarray]] = Sides([], [], [], [])
    content_window = window
    side_index = 0
    unchanged_side_count = 0
    while unchanged_side_count < len(margins):
        content = pixels[content_window]
        if content.size == 0:
            return None

        margin = margins[side_index]
        line = get_edge_lines(content)[side_index]
        color = _find_uniform_color(line, tolerance, ignore_ends=len(margin) < corner_blur_depth)
        if color is None:
            unchanged_side_count += 1
        else:
            margin.append(color)
            content_window = _shrink_window(window, Sides(*map(len, margins)))
            unchanged_side_count = 0
        side_index = (side_index + 1) % len(margins)

    margin_colors = [np.array(margin[::-1], np.uint8).reshape(-1, pixels.shape[2]) for margin in margins]
    return TrimmedImage(content_window, Sides(*margin_colors))


def _find_uniform_color(line: np.ndarray, tolerance: float, ignore_ends: bool) -> np.ndarray | None:
    """Return the color of `line`, or None if it is not uniform."""
    if ignore_ends:
        end_length = min(MAX_CORNER_BLUR, len(line) // 16)
        line = line[end_length : len(line) - end_length]
    color = np.median(line[:: 1 + len(line) // LINE_SAMPLE_COUNT], axis=0).astype(np.uint8)
    return color if np.abs(line.astype(np.int16) - color).max() <= tolerance else None


def _trim_inside_axes(pixels: np.ndarray, axes_window: Window) -> TrimmedImage | None:
    tolerance = UNIFORM_LINE_TOLERANCE * compute_dynamic_range(pixels[axes_window])
    trimmed = _trim_uniform_lines(pixels, axes_window, tolerance)
    if trimmed is None:  # a curve from corner to corner was mistaken for blurred corners
        trimmed = _trim_uniform_lines(pixels, axes_window, tolerance, corner_blur_depth=2 * MAX_BORDER_WIDTH)
    return trimmed


def _measure_frame_widths(content: np.ndarray, margin_colors: Sides[np.ndarray], background: np.ndarray) -> Sides[int]:
    """Count the margin lines on each side that are frame, and not background or the fractal's own straight edge.

    From the inside out, a margin has the fractal's edge, then background, then the frame. Each part may be absent.
    """
    tolerance = SAME_COLOR_TOLERANCE * compute_dynamic_range(content)
    subsample = subsample_image(content)

    def is_content_color(color: np.ndarray) -> bool:
        color_tolerance = min(tolerance, compute_color_distance(color[None], background)[0] / 2)
        matching_fraction = (compute_color_distance(subsample, color) <= color_tolerance).mean()
        return bool(matching_fraction >= MIN_CONTENT_COLOR_FRACTION)

    def is_dense(edge: np.ndarray) -> bool:
        return bool((compute_color_distance(edge, background) > tolerance).mean() >= MIN_EDGE_NEIGHBOR_FRACTION)

    def measure_side(colors: np.ndarray, is_drawn: np.ndarray, is_opposite_drawn: np.ndarray, edge: np.ndarray) -> int:
        kept_count = 0
        if is_dense(edge) or not is_opposite_drawn[:1].any():
            while kept_count < len(colors) and is_drawn[kept_count] and is_content_color(colors[kept_count]):
                kept_count += 1
        while kept_count < len(colors) and not is_drawn[kept_count]:
            kept_count += 1

        # A wide bar of the fractal's color on one side only is content, like the first stage in a Cantor set diagram.
        width = len(colors) - kept_count
        is_content_bar = (
            width > MAX_BORDER_WIDTH and not is_opposite_drawn.any() and is_content_color(colors[kept_count])
        )
        return 0 if is_content_bar else width

    drawn_lines = Sides(*(_find_drawn_lines(colors, background, tolerance) for colors in margin_colors))
    edges = get_edge_lines(content)
    widths = Sides(*map(measure_side, margin_colors, drawn_lines, drawn_lines.swap_opposites(), edges))

    def has_frame_of_color(side_index: int, color: np.ndarray) -> bool:
        frame_colors = margin_colors[side_index][::-1][: widths[side_index]]
        return bool((compute_color_distance(frame_colors, color) <= tolerance).any())

    def complete_frame(side_index: int) -> int:
        """Add a line that joins the frames of both adjacent sides. A crop can have removed the line opposite to it."""
        colors = margin_colors[side_index]
        is_kept_line = widths[side_index] == 0 and drawn_lines[side_index][:1].any()
        if not is_kept_line or len(colors) > MAX_BORDER_WIDTH or is_dense(edges[side_index]):
            return widths[side_index]
        joins_frames = all(has_frame_of_color(index, colors[0]) for index in ADJACENT_SIDES[side_index])
        return len(colors) if joins_frames else 0

    return Sides(*map(complete_frame, range(len(widths))))


def _find_drawn_lines(colors: np.ndarray, background: np.ndarray, tolerance: float) -> np.ndarray:
    """Mark the margin lines of one side that are not background.

    Faint lines near the content are compression artifacts, unless the outermost line is not background either.
    """
    contrasts = compute_color_distance(colors, background)
    is_drawn = contrasts > MAX_INVISIBLE_CONTRAST
    if not is_drawn[-1:].any():
        is_drawn[:INNER_MARGIN_WIDTH] = contrasts[:INNER_MARGIN_WIDTH] > max(tolerance, MAX_INVISIBLE_CONTRAST)
    return is_drawn


def _find_axes(pixels: np.ndarray, trimmed: TrimmedImage, tolerance: float) -> Window | None:
    """Return the window of a plot's axes, or None if the image is not a plot."""
    content = pixels[trimmed.content_window]
    content_edge_color = find_dominant_color(get_edge_pixels(content))
    image_edge_color = find_dominant_color(get_edge_pixels(pixels))

    # Without a title, the axes make up half of the content's edge, whose dominant color is then not the background.
    for figure_color, requires_margin in [(content_edge_color, False), (image_edge_color, True)]:
        has_margin = all(
            (compute_color_distance(colors[:INNER_MARGIN_WIDTH], figure_color) <= tolerance).any()
            for colors in trimmed.margin_colors
        )
        if requires_margin and not has_margin:
            continue
        window = _find_axes_rectangle(
            compute_color_distance(content, figure_color) > tolerance,
            MAX_LABEL_DENSITY if has_margin else MAX_LABEL_DENSITY_WITHOUT_MARGIN,
        )
        if window is not None:
            return _compose_windows(trimmed.content_window, window)
    return _find_shaded_axes(pixels, image_edge_color, tolerance)


def _find_shaded_axes(pixels: np.ndarray, figure_color: np.ndarray, tolerance: float) -> Window | None:
    """Find axes that are a pale panel, as in ggplot and seaborn."""
    contrast = compute_color_distance(pixels, figure_color)
    # Grid lines of the figure's own color can cut through the panel. Closing fills them in.
    closing_size = 3 + 2 * (len(pixels) // 600)
    mask = ndimage.grey_closing(contrast > 2 * MAX_INVISIBLE_CONTRAST, closing_size)
    window = _find_axes_rectangle(mask, MAX_LABEL_DENSITY)
    if window is None or np.quantile(get_edge_pixels(contrast[window]), 0.9) > tolerance:
        return None

    contrast[window] = 0
    has_labels = contrast.max() > tolerance  # otherwise the rectangle is only a pale border
    return window if has_labels else None


def _find_axes_rectangle(mask: np.ndarray, max_label_density: float) -> Window | None:
    """Find a large rectangle of `mask`, outside which less than the fraction `max_label_density` is true."""
    if not mask.any():
        return None
    component_window = _find_widest_component(mask)
    component = mask[component_window]
    row_fractions = component.mean(1)
    column_fractions = component.mean(0)
    if min(row_fractions.max(), column_fractions.max()) < MIN_AXIS_LENGTH_FRACTION:
        return None

    height, width = component.shape
    axis_rows = np.flatnonzero(row_fractions >= 0.9 * row_fractions.max())
    axis_columns = np.flatnonzero(column_fractions >= 0.9 * column_fractions.max())
    has_only_left_and_bottom_axes = axis_rows[0] > 0.9 * height and axis_columns[-1] < 0.1 * width
    if has_only_left_and_bottom_axes:
        window = _compose_windows(component_window, (slice(0, axis_rows[0] - 1), slice(axis_columns[-1] + 2, width)))
        has_valid_edges = mask[window].size > 0 and all(line.mean() < 0.1 for line in get_edge_lines(mask[window]))
    else:
        box = (slice(axis_rows[0], axis_rows[-1] + 1), slice(axis_columns[0], axis_columns[-1] + 1))
        window = _compose_windows(component_window, box)
        has_valid_edges = get_edge_pixels(mask[window]).mean() >= MIN_BOX_PERIMETER_FRACTION

    area = mask[window].size
    has_valid_area = MIN_AXES_AREA_FRACTION <= area / mask.size <= MAX_AXES_AREA_FRACTION
    label_pixel_count = np.count_nonzero(mask) - np.count_nonzero(mask[window])
    has_sparse_labels = label_pixel_count < max_label_density * (mask.size - area)
    return window if has_valid_edges and has_valid_area and has_sparse_labels else None


def _find_widest_component(mask: np.ndarray) -> Window:
    """Return the largest bounding box of any connected component. A large mask is downsampled first."""
    stride = math.ceil(math.sqrt(mask.size) / MAX_LABELING_SIDE)
    downsampled_mask = mask
    for axis in (0, 1):
        downsampled_mask = np.logical_or.reduceat(downsampled_mask, np.arange(0, mask.shape[axis], stride), axis)

    components, _ = ndimage.label(downsampled_mask, np.ones((3, 3)))
    rows, columns = max(ndimage.find_objects(components), key=lambda window: downsampled_mask[window].size)
    return slice(rows.start * stride, rows.stop * stride), slice(columns.start * stride, columns.stop * stride)
