"""`AffineSystem`: a named, validated system of affine maps that can be sampled and saved."""

import math
from collections import deque
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from ifsgen.constructor.files import write_system_file
from ifsgen.constructor.validation import (
    MAX_ARRAY_SIZE,
    MAX_DIMENSION,
    MAX_MAGNITUDE,
    MAX_MAP_COUNT,
    to_finite_array,
    validate_number,
    validate_points,
)
from ifsgen.errors import IfsgenError
from ifsgen.systems.affine import AffineMaps, run_chaos_game

MAX_BURN_IN_STEPS = 20_000  # a system that needs more is treated as not contracting
BURN_IN_TOLERANCE = 1e-15  # a chain's dependence on its initial state must decay to float64's resolution
MAX_WORD_TABLE_SIZE = 2**14  # matrix entries in the table of compositions that `sample` draws from
MAX_BATCH_MATRIX_SIZE = 2**18  # matrix entries that one step of `sample` gathers, which bounds its memory


class AffineSystem:
    """The maps `f_j(x) = linear[j] @ x + offset[j]`, each selected with the probability `probabilities[j]`.

    Args:
        linear: The matrices, of shape `(map_count, dimension, dimension)`.
        offset: The translations, of shape `(map_count, dimension)`.
        probabilities: Weights of shape `(map_count,)`, which are divided by their sum. By default they are
            proportional to `|det linear[j]|`.
        name: The name of the system in messages and files. Messages number its maps from 1.
        nice_set: A C₀ to use instead of searching for one: a list of convex polytopes, each given by its vertices,
            of shape `(vertex_count, dimension)`.

    Attributes:
        map_count: The number of maps.
        dimension: The dimension of the space.

    >>> system = AffineSystem(linear=[[[0.5]], [[0.25]]], offset=[[0], [0.75]])
    >>> system.fixed_points().tolist()
    [[0.0], [1.0]]
    >>> system.sample(100, seed=0).shape
    (100, 1)
    """

    def __init__(
        self,
        linear: ArrayLike,
        offset: ArrayLike,
        probabilities: ArrayLike | None = None,
        name: str = "system",
        nice_set: Sequence[ArrayLike] | None = None,
    ) -> None:
        self.name = str(name)
        self.linear = to_finite_array(linear, "linear")
        self.offset = to_finite_array(offset, "offset")
        if self.offset.ndim != 2 or self.linear.shape != (*self.offset.shape, self.offset.shape[1]):
            raise IfsgenError(
                f"linear has shape {self.linear.shape} and offset has shape {self.offset.shape}; "
                "give the shapes (map_count, d, d) and (map_count, d)"
            )
        self.map_count = validate_number("the number of maps", len(self.offset), 1, MAX_MAP_COUNT)
        self.dimension = validate_number("the dimension", self.offset.shape[1], 1, MAX_DIMENSION)

        if probabilities is None:
            probabilities = self._compute_default_weights()
        self.probabilities = self._normalize_weights(probabilities)

        self.nice_set = None
        if nice_set is not None:
            self.nice_set = [validate_points(part, self.dimension, "the vertices of nice_set") for part in nice_set]

    def __repr__(self) -> str:
        return f"AffineSystem({self.name!r}, maps={self.map_count}, dimension={self.dimension})"

    def _compute_default_weights(self) -> np.ndarray:
        """Return weights proportional to `|det linear[j]|`, but at least 1% of the largest."""
        largest_entry = np.abs(self.linear).max() or 1  # dividing by it keeps the determinants finite
        volumes = np.abs(np.linalg.det(self.linear / largest_entry))
        # A singular map has no volume but still generates part of the attractor, such as the fern's stem.
        min_weight = volumes.max() / 100 or 1
        return np.maximum(volumes, min_weight)

    def _normalize_weights(self, probabilities: ArrayLike) -> np.ndarray:
        weights = to_finite_array(probabilities, "probabilities")
        if weights.shape != (self.map_count,):
            raise IfsgenError(
                f"probabilities has shape {weights.shape}; give one value for each of the {self.map_count} maps"
            )
        if weights.min() < 0:
            raise IfsgenError(f"map {weights.argmin() + 1} has probability {weights.min():g}; make it 0 or more")
        if not weights.any():
            raise IfsgenError("every probability is 0; give at least one map a positive probability")

        # Dividing by a sum that is 1 up to rounding would change the last digit on each save and load.
        is_normalized = abs(weights.sum() - 1) < 1e-14
        return weights if is_normalized else weights / weights.sum()

    @property
    def arrays(self) -> AffineMaps:
        """The matrices, offsets and probabilities, without the name and the nice set."""
        return AffineMaps(self.linear, self.offset, self.probabilities)

    @cached_property
    def singular_values(self) -> np.ndarray:
        """The singular values of each matrix in descending order, of shape `(map_count, dimension)`."""
        return np.linalg.svd(self.linear, compute_uv=False)

    @property
    def norms(self) -> np.ndarray:
        """The spectral norm of each matrix, which is the map's Lipschitz constant, of shape `(map_count,)`."""
        return self.singular_values[:, 0]

    @property
    def is_attracting(self) -> np.ndarray:
        """For each map, whether its spectral radius is below 1, so that its iterates converge to one point."""
        return np.abs(np.linalg.eigvals(self.linear)).max(1) < 1 - 1e-12

    def hutchinson(self, points: np.ndarray) -> np.ndarray:
        """Apply the Hutchinson operator `H(K) = ∪ f_j(K)` to points of shape `(n, ..., dimension)`.

        Returns:
            An array of shape `(map_count · n, ..., dimension)`, with the images under the first map first.
        """
        return self.arrays.map_points(points.reshape(-1, self.dimension)).reshape(-1, *points.shape[1:])

    def words(self, k: int) -> AffineMaps:
        """Return all `map_countᵏ` compositions `f_{j₁} ∘ … ∘ f_{j_k}`, in lexicographic order.

        For `k = 0` the result is the identity map. It never shares memory with the system.
        """
        if k == 0:
            return AffineMaps(np.eye(self.dimension)[None], np.zeros((1, self.dimension)), np.ones(1))
        return AffineMaps(*(array.copy() for array in self.arrays)).compose_words(k)

    def fixed_points(self) -> np.ndarray:
        """Return the fixed point of each attracting map, one in each row. They lie on the attractor."""
        is_attracting = self.is_attracting
        matrices = np.eye(self.dimension) - self.linear[is_attracting]
        return np.linalg.solve(matrices, self.offset[is_attracting, :, None])[..., 0]

    @cached_property
    def _burn_in_steps(self) -> int:
        """The number of steps after which random products of the matrices shrink every test vector to about 0."""
        rng = np.random.default_rng(0)
        vector_count = max(16, 1024 // self.dimension)
        vectors = rng.standard_normal((vector_count, self.dimension, 1))
        for step in range(1, MAX_BURN_IN_STEPS):
            vectors = self.linear[rng.choice(self.map_count, vector_count, p=self.probabilities)] @ vectors
            magnitude = np.abs(vectors).max()
            if magnitude < BURN_IN_TOLERANCE:
                return step
            if magnitude > MAX_MAGNITUDE:
                break

        largest_index = int(np.argmax(np.where(self.probabilities > 0, self.norms, 0)))
        raise IfsgenError(
            f"{self.name} does not contract on average within {MAX_BURN_IN_STEPS:,} steps, so it cannot be sampled: "
            f"map {largest_index + 1} has norm {self.norms[largest_index]:.4g}; decrease its norm or its probability"
        )

    def sample(self, n: int, seed: int = 0) -> np.ndarray:
        """Draw `n` independent points from the invariant measure, each the final state of a separate chain.

        Returns:
            An array of shape `(n, dimension)`.

        Raises:
            IfsgenError: If the system does not contract on average.
        """
        validate_number("the number of points", n, 0, MAX_ARRAY_SIZE // self.dimension)
        rng = np.random.default_rng(validate_number("the seed", seed, 0, 2**64))

        # One step with a table of compositions replaces `word_length` steps with the maps.
        max_word_count = MAX_WORD_TABLE_SIZE / self.dimension**2
        word_length = max(1, int(np.log(max_word_count) / np.log(max(self.map_count, 2))))
        step_count = math.ceil(self._burn_in_steps / word_length)
        words = self.words(word_length)
        word_probabilities = words.probabilities / words.probabilities.sum()

        points = np.zeros((n, self.dimension))
        batch_size = max(1, MAX_BATCH_MATRIX_SIZE // self.dimension**2)
        for start in range(0, n, batch_size):
            batch = points[start : start + batch_size]
            word_indices = (_sample_indices(word_probabilities, len(batch), rng) for _ in range(step_count))
            batch[:] = deque(run_chaos_game(words, batch, word_indices), maxlen=1).pop()
        return points

    def save(self, path: str | Path) -> None:
        """Write the system at full precision, as a `.yaml` file or, in 2-D and 3-D, as a Fractint `.ifs` file."""
        write_system_file(Path(path), self.arrays, self.name, self.nice_set)


def _sample_indices(probabilities: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw `count` independent indices. For a long table, shuffling multinomial counts is faster than `rng.choice`."""
    return rng.permutation(np.repeat(np.arange(len(probabilities)), rng.multinomial(count, probabilities)))
