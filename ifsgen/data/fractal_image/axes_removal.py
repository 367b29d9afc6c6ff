"""Erase what a plot's axes draw inside their box: grid lines, and ticks that point inward."""

import numpy as np
from scipy import ndimage

# The contrast that a row has along its whole length is this quantile of about `ROW_SAMPLE_COUNT` of its pixels.
BASELINE_QUANTILE = 0.03
ROW_SAMPLE_COUNT = 200
# A grid line has less than this fraction of the foreground's contrast.
MAX_GRID_CONTRAST_RATIO = 0.7
# A tick fills more than this fraction of its bounding box.
MIN_TICK_FILL_FRACTION = 0.7
# Fewer bars on one side are taken to be part of the fractal.
MIN_TICK_COUNT = 3


def erase_grid_lines(contrast: np.ndarray) -> None:
    """Erase grid lines from `contrast` in place. They are thin, span the axes and are fainter than the fractal."""
    foreground_contrast = contrast.max()
    # Both baselines are measured first, since erasing the rows would interrupt the columns.
    row_baselines = _compute_row_baselines(contrast)
    column_baselines = _compute_row_baselines(contrast.T)
    _erase_grid_rows(contrast, row_baselines, foreground_contrast)
    _erase_grid_rows(contrast.T, column_baselines, foreground_contrast)


def erase_ticks(mask: np.ndarray) -> None:
    """Erase the ticks on all four sides of the foreground `mask` in place."""
    for view in (mask, mask[::-1], mask.T, mask.T[::-1]):
        _erase_top_ticks(view)


def _compute_max_line_width(image: np.ndarray) -> int:
    """Return the largest width, in pixels, of a grid line or a tick in axes of this size."""
    return max(4, max(image.shape) // 150)


def _compute_row_baselines(contrast: np.ndarray) -> np.ndarray:
    stride = 1 + contrast.shape[1] // ROW_SAMPLE_COUNT
    return np.quantile(contrast[:, ::stride], BASELINE_QUANTILE, axis=1)


def _erase_grid_rows(contrast: np.ndarray, baselines: np.ndarray, foreground_contrast: float) -> None:
    is_grid_row = (baselines > 0) & (baselines < MAX_GRID_CONTRAST_RATIO * foreground_contrast)
    grid_lines, _ = ndimage.label(is_grid_row)
    for (rows,) in ndimage.find_objects(grid_lines):
        if rows.stop - rows.start > _compute_max_line_width(contrast):
            continue
        # The line may hide the fractal, which is assumed to continue under it wherever it is on both sides.
        adjacent_rows = [row for row in (rows.start - 1, rows.stop) if 0 <= row < len(contrast)]
        hidden_contrast = contrast[adjacent_rows].min(0)
        is_foreground = contrast[rows] > (baselines[rows].max() + foreground_contrast) / 2
        contrast[rows] = np.where(is_foreground, contrast[rows], hidden_contrast)


def _erase_top_ticks(mask: np.ndarray) -> None:
    """Erase the short, narrow bars that start in the top row and touch nothing else."""
    max_width = _compute_max_line_width(mask)
    band = mask[: 4 * max_width]

    def is_tick(rows: slice, columns: slice) -> bool:
        is_short = rows.start == 0 and rows.stop < len(band)
        is_narrow = columns.stop - columns.start <= min(max_width, (rows.stop - 1) // 2)
        return is_short and is_narrow and band[rows, columns].mean() > MIN_TICK_FILL_FRACTION

    components, _ = ndimage.label(band, np.ones((3, 3)))
    ticks = [window for window in ndimage.find_objects(components) if is_tick(*window)]
    if len(ticks) >= MIN_TICK_COUNT:
        for window in ticks:
            band[window] = False
