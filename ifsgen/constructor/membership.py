"""Membership of C_k and the addresses of points, computed by applying the inverse maps directly, without a network."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ifsgen.constructor.affine import AffineSystem
from ifsgen.constructor.build import estimate_rounding_errors, require_supported_level
from ifsgen.constructor.catalog import SystemLike, resolve
from ifsgen.constructor.invariant_polytopes import require_invertible_maps
from ifsgen.constructor.nice_sets import base_set
from ifsgen.constructor.polytope import Polytope, compute_diameter, compute_union_depth
from ifsgen.constructor.validation import validate_points
from ifsgen.errors import IfsgenError

MAX_EXTRA_VISITS = 20_000_000  # preimages beyond one path per point and pass; bounds the time for overlapping cells
BATCH_SIZE = 4096  # points whose preimages are held in memory at once
NO_MAP = -1  # pads a word that is shorter than k


def _compute_preimages(
    system: AffineSystem, parts: list[Polytope], points: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `f_j⁻¹ x`, of shape `(map_count, point_count, dimension)`, and the depth of each of them in C₀."""
    preimages = (points - system.offset[:, None]) @ np.linalg.inv(system.linear).swapaxes(1, 2)
    return preimages, compute_union_depth(parts, preimages)


def iter_address_digits(
    system: AffineSystem, parts: list[Polytope], points: np.ndarray, k: int
) -> Iterator[np.ndarray]:
    """Yield, for each of `k` levels, the index of the map whose cell contains each point.

    Args:
        system: Invertible maps.
        parts: The polytopes of a nice set C₀.
        points: An array of shape `(point_count, dimension)`. The digits of a point outside C_k are meaningless.
        k: The number of levels.
    """
    points = points.copy()
    for _ in range(k):
        digits = np.empty(len(points), int)
        for start in range(0, len(points), BATCH_SIZE):
            batch = slice(start, start + BATCH_SIZE)
            preimages, depths = _compute_preimages(system, parts, points[batch])
            digits[batch] = depths.argmax(0)
            points[batch] = preimages[digits[batch], np.arange(preimages.shape[1])]
        yield digits


class _SearchBatch(NamedTuple):
    """Nodes of one level of the search tree, one in each row. A node is a point and a word whose cell contains it."""

    point_indices: np.ndarray
    words: np.ndarray  # of shape (node_count, level)
    preimages: np.ndarray  # of the points under their words
    is_greedy: bool  # whether only the deepest preimage of each node is followed

    def select(self, rows: np.ndarray | slice) -> "_SearchBatch":
        return _SearchBatch(self.point_indices[rows], self.words[rows], self.preimages[rows], self.is_greedy)

    def expand(self, system: AffineSystem, parts: list[Polytope], tolerance: float) -> "_SearchBatch":
        """Return the children of the nodes whose preimages lie in C₀, to within `tolerance`."""
        preimages, depths = _compute_preimages(system, parts, self.preimages)
        min_depth = np.maximum(-tolerance, depths.max(0)) if self.is_greedy else -tolerance
        map_indices, rows = np.nonzero(depths >= min_depth)
        words = np.c_[self.words[rows], map_indices.astype(np.int16)]
        return _SearchBatch(self.point_indices[rows], words, preimages[map_indices, rows], self.is_greedy)


def _find_longest_words(system: AffineSystem, parts: list[Polytope], points: np.ndarray, k: int) -> np.ndarray:
    """Find for each point a longest word of at most `k` maps whose cell contains it, by depth-first search.

    Returns:
        Map indices of shape `(point_count, k)`, padded with `NO_MAP`.
    """
    rounding_errors = estimate_rounding_errors(system, parts)
    require_supported_level(system, k, max_k=len(rounding_errors))
    tolerances = rounding_errors * compute_diameter(parts) / system.singular_values.min()

    longest_words = np.full((len(points), k), NO_MAP, np.int16)
    remaining_visits = MAX_EXTRA_VISITS + 2 * k * len(points) * system.map_count
    # The greedy pass is on top of the stack. It completes most words, so the exhaustive pass has few points left.
    exhaustive_root = _SearchBatch(np.arange(len(points)), longest_words[:, :0], points, is_greedy=False)
    stack = [exhaustive_root, exhaustive_root._replace(is_greedy=True)]
    while stack:
        batch = stack.pop()
        batch = batch.select(longest_words[batch.point_indices, -1] == NO_MAP)
        node_count, level = batch.words.shape
        if node_count > BATCH_SIZE:
            stack.append(batch.select(slice(node_count // 2, None)))
            stack.append(batch.select(slice(node_count // 2)))
            continue

        remaining_visits -= node_count * system.map_count
        if remaining_visits < 0:
            raise IfsgenError(f"the cells of {system.name} overlap too much to search; decrease k or test fewer points")
        children = batch.expand(system, parts, tolerances[level])

        # Record the first child of each point that has no word of this length yet.
        longer_rows = np.flatnonzero(longest_words[children.point_indices, level] == NO_MAP)
        point_indices, first_occurrences = np.unique(children.point_indices[longer_rows], return_index=True)
        longest_words[point_indices, : level + 1] = children.words[longer_rows[first_occurrences]]
        if level + 1 < k and len(children.words):
            stack.append(children)
    return longest_words


def contains(system: SystemLike, points: ArrayLike, k: int) -> np.ndarray:
    """Test whether each point lies in C_k, by a search over the inverse maps that prunes branches leaving C₀.

    Args:
        system: An `AffineSystem`, or a name or path that `resolve` accepts. C₀ is `base_set(system)`, and its cells
            may overlap.
        points: An array of shape `(point_count, dimension)`.
        k: The level.

    Returns:
        Booleans of shape `(point_count,)`.

    >>> contains("cantor", [0.25, 0.5], k=8).tolist()
    [True, False]
    """
    system = resolve(system)
    points = validate_points(points, system.dimension)
    require_invertible_maps(system)
    return _find_longest_words(system, base_set(system), points, k)[:, -1] != NO_MAP


def lift_points(lifted: SystemLike, points: ArrayLike, k: int) -> np.ndarray:
    """Extend each point `x` to the pair `(x, t)` that the φ_k of a lifted system tests.

    The search of `contains` finds a cell that contains `x`, at the deepest possible level up to `k`, and `t` is the
    midpoint of that cell's range of heights. So the network accepts the pair if it accepts `(x, t)` for any `t`.

    Args:
        lifted: The result of `lift`, or the path of a YAML file that it was saved to.
        points: An array of shape `(point_count, dimension)`, in the space of the original system.
        k: The level.

    Returns:
        An array of shape `(point_count, dimension + 1)`.

    >>> from ifsgen.constructor import indicator, lift
    >>> lifted = lift("dragon")
    >>> (indicator(lifted, k=6)(lift_points(lifted, [[0, 0], [2, 2]], k=6)) >= 0).tolist()
    [True, False]
    """
    lifted = resolve(lifted)
    if lifted.nice_set is None or lifted.dimension < 2 or lifted.linear[:, -1, :-1].any():
        raise IfsgenError(f"{lifted.name} is not a lifted system; give the result of lift(system)")
    system = AffineSystem(lifted.linear[:, :-1, :-1], lifted.offset[:, :-1], name=lifted.name)
    points = validate_points(points, system.dimension)
    require_invertible_maps(system)
    parts = [Polytope.hull(prism[:, :-1]) for prism in lifted.nice_set]
    words = _find_longest_words(system, parts, points, k)

    # Apply each word, innermost map first, to the middle height of C₀.
    heights = np.full(len(points), lifted.nice_set[0][:, -1].mean())
    for map_indices in words.T[::-1]:
        mapped_heights = lifted.linear[map_indices, -1, -1] * heights + lifted.offset[map_indices, -1]
        heights = np.where(map_indices == NO_MAP, heights, mapped_heights)
    return np.c_[points, heights]
