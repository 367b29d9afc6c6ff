"""Synthetic high-dimensional data that resembles embeddings."""

import numpy as np

CLUSTER_COUNT = 4
FACTOR_COUNT = 12


def make_embeddings(row_count, dim):
    """Sample Gaussian clusters that each have their own mean and their own directions of high variance."""
    rng = np.random.default_rng(0)
    cluster_indices = rng.integers(CLUSTER_COUNT, size=row_count)
    loadings = rng.normal(size=(CLUSTER_COUNT, 1 + FACTOR_COUNT, dim))
    # The first factor is constant, so its loadings are the cluster's mean.
    factors = np.c_[np.full(row_count, 3), rng.normal(size=(row_count, FACTOR_COUNT))]
    return np.einsum("ni,nid->nd", factors, loadings[cluster_indices]) + rng.normal(size=(row_count, dim))
