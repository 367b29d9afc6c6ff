"""The collage theorem's bound on the Hausdorff distance between an attractor and an image. It is a proof.

Let `K` be the centers of the foreground pixels, `H K` their collage (the union of their images under all maps), `A` the
attractor, and `c < 1` the largest norm of a map. Then `d_H(K, A) ≤ d_H(K, H K) / (1 − c)`.
"""

import math
from dataclasses import dataclass

import numpy as np

from ifsgen.constructor.affine import AffineSystem
from ifsgen.constructor.contraction import compute_collage_factor, explain_missing_collage_factor
from ifsgen.constructor.distances import compute_collage_distance
from ifsgen.masks import compute_foreground_centers, downsample_mask

# If the collage would have more points, one foreground pixel represents each square of pixels.
MAX_COLLAGE_POINTS = 1_000_000
# √2, rounded up so that the result remains an upper bound.
PIXEL_DIAGONAL = 1.4143


@dataclass(frozen=True)
class CollageBound:
    """A proved bound on `d_H(K, A)`, in pixels. `K′` contains one pixel of `K` from each square of `step` pixels.

    Attributes:
        bound: `allowance + factor · distance`, or None if there is no `factor`.
        reason: Why there is no bound.
        distance: `d_H(K′, H K′)`.
        norm: `c`, the largest norm of a map.
        factor: `1 / (1 − c)`, or a smaller factor that is proved from words of several maps.
        step: The side of the squares.
        allowance: An upper bound on `d_H(K, K′)`, which is 0 if `step` is 1.
    """

    bound: float | None
    reason: str | None
    distance: float
    norm: float
    factor: float | None
    step: int
    allowance: float


def compute_image_collage_bound(system: AffineSystem, mask: np.ndarray) -> CollageBound:
    """Bound the Hausdorff distance between the attractor of `system` and the foreground of `mask`.

    Args:
        system: The maps, in pixel coordinates.
        mask: The foreground, as booleans of shape `(height, width)`.
    """
    max_pixel_count = MAX_COLLAGE_POINTS // system.map_count
    step = math.ceil(math.sqrt(np.count_nonzero(mask) / max_pixel_count))
    while np.count_nonzero(downsample_mask(mask, step)) > max_pixel_count:
        step += 1 + step // 4

    distance = compute_collage_distance(system, compute_foreground_centers(mask, step))
    factor = compute_collage_factor(system)
    allowance = (step - 1) * PIXEL_DIAGONAL
    return CollageBound(
        bound=None if factor is None else allowance + factor * distance,
        reason=explain_missing_collage_factor(system) if factor is None else None,
        distance=distance,
        norm=float(system.singular_values.max()),
        factor=factor,
        step=step,
        allowance=allowance,
    )
