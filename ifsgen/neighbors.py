"""Brute-force nearest-neighbor search under the Euclidean distance."""

from typing import NamedTuple

import torch
from torch import Tensor

from ifsgen.runtime.devices import get_chunk_size

# The number of pairwise distances that are in memory at once on a CPU.
DISTANCES_PER_CHUNK = 2**20
# Smaller chunks of references would spend most of their time merging results.
MIN_REFERENCES_PER_CHUNK = 256
# With this many queries, their distances to all centers stay in the CPU cache.
CENTER_QUERIES_PER_CHUNK = 1024


class Neighbors(NamedTuple):
    """The nearest references of each query, nearest first. Both tensors have the shape `(query_count, count)`."""

    distances: Tensor
    indices: Tensor


def find_nearest_neighbors(queries: Tensor, references: Tensor, count: int, *, exact: bool = False) -> Neighbors:
    """Find the `count` nearest references of each query.

    By default, distances come from float64 matrix products over chunks of the references, which is fast and needs
    little memory.

    Args:
        queries: Points of shape `(query_count, dim)`.
        references: Points of shape `(reference_count, dim)`.
        count: The number of neighbors of each query. It is reduced to `reference_count` if it is greater.
        exact: Whether to subtract coordinates instead, in the dtype of `references`. Equal points then have a
            distance of exactly 0. This computes all distances at once, so it suits a small number of queries.

    >>> references = torch.tensor([[0.0], [1.0], [5.0]])
    >>> distances, indices = find_nearest_neighbors(torch.tensor([[4.0]]), references, 2)
    >>> distances.tolist(), indices.tolist()
    ([[1.0, 3.0]], [[2, 1]])
    """
    if exact:
        distances = torch.cdist(queries.to(references), references, compute_mode="donot_use_mm_for_euclid_dist")
        return _select_smallest(distances, count)

    queries = queries.double()
    distances = queries.new_zeros(len(queries), 0)
    indices = distances.long()
    distances_per_chunk = get_chunk_size(DISTANCES_PER_CHUNK, queries.device)
    chunk_size = max(MIN_REFERENCES_PER_CHUNK, distances_per_chunk // max(1, len(queries)))

    for start in range(0, len(references), chunk_size):
        chunk = references[start : start + chunk_size].double()
        in_chunk = _select_smallest(torch.cdist(queries, chunk), count)
        distances, selected = _select_smallest(torch.cat([distances, in_chunk.distances], 1), count)
        indices = torch.cat([indices, in_chunk.indices + start], 1).gather(1, selected)
    return Neighbors(distances, indices)


def find_nearest_centers(points: Tensor, centers: Tensor) -> Tensor:
    """Return the index of each point's nearest center, which is the assignment step of k-means.

    This minimizes `‖c‖² − 2 x·c` over the centers `c`, in the dtype of `points`. It computes no distances, and so is
    faster than `find_nearest_neighbors` for many points and few centers.

    Args:
        points: Points of shape `(point_count, dim)`.
        centers: Points of shape `(center_count, dim)`.

    >>> find_nearest_centers(torch.tensor([[4.0], [0.2]]), torch.tensor([[0.0], [1.0], [5.0]])).tolist()
    [2, 0]
    """
    centers = centers.to(points)
    squared_norms = centers.square().sum(1)
    chunks = points.split(CENTER_QUERIES_PER_CHUNK)
    return torch.cat([torch.addmm(squared_norms, chunk, centers.T, alpha=-2).min(1).indices for chunk in chunks])


def _select_smallest(distances: Tensor, count: int) -> Neighbors:
    """Return the `count` smallest entries of each row of `distances`, and their column indices."""
    return Neighbors(*distances.topk(min(count, distances.shape[1]), largest=False))
