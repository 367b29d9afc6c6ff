"""The feasible set of the searches: the systems that contract at least as fast as a target."""

import numpy as np

from ifsgen.config import validate_range
from ifsgen.inverse.packing import FloatArray, pack_maps, unpack_maps
from ifsgen.systems.affine import AffineMaps

DEFAULT_TARGET = 0.9
MIN_TARGET = 0.001
MAX_TARGET = 0.9999
# The constant stays below the target by this much, or by 1% of a small target, to survive rounding to float32.
MAX_ROUNDING_MARGIN = 0.001
# The identity has zero collage error on any data, so every map's norm must stay away from 1. Its limit is the larger of
# BASE_MAX_NORM and 1 − NORM_MARGIN_RATIO × (1 − target). That exceeds the target, which limits an average over maps.
BASE_MAX_NORM = 0.97
NORM_MARGIN_RATIO = 0.3
MIN_PROBABILITY = 1e-3  # descent changes probabilities by factors, so a probability of 0 could never recover
MAX_WORD_LENGTH = 5  # a *word* is a composition of maps; even two maps have MAX_MAP_COUNT = 2⁵ words of this length
# The exponents t of the reweighting `p_j ∝ p_j exp(−t ‖A_j‖²)`, weakest first.
REWEIGHTING_EXPONENTS = np.linspace(0, 6, 61)


class ContractionConstraints:
    """Upper limits on a system's W₂ contraction constant and on the spectral norm of each of its maps.

    The contraction constant is `√λ_max(Σ p_j A_jᵀ A_j)`.

    Args:
        target: The largest contraction constant that a result may have.
    """

    def __init__(self, target: float) -> None:
        validate_range("the contraction target", target, MIN_TARGET, MAX_TARGET)
        self.max_constant = target - min(MAX_ROUNDING_MARGIN, target / 100)
        self.max_norm = max(BASE_MAX_NORM, 1 - NORM_MARGIN_RATIO * (1 - target))

    def project(self, systems: FloatArray) -> FloatArray:
        """Return a feasible version of a batch of packed systems, which is not modified.

        Probabilities are floored and normalized, singular values are clipped to `max_norm`, and the linear parts of
        each system whose constant still exceeds `max_constant` are scaled down together.
        """
        systems = systems.copy()
        linear, _, probabilities = unpack_maps(systems)
        np.maximum(probabilities, MIN_PROBABILITY, out=probabilities)
        probabilities /= probabilities.sum(-1, keepdims=True)

        # The Frobenius norm bounds the spectral norm, so most maps and systems need no decomposition.
        squared_frobenius_norms = np.einsum("bjik,bjik->bj", linear, linear)
        may_exceed_norm = squared_frobenius_norms > self.max_norm**2
        if may_exceed_norm.any():
            left, singular_values, right = np.linalg.svd(linear[may_exceed_norm])
            linear[may_exceed_norm] = left * np.minimum(singular_values, self.max_norm)[:, None] @ right

        may_exceed_constant = (probabilities * squared_frobenius_norms).sum(-1) > self.max_constant**2
        if may_exceed_constant.any():
            constants = unpack_maps(systems[may_exceed_constant]).compute_contraction_constant()
            factors = self.max_constant / np.maximum(constants, self.max_constant)
            linear[may_exceed_constant] *= factors[:, None, None, None]
        return systems

    def project_one(self, system: FloatArray) -> FloatArray:
        """Apply `project` to a single packed system."""
        return self.project(system[None])[0]

    def enforce_on_maps(self, maps: AffineMaps, max_map_count: int) -> AffineMaps:
        """Return a system whose constant is at most `max_constant`, with the same attractor set as `maps` if possible.

        Three remedies are tried in turn. The first two change the invariant measure, but not its support.

        1. Lower the probabilities of the maps with large norms.
        2. Do the same with the words (compositions) of length 2, 3, …, while there are at most `max_map_count`.
        3. Scale the maps down with `project`.
        """
        for word_length in range(1, MAX_WORD_LENGTH + 1):
            if len(maps.offset) ** word_length > max_map_count:
                break
            words = maps.compose_words(word_length)
            squared_norms = np.linalg.norm(words.linear, 2, axis=(1, 2)) ** 2
            for exponent in REWEIGHTING_EXPONENTS:
                weights = words.probabilities * np.exp(-exponent * squared_norms)
                reweighted = words._replace(probabilities=weights / weights.sum())
                if reweighted.compute_contraction_constant() <= self.max_constant:
                    return reweighted
        return unpack_maps(self.project_one(pack_maps(maps)))
