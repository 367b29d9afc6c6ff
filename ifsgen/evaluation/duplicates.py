"""Find duplicate rows among latents, so that a duplicated row is not counted as several independent draws."""

import torch
from torch import Tensor

from ifsgen.runtime.devices import get_chunk_size

# Rows are equal if their distance is at most this times their dimension. It cannot be 0, because the encoder's
# rounding errors depend on the batch that a row was in.
EQUALITY_TOLERANCE = 1e-6
# `ifsgen.data.split_rows` holds out at least this many unique rows when it keeps duplicates on one side.
MIN_UNIQUE_ROW_COUNT = 10
ELEMENTS_PER_CHUNK = 2**20


def group_equal_rows(rows: Tensor) -> Tensor:
    """Return a group index for each of the `rows`, of shape `(row_count, dim)`. Equal rows share an index."""
    dim = rows.shape[1]
    chunk_size = max(1, get_chunk_size(ELEMENTS_PER_CHUNK, rows.device) // dim)

    # After sorting by the projection onto a random direction, equal rows are adjacent.
    direction = torch.randn(dim, generator=torch.Generator().manual_seed(0), dtype=torch.float64).to(rows.device)
    order = torch.cat([chunk.double() @ direction for chunk in rows.split(chunk_size)]).argsort()

    adjacent_indices = zip(order[1:].split(chunk_size), order[:-1].split(chunk_size), strict=True)
    distances = torch.cat([(rows[current] - rows[previous]).norm(dim=1) for current, previous in adjacent_indices])
    starts_group = distances > EQUALITY_TOLERANCE * dim
    sorted_groups = torch.cat([order.new_zeros(1), starts_group.cumsum(0)])
    return torch.empty_like(order).scatter_(0, order, sorted_groups)


def drop_duplicates(rows: Tensor) -> Tensor:
    """Return the first occurrence of each of the `rows`, in their original order."""
    return rows[_is_first_in_group(group_equal_rows(rows))]


def find_independent_rows(rows: Tensor, other_rows: Tensor) -> Tensor:
    """Return a boolean mask of the `rows` that count as independent draws.

    The train/held-out split keeps the duplicates of a record on one side, but assigns the repeated values of a
    discrete distribution to both sides. So a row that is absent from `other_rows` counts once, however often it
    occurs. Rows that occur on both sides are subsampled at the same rate, which preserves their total probability.

    Args:
        rows: One side of the split, in random order, of shape `(row_count, dim)`.
        other_rows: The other side, of shape `(other_count, dim)`.
    """
    row_count = len(rows)
    groups = group_equal_rows(torch.cat([rows, other_rows]))
    is_first = _is_first_in_group(groups)[:row_count]
    is_on_both_sides = torch.isin(groups[:row_count], groups[row_count:])

    unique_count = int((is_first & ~is_on_both_sides).sum())
    if unique_count < MIN_UNIQUE_ROW_COUNT:
        return torch.ones_like(is_first)

    kept_count = round(int(is_on_both_sides.sum()) * unique_count / int((~is_on_both_sides).sum()))
    return torch.where(is_on_both_sides, is_on_both_sides.cumsum(0) <= kept_count, is_first)


def _is_first_in_group(groups: Tensor) -> Tensor:
    """Return whether each row is the first with its index in `groups`."""
    indices = torch.arange(len(groups), device=groups.device)
    group_count = int(groups.max()) + 1
    first_indices = indices.new_full((group_count,), len(groups)).scatter_reduce_(0, groups, indices, "amin")
    return first_indices[groups] == indices
