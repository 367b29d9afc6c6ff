"""Systems of affine maps as plain arrays: their compositions, their contraction constant and the chaos game.

The sampling of trained affine models, the constructor and the inverse problem all use this module.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np


class AffineMaps(NamedTuple):
    """The maps `f_j(x) = linear[j] @ x + offset[j]`, each selected with `probabilities[j]`.

    The fields are NumPy arrays, and are not validated. `map_points` and `compose_words` also accept tensors, and keep
    them on their device.

    Attributes:
        linear: Of shape `(map_count, dim, dim)`.
        offset: Of shape `(map_count, dim)`.
        probabilities: Of shape `(map_count,)`.

    >>> cantor = AffineMaps(np.full((2, 1, 1), 1 / 3), np.array([[0], [2 / 3]]), np.array([0.5, 0.5]))
    >>> (9 * cantor.compose_words(2).offset[:, 0]).round().tolist()
    [0.0, 2.0, 6.0, 8.0]
    """

    linear: Any
    offset: Any
    probabilities: Any

    def map_points(self, points: Any) -> Any:
        """Apply every map to every point, from shape `(n, dim)` to `(map_count, n, dim)`."""
        return points @ self.linear.swapaxes(1, 2) + self.offset[:, None]

    def compose_words(self, length: int) -> "AffineMaps":
        """Return the *words* `f_{j₁} ∘ … ∘ f_{j_length}` in lexicographic order, for `length ≥ 1`.

        One step of the result has the same distribution as `length` steps of these maps.
        """
        dim = self.offset.shape[1]
        words = self
        for _ in range(length - 1):
            words = AffineMaps(
                (self.linear[:, None] @ words.linear).reshape(-1, dim, dim),
                self.map_points(words.offset).reshape(-1, dim),
                (self.probabilities[:, None] * words.probabilities).reshape(-1),
            )
        return words

    def change_coordinates(self, matrix: np.ndarray, shift: np.ndarray) -> "AffineMaps":
        """Express the same system in the coordinates `matrix @ x + shift`, for an invertible `matrix`."""
        linear = matrix @ self.linear @ np.linalg.inv(matrix)
        return AffineMaps(linear, self.offset @ matrix.T + shift - linear @ shift, self.probabilities)

    def compute_contraction_constant(self) -> np.ndarray:
        """Compute the contraction constant in `W₂`: `√λ_max(Σ_j p_j A_jᵀ A_j)`, where `A_j = linear[j]`.

        The fields may have leading batch axes, which the result then has too.
        """
        gram = np.einsum("...j,...jik,...jil->...kl", self.probabilities, self.linear, self.linear)
        return np.sqrt(np.linalg.eigvalsh(gram)[..., -1])


def run_chaos_game(maps: AffineMaps, states: np.ndarray, map_indices: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Run `n` chains, and yield their states, of shape `(n, dim)`, after each step.

    Args:
        maps: The system.
        states: The initial states, of shape `(n, dim)`.
        map_indices: For each step, the index of the map that each chain applies, of shape `(n,)`. The caller samples
            them, and so controls which chains or systems share their random numbers.
    """
    for step_indices in map_indices:
        states = np.einsum("nij,nj->ni", maps.linear.take(step_indices, 0), states) + maps.offset.take(step_indices, 0)
        yield states
