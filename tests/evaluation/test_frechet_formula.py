"""The Fréchet distance agrees with its closed form."""

import numpy as np
import pytest
import torch
from scipy.linalg import sqrtm

from ifsgen.evaluation.metrics.features import compute_frechet_distance


def test_frechet_distance_matches_its_formula():
    first = torch.randn(300, 6)
    second = torch.randn(200, 6) @ torch.randn(6, 6) + 1
    first_covariance = np.cov(first.T)
    second_covariance = np.cov(second.T)

    mean_term = float((first.mean(0) - second.mean(0)).square().sum())
    cross_covariance = sqrtm(first_covariance @ second_covariance).real
    covariance_term = np.trace(first_covariance + second_covariance - 2 * cross_covariance)
    assert compute_frechet_distance(first, second) == pytest.approx(mean_term + covariance_term, rel=1e-5)
