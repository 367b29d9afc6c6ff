"""The factor `1 / (1 − c)` of the collage theorem, generalized to systems in which a map has a norm of 1 or more."""

import numpy as np

from ifsgen.constructor.affine import AffineSystem
from ifsgen.systems.certificate import ROUNDING_MARGIN

SUFFICIENT_FACTOR = 20  # the factor for c = 0.95; one this small is not improved further
MAX_WORD_LENGTH = 200  # bounds the time of the search
MAX_MATRIX_ENTRIES = 2**16  # over all words; bounds the memory of the search
MAX_WORD_NORM = 1e4  # a word with a larger norm cannot lead to a useful factor
EXTENSION_RATIO = 0.9  # each round extends the words whose factor is at least this fraction of the largest


def compute_collage_factor(system: AffineSystem) -> float | None:
    """Return a proved `F` with `d_H(K, attractor) ≤ F · d_H(K, H K)` for every compact K, or None if none is found.

    The maps `j₁ … j_k` amplify an error by at most the norm of their product, so `F` may be any upper bound on the
    sum of those norms along an infinite sequence of maps. Let every sequence start with a word `w` of a set in which
    all `‖w‖ < 1`. Then `max_w S(w) / (1 − ‖w‖)` is such a bound, where `S(w)` sums the norms of the proper prefixes
    of `w`, including the empty one. For words of one map this is `1 / (1 − c)`. Longer words give a smaller factor
    where a map has a large norm only because the coordinates are stretched.

    >>> round(compute_collage_factor(AffineSystem([[[0.5]]], [[0]])), 6)
    2.0
    >>> round(compute_collage_factor(AffineSystem([[[0, 2], [0.25, 0]]], [[0, 0]])), 6)  # (1 + 2) / (1 − 1/2)
    6.0
    """
    if not system.is_attracting.all():
        return None

    matrices = system.linear
    norms = system.norms * (1 + ROUNDING_MARGIN)
    prefix_sums = np.ones(system.map_count)
    best_factor = np.inf
    for _ in range(MAX_WORD_LENGTH):
        factors = np.divide(prefix_sums, 1 - norms, out=np.full_like(prefix_sums, np.inf), where=norms < 1)
        best_factor = min(best_factor, factors.max())
        if best_factor <= SUFFICIENT_FACTOR * (1 + 1e-6):
            break

        is_extended = factors >= EXTENSION_RATIO * factors.max()
        entry_count = matrices.size + matrices[is_extended].size * system.map_count
        if entry_count > MAX_MATRIX_ENTRIES or norms.max() > MAX_WORD_NORM:
            break

        # Replace each selected word by its extensions with every map.
        new_matrices = (matrices[is_extended, None] @ system.linear).reshape(-1, *matrices.shape[1:])
        new_prefix_sums = np.repeat((prefix_sums + norms)[is_extended], system.map_count)
        new_norms = np.linalg.norm(new_matrices, 2, axis=(1, 2)) * (1 + ROUNDING_MARGIN)
        matrices = np.r_[matrices[~is_extended], new_matrices]
        prefix_sums = np.r_[prefix_sums[~is_extended], new_prefix_sums]
        norms = np.r_[norms[~is_extended], new_norms]
    return float(best_factor) if best_factor < np.inf else None


def explain_missing_collage_factor(system: AffineSystem) -> str:
    """Return a clause that says why `compute_collage_factor(system)` is None."""
    is_attracting = system.is_attracting
    if is_attracting.all():
        map_index = system.norms.argmax()
        cause = "no set of longer words was found in which every word contracts"
    else:
        map_index = is_attracting.argmin()
        cause = "its iterates do not contract"
    return f"map {map_index + 1} has norm {system.norms[map_index]:.4g}, and {cause}"
