"""Nearest-neighbor search, against SciPy's k-d tree."""

import numpy as np
import pytest
import torch
from scipy.spatial import KDTree

from ifsgen.neighbors import find_nearest_centers, find_nearest_neighbors


@pytest.mark.parametrize("exact", [False, True])
def test_neighbors_match_kd_tree_across_chunks(exact, monkeypatch):
    monkeypatch.setattr("ifsgen.neighbors.DISTANCES_PER_CHUNK", 1)
    queries = torch.randn(40, 3).double()
    references = torch.randn(600, 3).double()
    expected_distances, expected_indices = KDTree(references).query(queries, 5)
    neighbors = find_nearest_neighbors(queries, references, 5, exact=exact)

    np.testing.assert_allclose(neighbors.distances, expected_distances)
    np.testing.assert_array_equal(neighbors.indices, expected_indices)


@pytest.mark.parametrize("exact", [False, True])
def test_neighbor_count_is_limited_to_reference_count(exact):
    neighbors = find_nearest_neighbors(torch.tensor([[3.0]]), torch.tensor([[0.0], [2.0]]), 5, exact=exact)
    assert neighbors.indices.tolist() == [[1, 0]]


def test_nearest_centers_match_kd_tree():
    points = torch.randn(1500, 3).double()
    centers = torch.randn(20, 3).double()
    np.testing.assert_array_equal(find_nearest_centers(points, centers), KDTree(centers).query(points)[1])
