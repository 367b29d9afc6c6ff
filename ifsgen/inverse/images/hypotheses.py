"""Hypotheses about how an image was drawn from an attractor, each with the preprocessing that undoes it."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from ifsgen.inverse.images.canvas import MAX_SEARCH_SIDE, MIN_SIDE, Canvas, choose_cell_size, find_cropped_sides
from ifsgen.masks import estimate_dot_spacing

NO_DOWNSAMPLING = (1, 1)
# Factors along x and y. Unequal ones undo a stretch. Equal ones suit a drawing whose recursion stopped after a few
# levels, which is self-similar only at coarse scales.
DOWNSAMPLING_FACTORS = ((2, 1), (2, 2), (1, 2), (4, 2), (4, 4))
MAX_REFINEMENT_SIDE = 1400  # in cells; the final fit costs less per cell than the search


class ImageHypothesis(NamedTuple):
    """The foreground of an image, with assumptions about how it was drawn. The defaults take it as an exact drawing.

    Attributes:
        pixels: The integer coordinates `(x, y)` of the foreground pixels, of shape `(pixel_count, 2)`.
        dot_spacing: See `estimate_dot_spacing`.
        is_thinned: Whether `pixels` is the centerline of a thick stroke instead of the original foreground.
        is_cropped: Whether the attractor may continue beyond the sides that `find_cropped_sides` returns.
        is_undersampled: Whether the smallest holes come from plotting too few points. They are then closed even if
            `dot_spacing` is 1, which means that the foreground has no isolated dots.
        downsampling: Additional factors on the cell size along x and y.
    """

    pixels: np.ndarray
    dot_spacing: float
    is_thinned: bool = False
    is_cropped: bool = False
    is_undersampled: bool = False
    downsampling: tuple[int, int] = NO_DOWNSAMPLING

    @classmethod
    def from_foreground(cls, foreground: np.ndarray, is_thinned: bool = False) -> Self:
        """Build the hypothesis that the mask `foreground`, indexed `[x, y]`, shows the attractor as it is."""
        return cls(np.argwhere(foreground), estimate_dot_spacing(foreground), is_thinned)

    def create_search_canvas(self) -> Canvas:
        """Return the canvas on which maps are searched for, with the gaps of sparse plotting closed."""
        cell_size = self._choose_search_cell_size()
        has_gaps = self.is_undersampled or self.dot_spacing > max(1, cell_size.min() / 2)
        return Canvas(self.pixels, cell_size, self.is_cropped, close_gaps=has_gaps)

    def create_refinement_canvas(self) -> Canvas:
        """Return the canvas for the final fit: as fine as possible, unless the image is only right at coarse scales."""
        if min(self.downsampling) > 1:
            return Canvas(self.pixels, self._choose_search_cell_size(), self.is_cropped)
        cell_size = choose_cell_size(self.pixels, dot_spacing=1, max_side=MAX_REFINEMENT_SIDE)
        return Canvas(self.pixels, cell_size, self.is_cropped)

    def _choose_search_cell_size(self) -> np.ndarray:
        return np.multiply(self.downsampling, choose_cell_size(self.pixels, self.dot_spacing, MAX_SEARCH_SIDE))


def generate_alternative_hypotheses(
    exact: ImageHypothesis, thinned: ImageHypothesis | None
) -> Iterator[ImageHypothesis]:
    """Yield the plausible alternatives to the hypothesis of an `exact` drawing, in the order in which to try them.

    Args:
        exact: The hypothesis for the original foreground.
        thinned: The hypothesis for its centerline, or None if it has no thick stroke.
    """
    if find_cropped_sides(exact.pixels):
        yield exact._replace(is_cropped=True)
    if thinned is not None:
        yield thinned
    if exact.dot_spacing == 1:  # with a larger spacing, `exact` already accounts for sparse plotting
        yield exact._replace(is_undersampled=True)

    extents_in_cells = np.ptp(exact.pixels, axis=0) / choose_cell_size(exact.pixels, exact.dot_spacing, MAX_SEARCH_SIDE)
    for factors in DOWNSAMPLING_FACTORS:
        if (extents_in_cells / factors).max() < MIN_SIDE:
            continue
        # Stretching an image also thickens its lines, so prefer the centerline for a stretch, unless it is dotted.
        is_stretch = factors[0] != factors[1]
        base = thinned if is_stretch and thinned is not None and thinned.dot_spacing == 1 else exact
        yield base._replace(downsampling=factors, is_undersampled=True)
