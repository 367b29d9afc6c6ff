"""Simple measurements of samples against data."""

import numpy as np
from scipy.spatial import KDTree


def compute_outlier_fraction(samples, data):
    """Return the fraction of `samples` farther from `data` than 99% of its rows are from their nearest neighbor."""
    tree = KDTree(data)
    neighbor_distances = tree.query(data, k=2)[0][:, 1]
    sample_distances = tree.query(samples)[0]
    return np.mean(sample_distances > np.quantile(neighbor_distances, 0.99))


def select_training_rows(model, data):
    """Return the rows of `data` that `model` was trained on, without the held-out rows."""
    return data[model.data.split[: len(model.data.latents)]]
