"""The bounds on the columns of a table."""

import numpy as np
import pytest
from scipy import stats

from ifsgen.evaluation.bounds.columns import compute_column_bounds


def test_columns_with_ties_match_scipy_and_split_alpha_equally():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(300, 2)).round(1)
    samples = rng.normal(size=(700, 2)).round(1) + np.array([0, 1])
    bounds = compute_column_bounds(["a", "b"], rows, samples, alpha=0.05)

    for column, real_values, sampled_values in zip(bounds.values(), rows.T, samples.T, strict=True):
        assert column.estimate == pytest.approx(stats.ks_2samp(real_values, sampled_values, method="asymp").statistic)
        hoeffding_probability = np.exp(-2 * (column.bound - column.estimate) ** 2 / (1 / 300 + 1 / 700))
        assert hoeffding_probability == pytest.approx(0.025)
