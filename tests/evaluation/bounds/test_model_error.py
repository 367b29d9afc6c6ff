"""The bounds enclose distances that are known in closed form."""

import numpy as np
import pytest
import torch

from ifsgen import IfsgenError
from ifsgen.config import ReportConfig
from ifsgen.evaluation.bounds.model_error import compute_batch_shape, compute_bounds
from ifsgen.evaluation.bounds.wasserstein import StateSets, compute_one_point_error, compute_transport_terms
from ifsgen.systems import Certificate
from tests.helpers.affine_blocks import make_affine_block

BURN_IN = 8


def compute_bounds_on(block, sample_data, generator, held_out_count=500, **settings):
    """Bound the error of `block` against the distribution that `sample_data(count)` draws from."""
    train = sample_data(2000)
    held_out = sample_data(held_out_count)
    return compute_bounds(block, train, held_out, BURN_IN, ReportConfig(**settings), generator)


def make_uniform_block(low, high):
    """Return two maps of ratio 1/2 whose invariant measure is uniform on `[low, high]`."""
    return make_affine_block([[[0.5]], [[0.5]]], [[low / 2], [high / 2]])


def sample_uniform(count):
    return torch.rand(count, 1)


def sample_cantor(count):
    ternary_digits = 2.0 * torch.randint(2, (count, 20))
    return (ternary_digits * 3.0 ** -torch.arange(1, 21)).sum(1, keepdim=True)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("shift", [0.05, 0.5, 5.0])
def test_95_percent_bound_holds_in_95_of_100_trials(order, shift, generator):
    """A shifted model makes the collage theorem an equality, so only the margins keep the bound above the shift."""
    block = make_uniform_block(shift, 1 + shift)
    certificate = block.certificate(order)
    upper_bounds = []
    for _ in range(100):
        train, held_out = torch.rand(500, 1, generator=generator).split([400, 100])
        states = StateSets(train, held_out, gaussian=train, samples=None)
        terms = compute_transport_terms(
            block, certificate, states, batch_size=20, batch_count=5, alpha=0.05, generator=generator
        )
        upper_bounds.append(min(min(row["k_step"], row["held_out"]) for row in terms.by_k))

    assert sum(bound >= shift for bound in upper_bounds) >= 95
    assert np.median(upper_bounds) < 1.1 * shift + 0.25


def test_point_attractor_has_vacuous_bound_on_gaussian_data(generator):
    block = make_affine_block(0.5 * torch.eye(3)[None], [[1.0, 0, 0]])  # Its fixed point is (2, 0, 0).
    true_distance = (4 + 3) ** 0.5
    result = compute_bounds_on(block, lambda count: torch.randn(count, 3), generator)

    assert true_distance <= result.bounds["held_out"] < 3.1
    assert result.bounds["paper"] >= result.bounds["k_step"] >= true_distance
    assert result.vacuous
    assert result.one_point == pytest.approx(3**0.5, rel=0.05)


def test_stretched_model_has_bound_below_one_point_error(generator):
    result = compute_bounds_on(make_uniform_block(0, 1.1), sample_uniform, generator, held_out_count=2000)

    assert 0.1 / 3**0.5 <= result.best < result.one_point
    assert result.vacuous is False
    assert [row["k"] for row in result.terms["by_k"]] == [1, 2, 4, 8]


def test_bound_covers_outlier_outside_all_batches(generator):
    train = sample_uniform(4500)
    held_out = sample_uniform(500)
    train[0] = 1000  # The data distribution may have a mass of 4e-4 there.
    result = compute_bounds(make_uniform_block(0, 1), train, held_out, BURN_IN, ReportConfig(), generator)

    assert result.best >= 4e-4**0.5 * 999


def test_uncertified_model_gets_bounds_on_its_samples(generator):
    """Eight steps of 0.25 translate the initial Gaussian noise by 2."""
    block = make_affine_block([[[1.0]]], [[0.25]])
    result = compute_bounds_on(block, lambda count: torch.randn(count, 1), generator, held_out_count=2000)

    assert result.bounds == {"paper": None, "k_step": None, "held_out": None}
    assert result.reason
    assert result.subject == "samples"
    assert result.terms["remainder"] is None
    assert 1.8 < result.lower <= 2
    assert 2 <= result.direct < 2.4
    assert result.best == result.direct
    assert result.kernel.bound >= result.kernel.estimate > 0.4
    assert not result.kernel.informative


def test_total_variation_certificate_gives_only_the_direct_bound(generator, monkeypatch):
    block = make_uniform_block(1, 2)
    certificate = Certificate(0.5, 1, None, "noise", "total variation", ((20.0, 0.5),))
    monkeypatch.setattr(block, "certificate", lambda order: certificate)
    result = compute_bounds_on(block, sample_uniform, generator)
    remainder = result.terms["remainder"]

    assert result.bounds == {"paper": None, "k_step": None, "held_out": result.direct}
    assert 1 <= result.direct < 1.1
    assert remainder["proved"]
    assert remainder["distance"] == certificate.compute_distance_bound(remainder["steps"])
    assert remainder["distance"] < 1e-4
    expected = result.terms["tail"] + result.terms["measured"]["upper"] + remainder["distance"]
    assert result.direct == pytest.approx(expected)


def test_bound_is_informative_only_if_it_rules_out_the_gaussian_baseline(generator):
    cantor_block = make_affine_block([[[1 / 3]], [[1 / 3]]], [[0.0], [2 / 3]])
    exact = compute_bounds_on(cantor_block, sample_cantor, generator, held_out_count=4000, order=1)
    assert exact.informative
    assert exact.kernel.informative
    assert exact.lower == 0

    uniform = compute_bounds_on(make_uniform_block(0, 1), sample_cantor, generator, held_out_count=2000, order=1)
    assert uniform.vacuous is False
    assert not uniform.informative
    assert uniform.lower > 0.02


def test_duplicate_held_out_rows_count_once(generator):
    held_out = sample_uniform(40).repeat(50, 1)
    result = compute_bounds(make_uniform_block(0, 1), sample_uniform(500), held_out, BURN_IN, ReportConfig(), generator)

    assert result.rows == 40
    assert result.kernel.rows == 40


def test_one_point_error_of_order_1_is_mean_distance_to_median():
    points = np.random.default_rng(0).exponential(size=(5001, 1))
    expected = np.abs(points - np.median(points)).mean()
    assert compute_one_point_error(points, 1) == pytest.approx(expected, rel=1e-4)


def test_batch_shape_rejects_too_few_held_out_states():
    with pytest.raises(IfsgenError, match=r"batches of 2,000 states, but there are only 3,000.*increase data.held_out"):
        compute_batch_shape(3000, ReportConfig(block=2000))
