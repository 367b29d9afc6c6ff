"""The confidence bounds for a mean fail with at most the stated probability."""

import numpy as np
import pytest
from scipy import stats

from ifsgen.evaluation.bounds.confidence import (
    compute_bernstein_margin,
    compute_chernoff_bound,
    compute_convex_quantile,
)


@pytest.mark.parametrize("alpha", [0.3, 0.05, 0.001])
def test_convex_quantile_holds_for_quadratic_forms(alpha):
    quantile = compute_convex_quantile(alpha)
    for degrees_of_freedom in (1, 4, 1000):
        for noncentrality in (1e-9, 1, 100, 1e4):
            distribution = stats.ncx2(degrees_of_freedom, noncentrality)
            assert distribution.cdf(distribution.mean() - quantile * distribution.std()) <= alpha


@pytest.mark.parametrize("alpha", [0.3, 0.05, 0.001])
def test_convex_quantile_is_attained_by_a_hinge(alpha):
    z = stats.norm.isf(alpha)
    mean = stats.norm.expect(lambda g: g + z, lb=-z)
    mean_square = stats.norm.expect(lambda g: (g + z) ** 2, lb=-z)
    assert compute_convex_quantile(alpha) == pytest.approx(mean / (mean_square - mean**2) ** 0.5)


@pytest.mark.parametrize("count", [10, 200])
@pytest.mark.parametrize("probability", [0.002, 0.05, 0.5, 0.97])
def test_finite_sample_bounds_hold_for_bernoulli_variables_by_enumeration(count, probability):
    successes = np.arange(count + 1)
    means = successes / count  # Each value is 0 or 1, so these are the mean squares too.
    outcome_probabilities = stats.binom(count, probability).pmf(successes)

    def compute_failure_probability(upper_bounds):
        return outcome_probabilities[np.array(upper_bounds) < probability].sum()

    assert compute_failure_probability([compute_chernoff_bound(mean, 1, count, 0.05) for mean in means]) <= 0.05
    for prior_mean_square in (1e-3, 1):
        upper_bounds = [mean + compute_bernstein_margin(mean, prior_mean_square, 1, count, 0.05) for mean in means]
        assert compute_failure_probability(upper_bounds) <= 0.05


@pytest.mark.parametrize("count", [10, 200])
def test_chernoff_bound_of_zero_mean_matches_closed_form(count):
    assert compute_chernoff_bound(0, 3, count, 0.05) == pytest.approx(3 * (1 - 0.05 ** (1 / count)))
