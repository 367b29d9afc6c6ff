"""A short run of `benchmarks/coverage.py`, which checks that the 95% bounds hold as often as they claim."""

import runpy

import pytest

from tests.conftest import ROOT

BENCHMARK = runpy.run_path(str(ROOT / "benchmarks/coverage.py"))


@pytest.mark.parametrize("model_name", BENCHMARK["ORDER_BY_MODEL"])
@pytest.mark.parametrize("distribution_name", BENCHMARK["DISTRIBUTIONS"])
def test_every_bound_holds_in_most_trials(distribution_name, model_name):
    coverage = BENCHMARK["measure_coverage"](distribution_name, row_count=50, model_name=model_name, trial_count=20)
    unprojected_coverage = coverage.pop("unprojected")
    assert min(coverage.values()) >= 0.9, coverage

    # Most datasets of 50 rows contain no outlier, which is why the bound claims only the projected distance.
    if (distribution_name, model_name) == ("1% outlier", "narrow"):
        assert unprojected_coverage < 0.6


@pytest.mark.parametrize(
    ("method_name", "arguments"),
    [("compute_wasserstein_distance", [2]), ("compute_kernel_distance", [0.3]), ("compute_kolmogorov_distances", [])],
)
def test_quadrature_agrees_with_the_closed_form(method_name, arguments):
    def compute_distance(distribution):
        return getattr(distribution, method_name)(distribution.build_model_distribution("shifted"), *arguments)

    expected = compute_distance(BENCHMARK["IsotropicGaussian"](dim=1))
    assert compute_distance(BENCHMARK["DISTRIBUTIONS"]["Gaussian, 1 dimension"]) == pytest.approx(expected, abs=1e-3)
