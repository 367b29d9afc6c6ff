"""The distribution of a column in each leaf of its tree.

Atoms and continuous values are mapped to *positions* on one axis, so that one CDF describes both. Outcome `k` covers
the interval from `k` to `k + 1`. For a column with two atoms and a continuous part, the axis is:

    0              1              2                    3
    |--- atom 0 ---|--- atom 1 ---|- continuous part --|

Within an atom's interval, the position is given by the jitter. Within the last interval, it is given by the CDF value
of the cell's residual from the trend, among the residuals of all rows.
"""

from dataclasses import dataclass

import numpy as np

from ifsgen.data.limits import MIN_GROUP_SIZE

TAIL_PROBABILITY = 5e-4  # the probability of each tail of a leaf's continuous part beyond its training positions
MIN_ROWS_PER_SEGMENT = 3  # of a leaf's CDF of the continuous part


@dataclass
class LeafCdfs:
    """A piecewise linear CDF of the position for each leaf.

    The CDFs are concatenated into one increasing function, so that one `np.interp` call serves rows of all leaves.

    Attributes:
        knots: The knots of all leaves. Those of leaf `i` are shifted by `i * axis_length`.
        cdf_values: The CDF values at the `knots`. Those of leaf `i` are shifted by `i`.
        axis_length: The number of atoms plus 1, as a scalar array.
    """

    knots: np.ndarray
    cdf_values: np.ndarray
    axis_length: np.ndarray

    def evaluate(self, leaves: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Return the CDF of each of the `leaves` at the corresponding one of the `positions`."""
        return np.interp(leaves * self.axis_length + positions, self.knots, self.cdf_values) - leaves

    def invert(self, leaves: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        """Return the position at which the CDF of each of the `leaves` equals the corresponding one of `uniforms`."""
        return np.interp(leaves + uniforms, self.cdf_values, self.knots) - leaves * self.axis_length


def fit_leaf_cdfs(leaves: np.ndarray, positions: np.ndarray, atom_count: int) -> LeafCdfs:
    """Fit a CDF to the `positions` of the training rows in each leaf. `leaves` is each row's leaf."""
    axis_length = atom_count + 1
    sorted_positions = positions[np.lexsort([positions, leaves])]
    positions_by_leaf = np.split(sorted_positions, np.bincount(leaves).cumsum()[:-1])

    all_knots = []
    all_cdf_values = []
    for leaf, leaf_positions in enumerate(positions_by_leaf):
        knots, cdf_values = _fit_leaf_cdf(leaf_positions, atom_count)
        all_knots.append(leaf * axis_length + knots)
        all_cdf_values.append(leaf + cdf_values)
    return LeafCdfs(np.concatenate(all_knots), np.concatenate(all_cdf_values), np.array(axis_length))


def _fit_leaf_cdf(sorted_positions: np.ndarray, atom_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the knots and the values of a CDF that gives each outcome its frequency among `sorted_positions`."""
    is_atom = sorted_positions < atom_count
    atom_indices, counts = np.unique(sorted_positions[is_atom].astype(int), return_counts=True)
    # An atom that occurs has a knot at each end of its interval. The CDF is flat over the other atoms.
    knots = np.column_stack([atom_indices, atom_indices + 1]).ravel()
    rows_below = np.column_stack([counts.cumsum() - counts, counts.cumsum()]).ravel()

    continuous_positions = sorted_positions[~is_atom] - atom_count
    if len(continuous_positions) > 0:
        continuous_knots, continuous_cdf_values = _fit_unit_interval_cdf(continuous_positions)
        knots = np.r_[knots, atom_count + continuous_knots]
        rows_below = np.r_[rows_below, counts.sum() + len(continuous_positions) * continuous_cdf_values]
    return knots, rows_below / len(sorted_positions)


def _fit_unit_interval_cdf(sorted_values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the knots and the values of a smoothed CDF of `sorted_values` in [0, 1].

    With fewer than `MIN_GROUP_SIZE` values, it is the CDF of the uniform distribution.
    """
    row_count = len(sorted_values)
    if row_count < MIN_GROUP_SIZE:
        return np.array([0.0, 1.0]), np.array([0.0, 1.0])

    segment_count = max(2, min(row_count // MIN_ROWS_PER_SEGMENT, int(2 * row_count**0.5)))
    even_ranks = np.linspace(0, row_count, segment_count + 1).round()
    # With evenly spaced ranks alone, the outer segments would be long and the tails too heavy.
    tail_ranks = 2 ** np.arange(int(np.log2(row_count / segment_count)) + 1)
    ranks: np.ndarray = np.unique(np.r_[even_ranks, tail_ranks, row_count - tail_ranks])

    # An inner knot lies midway between two rows. An outer knot lies beyond the last row by half the local spacing.
    knots = np.interp(ranks - 0.5, np.arange(row_count), sorted_values)
    knots[0] -= (sorted_values[2] - sorted_values[0]) / 4
    knots[-1] += (sorted_values[-1] - sorted_values[-3]) / 4
    cdf_values = TAIL_PROBABILITY + (1 - 2 * TAIL_PROBABILITY) * ranks / row_count
    return np.r_[0, knots.clip(0, 1), 1], np.r_[0, cdf_values, 1]
