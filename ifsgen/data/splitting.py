"""Split rows into a training set and a held-out set, keeping all duplicates of a row in the same set.

Equal rows are one of two things:

- *Duplicates* are copies of one observation, as oversampling or a repeated export makes them. Duplicates in both sets
  would leak training data into the held-out set. An observation and its duplicates form a *group*.
- *Ties* are independent observations of a value that a discrete distribution takes repeatedly. Ties in only one set
  would change the distribution of both sets.
"""

import hashlib
import warnings

import numpy as np

from ifsgen.data.dataset import iter_chunks
from ifsgen.data.limits import MIN_ROWS
from ifsgen.errors import IfsgenError

# The bounds need at least two batches of held-out rows.
MIN_HELD_OUT_COUNT = 16
# With fewer held-out rows, the kernel bound seldom distinguishes a model from a Gaussian.
TARGET_HELD_OUT_COUNT = 500
# The default fraction stays in this range, so that most rows are left for training.
MIN_DEFAULT_HELD_OUT_FRACTION = 0.1
MAX_DEFAULT_HELD_OUT_FRACTION = 0.3
MAX_HELD_OUT_FRACTION = 0.5

# The group index of a tie.
NO_GROUP = -1
# Fewer distinct rows are taken to be the values of a discrete distribution.
MIN_GROUP_COUNT = 20
# With this many distinct rows, uneven counts alone are not evidence of a discrete distribution.
MIN_UNEVEN_GROUP_COUNT = 200
# An atom occurs over this many times as often as a typical frequent row, and in a significant fraction of the rows.
ATOM_COUNT_RATIO = 5
# A smaller fraction of repeated rows changes neither a distribution nor a score noticeably.
SIGNIFICANT_FRACTION = 0.01
# A repeated row is a tie if at least this many equal rows are expected by chance.
MIN_EXPECTED_TIES = 0.5
# A higher probability that two cells are equal would give one neighbor too much weight.
MAX_MATCH_PROBABILITY = 0.5


def compute_default_held_out_fraction(row_count: int) -> float:
    """Return the default of `data.held_out`: 0.1, rising to 0.3 for a small dataset."""
    fraction = TARGET_HELD_OUT_COUNT / max(1, row_count)
    return round(min(MAX_DEFAULT_HELD_OUT_FRACTION, max(MIN_DEFAULT_HELD_OUT_FRACTION, fraction)), 2)


def split_rows(
    values: np.ndarray, held_out_fraction: float, seed: int, group_duplicates: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Split the rows of `values` at random.

    Args:
        values: The rows, of shape `(row_count, ...)`.
        held_out_fraction: The fraction to hold out. At least `MIN_HELD_OUT_COUNT` rows are held out.
        seed: The random seed.
        group_duplicates: Whether to keep each group of duplicates in one set. The fraction then counts groups.

    Returns:
        The shuffled indices of the training rows, and those of the held-out rows.

    Raises:
        IfsgenError: If `held_out_fraction` is not in (0, 0.5], or there are fewer than `MIN_ROWS` rows.
    """
    row_count = len(values)
    if not 0 < held_out_fraction <= MAX_HELD_OUT_FRACTION:
        raise IfsgenError(
            f"data.held_out is {held_out_fraction}; set it to a fraction above 0 and at most {MAX_HELD_OUT_FRACTION}, "
            "such as 0.1."
        )
    if row_count < MIN_ROWS:
        raise IfsgenError(f"too few points: the data has {row_count}; provide at least {MIN_ROWS}.")

    rng = np.random.default_rng(seed)
    order = rng.permutation(row_count)
    groups = find_duplicate_groups(values) if group_duplicates else None
    if groups is None:
        held_out_count = max(MIN_HELD_OUT_COUNT, round(row_count * held_out_fraction))
        return order[held_out_count:], order[:held_out_count]

    group_count = int(groups.max()) + 1
    held_out_group_count = min(group_count // 2, max(MIN_HELD_OUT_COUNT, round(group_count * held_out_fraction)))
    is_held_out_group = rng.permutation(group_count) < held_out_group_count
    shuffled_groups = groups[order]
    is_held_out = is_held_out_group[shuffled_groups]

    # Ties are split one by one, in the same proportion as the groups.
    tie_indices = np.flatnonzero(shuffled_groups == NO_GROUP)
    held_out_tie_count = round(len(tie_indices) * held_out_group_count / group_count)
    is_held_out[tie_indices] = np.arange(len(tie_indices)) < held_out_tie_count
    return order[~is_held_out], order[is_held_out]


def find_duplicate_groups(values: np.ndarray) -> np.ndarray | None:
    """Decide which equal rows of `values` are duplicates and which are ties.

    Returns:
        The index of each row's group, or `NO_GROUP` (−1) for a tie, of shape `(row_count,)`. A row that occurs once
        is a group of its own. None if the data has no duplicates.
    """
    _, first_indices, distinct_indices, counts = np.unique(
        hash_rows(values), return_index=True, return_inverse=True, return_counts=True
    )
    if len(counts) < MIN_GROUP_COUNT:
        return None

    # `counts` and the masks below have one entry for each distinct row.
    is_group = ~_find_atoms(counts)
    group_sizes = counts[is_group]
    if len(group_sizes) < MIN_GROUP_COUNT or group_sizes.max() == 1:
        return None
    has_uneven_sizes = group_sizes.var() > 2 * group_sizes.mean()
    if len(group_sizes) < MIN_UNEVEN_GROUP_COUNT and has_uneven_sizes:
        return None

    if values.ndim == 2:  # images are not equal by chance
        if _has_coarse_columns(values[np.sort(first_indices[is_group])]):
            return None
        expected_ties = _estimate_tie_counts(values[first_indices])
        is_repeated = is_group & (counts > 1)
        has_significant_repeats = (group_sizes - 1).sum() >= SIGNIFICANT_FRACTION * len(values)
        if has_significant_repeats and _are_repeats_explained_by_chance(expected_ties, is_repeated):
            return None
        is_group &= ~(is_repeated & (expected_ties >= MIN_EXPECTED_TIES))

    if is_group.sum() < MIN_GROUP_COUNT:
        return None
    return np.where(is_group, is_group.cumsum() - 1, NO_GROUP)[distinct_indices]


def select_unique_rows(groups: np.ndarray) -> np.ndarray:
    """Select the first row of each group, and as many ties as preserve the fraction of ties.

    Args:
        groups: The result of `find_duplicate_groups`, for rows in random order.

    Returns:
        Sorted indices into `groups`.
    """
    distinct_groups, first_indices = np.unique(groups, return_index=True)
    first_indices = first_indices[distinct_groups != NO_GROUP]
    tie_indices = np.flatnonzero(groups == NO_GROUP)
    kept_tie_count = round(len(tie_indices) * len(first_indices) / (len(groups) - len(tie_indices)))
    return np.union1d(first_indices, tie_indices[:kept_tie_count])


def drop_duplicate_rows(values: np.ndarray, rows: np.ndarray, remedy: str) -> np.ndarray:
    """Keep one row of each group of duplicates, and warn if that drops a significant fraction.

    A tree leaf or an expert that was fitted to the duplicates of only one row would reproduce that row as a sample.

    Args:
        values: All the rows of the dataset.
        rows: The shuffled indices of the training rows.
        remedy: How the user can restore the weight of an oversampled class. It ends the warning.

    Returns:
        The entries of `rows` that are kept.
    """
    groups = find_duplicate_groups(values[rows])
    if groups is None:
        return rows

    kept_rows = rows[select_unique_rows(groups)]
    if len(kept_rows) <= (1 - SIGNIFICANT_FRACTION) * len(rows):
        warnings.warn(
            f"{len(rows) - len(kept_rows):,} of the {len(rows):,} training rows are duplicates and were not counted, "
            f"so that samples do not reproduce them. An oversampled class is weighted by its distinct rows; {remedy}.",
            stacklevel=1,
        )
    return kept_rows


def hash_rows(values: np.ndarray) -> np.ndarray:
    """Return a uint64 hash of each row of `values`, holding only one chunk in memory at a time.

    For 2-D values the hash is the sum of the hashes of the row's cells, modulo 2⁶⁴.
    """
    if values.ndim != 2:
        digests = (hashlib.sha256(row.tobytes()).digest()[:8] for chunk in iter_chunks(values) for row in chunk)
        return np.frombuffer(b"".join(digests), "<u8")
    multipliers = _generate_hash_multipliers(values.shape[1])
    return np.concatenate([_hash_cells(chunk, multipliers).sum(1, dtype=np.uint64) for chunk in iter_chunks(values)])


def _find_atoms(counts: np.ndarray) -> np.ndarray:
    """Mark the atoms of the distribution: the few distinct rows, such as all zeros, whose `counts` far exceed the rest.

    If `MIN_GROUP_COUNT` or more rows are that frequent, they were oversampled and are not atoms.
    """
    typical_high_count = max(np.quantile(counts, 0.9), np.sort(counts)[-MIN_GROUP_COUNT])
    return counts > max(ATOM_COUNT_RATIO * typical_high_count, counts.sum() / 100)


def _has_coarse_columns(distinct_rows: np.ndarray) -> bool:
    """Test whether the columns take so few values that 1% of the rows would repeat if the columns were independent."""
    pair_count = len(distinct_rows) * (len(distinct_rows) - 1) / 2
    expected_equal_pairs = pair_count
    for column in distinct_rows.T:
        nan_placeholder = np.nanmax(np.r_[column, 0]) + 1
        levels, level_counts = np.unique(np.nan_to_num(column, nan=nan_placeholder), return_counts=True)
        equal_pairs = (level_counts * (level_counts - 1) / 2).sum()

        # Removing equal rows hid some equal cells. On a grid, values one step apart are about as common as equal
        # values, so they give a second estimate. Without a grid the smallest gap occurs once, and this estimate is 0.
        gaps = np.diff(levels)
        adjacent_pairs = np.isclose(gaps, gaps.min(), rtol=1e-6, atol=0).sum() - 1 if len(gaps) else 0
        expected_equal_pairs *= max(equal_pairs, adjacent_pairs) / pair_count
    return bool(expected_equal_pairs >= len(distinct_rows) / 100)


def _estimate_tie_counts(distinct_rows: np.ndarray) -> np.ndarray:
    """Estimate how many equal rows chance would give each row, however the columns depend on each other.

    A *neighbor* of a row differs from it in one cell. If two cells of that column are equal with probability `p`,
    each neighbor stands for `p / (1 − p)` equal rows. The estimate is the largest over the columns.
    """
    row_count, column_count = distinct_rows.shape
    ordered_pair_count = row_count * (row_count - 1)
    row_hashes = hash_rows(distinct_rows)
    expected_ties = np.zeros(row_count)
    for column, multiplier in zip(distinct_rows.T, _generate_hash_multipliers(column_count), strict=True):
        cell_hashes = _hash_cells(column, multiplier)
        _, level_counts = np.unique(cell_hashes, return_counts=True)
        match_probability = min(MAX_MATCH_PROBABILITY, float(level_counts @ (level_counts - 1)) / ordered_pair_count)

        # Subtracting a cell's hash leaves the hash of the other cells, which a row shares with its neighbors.
        _, bucket_indices, bucket_sizes = np.unique(row_hashes - cell_hashes, return_inverse=True, return_counts=True)
        neighbor_counts = bucket_sizes[bucket_indices] - 1
        expected_ties = np.maximum(expected_ties, neighbor_counts * match_probability / (1 - match_probability))
    return expected_ties


def _are_repeats_explained_by_chance(expected_ties: np.ndarray, is_repeated: np.ndarray) -> bool:
    """Test whether nearly all repeated rows have neighbors, and chance accounts for a third of the repeated rows.

    A third is enough because dependence between columns makes equal rows likelier than `expected_ties` estimates.
    """
    fraction_with_neighbors = (expected_ties[is_repeated] > 0).mean()
    expected_equal_pairs = expected_ties.sum() / 2
    return bool(fraction_with_neighbors > 0.9 and expected_equal_pairs >= is_repeated.sum() / 3)


def _generate_hash_multipliers(column_count: int) -> np.ndarray:
    """Return a fixed odd uint64 for each column. Multiplication by an odd number is a bijection modulo 2⁶⁴."""
    return np.random.default_rng(0).integers(2**64, size=column_count, dtype=np.uint64) | np.uint64(1)


def _hash_cells(cells: np.ndarray, multipliers: np.ndarray) -> np.ndarray:
    # Equal values need equal bits: adding 0 turns −0.0 into 0.0, and every NaN is replaced by the same NaN.
    bits = np.where(np.isnan(cells), np.nan, cells.astype(np.float64) + 0.0).view(np.uint64)
    # Round numbers differ only in their high bits, which multiplication alone would lose. The shift moves them down.
    for _ in range(3):
        bits = (bits ^ (bits >> np.uint64(31))) * multipliers
    return bits
