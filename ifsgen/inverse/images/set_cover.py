"""A randomized greedy solver for a weighted partial set cover, with the sets stored as bitsets of `uint64` words."""

from typing import NamedTuple

import numpy as np

RESTART_COUNT = 40
EMPTY_RESTART_PERIOD = 8  # one restart in this many keeps nothing of the best selection
MEAN_DROPPED_COUNT = 1.5  # the other restarts drop about this many of its sets
NET_GAIN_RESTART_PERIOD = 3  # one restart in this many ranks by gain − cost, and the others by gain / cost
# The greedy phase may exceed the limit by this many sets, because later sets can make earlier ones redundant.
MAX_SURPLUS_COUNT = 2


class SetCoverProblem(NamedTuple):
    """Select compatible sets so as to maximize the weight of the covered elements minus the cost of the sets.

    The elements come in groups of equal weight. A *selection* is a list of indices of sets.

    Attributes:
        bitsets: The elements of each set, of shape `(set_count, group_count, word_count)`.
        group_weights: The weight of one element of each group, of shape `(group_count,)`.
        costs: Shape `(set_count,)`.
        is_compatible: Whether two sets may be selected together, of shape `(set_count, set_count)`. The diagonal must
            be false.
        max_count: The largest size of a selection.
    """

    bitsets: np.ndarray
    group_weights: np.ndarray
    costs: np.ndarray
    is_compatible: np.ndarray
    max_count: int

    def compute_value(self, selection: list[int]) -> float:
        """Return the objective: the weight of the union of the selected sets, minus their costs."""
        union = np.bitwise_or.reduce(self.bitsets[selection])
        return float(self._compute_weights(union) - self.costs[selection].sum())

    def improve_selection(self, selection: list[int], rng: np.random.Generator) -> list[int]:
        """Return the best of `selection` and of `RESTART_COUNT` greedy completions of random parts of the best so far.

        Every second restart also starts with one random set, which the greedy rule might never pick.
        """
        best_value = self.compute_value(selection)
        for restart in range(RESTART_COUNT):
            kept = []
            if restart % EMPTY_RESTART_PERIOD != 0:
                kept = [index for index in selection if rng.random() > MEAN_DROPPED_COUNT / len(selection)]
            forced = rng.integers(len(self.costs), size=restart % 2).tolist()
            initial = forced + [index for index in kept if self.is_compatible[index, forced].all()]

            trial = self.complete_greedily(initial, rank_by_ratio=restart % NET_GAIN_RESTART_PERIOD != 0)
            value = self.compute_value(trial)
            if value > best_value + 1e-6:
                selection = trial
                best_value = value
        return selection

    def complete_greedily(self, initial: list[int], rank_by_ratio: bool) -> list[int]:
        """Add the best set while any gains more than it costs, then remove the sets that have stopped doing so."""
        selection = list(initial)
        available = np.flatnonzero(self.is_compatible[selection].all(0))
        union = np.bitwise_or.reduce(self.bitsets[selection])
        while len(available) > 0 and len(selection) < self.max_count + MAX_SURPLUS_COUNT:
            gains = self._compute_weights(self.bitsets[available] & ~union)
            costs = self.costs[available]
            is_profitable = gains > costs
            if not is_profitable.any():
                break
            best = available[np.argmax(gains / costs if rank_by_ratio else gains - costs)]
            selection.append(int(best))
            union = union | self.bitsets[best]
            # Gains only fall as the union grows, so an unprofitable set need not be considered again.
            available = available[is_profitable & self.is_compatible[best, available]]

        while selection:
            bitsets = self.bitsets[selection]
            covered_twice = np.bitwise_or.reduce(np.bitwise_or.accumulate(bitsets)[:-1] & bitsets[1:])
            net_gains = self._compute_weights(bitsets & ~covered_twice) - self.costs[selection]
            if net_gains.min() > 0 and len(selection) <= self.max_count:
                break
            del selection[net_gains.argmin()]
        return selection

    def _compute_weights(self, bitsets: np.ndarray) -> np.ndarray:
        return count_bits(bitsets) @ self.group_weights


def pack_bitsets(rows: np.ndarray) -> np.ndarray:
    """Convert a boolean array of shape `(row_count, element_count)` to bitsets of shape `(row_count, word_count)`."""
    packed_bytes = np.packbits(rows, axis=1)
    return np.pad(packed_bytes, ((0, 0), (0, -packed_bytes.shape[1] % 8))).view(np.uint64)


def unpack_bitset(bitset: np.ndarray, element_count: int) -> np.ndarray:
    """Convert one bitset to a boolean array of shape `(element_count,)`."""
    return np.unpackbits(bitset.view(np.uint8), count=element_count).view(bool)


def count_bits(bitsets: np.ndarray) -> np.ndarray:
    """Return the number of elements of each bitset along the last axis."""
    return np.bitwise_count(bitsets).sum(-1, dtype=np.int32)
