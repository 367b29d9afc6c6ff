"""The contents of the verdict and of `bound.json`, and their agreement with the report."""

import json
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import pdist

import ifsgen
from ifsgen.evaluation.assessment import BEFORE_DECODING, Units
from ifsgen.evaluation.bounds.columns import ColumnBound

SHORT_TRAINING = {"steps": 5}


@pytest.fixture(scope="module")
def model(moons):
    """A model of data at a thousandth of the usual scale, so that data units and latent units differ clearly."""
    return ifsgen.fit(1e-3 * moons[:2000], train=SHORT_TRAINING)


@pytest.fixture(scope="module")
def report_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("report")


@pytest.fixture(scope="module")
def assessment(model, report_directory):
    return ifsgen.write_report(model, report_directory)


def test_verdict_has_five_lines_in_order(assessment):
    prefixes = ["The samples", "There is no sign of copying", "Certified", "The kernel distance", "The Wasserstein"]
    for line, prefix in zip(assessment.verdict(), prefixes, strict=True):
        assert line.startswith(prefix)


def test_verdict_names_the_space_of_each_result(assessment):
    quality_line, copying_line, certificate_line, kernel_line, wasserstein_line = assessment.verdict()

    assert "In the latent space" in quality_line
    assert "in the latent space" in copying_line
    assert "under the whitened latent norm" in certificate_line
    assert "nearly memoryless" in certificate_line
    assert assessment.units.space in kernel_line
    assert f"(W{assessment.bound.order})" in wasserstein_line
    assert "in the data's units" in wasserstein_line


def test_each_confidence_bound_states_its_own_level(assessment):
    bound = replace(assessment.bound, confidence=0.99, lower=0.01, informative=True)
    for line in replace(assessment, bound=bound).verdict()[3:]:
        claims = re.findall(r"at (?:most|least) [\d.e-]+", line)
        claims_with_level = re.findall(r"at (?:most|least) [\d.e-]+ with [a-z -]*99% confidence", line)
        assert len(claims) >= 2
        assert len(claims_with_level) == len(claims)


def test_bounds_with_a_proved_remainder_have_their_exact_level(assessment):
    *_, kernel_line, wasserstein_line = replace(assessment, bound=replace(assessment.bound, lower=0.01)).verdict()

    assert assessment.bound.terms["remainder"]["proved"]
    assert "with finite-sample 95% confidence" in kernel_line
    assert re.search(r"the model's W\d is at least [\d.e-]+ with 95% confidence", wasserstein_line)


def test_wasserstein_bound_is_rounded_up_in_the_units_of_the_data(model, assessment, report_directory):
    printed_bound = re.search(r"at most ([\d.e-]+) with", assessment.verdict()[4])[1]
    exact_bound = assessment.bound.best * model.data.space.unit

    assert exact_bound <= float(printed_bound) <= 1.01 * exact_bound < 1e-3
    assert f"<td>{printed_bound}</td>" in (report_directory / "report.html").read_text(encoding="utf-8")


def test_bound_json_is_complete_and_reproducible(model, assessment, report_directory):
    stored = json.loads((report_directory / "bound.json").read_text(encoding="utf-8"))

    assert stored == model.modality.assess(model.sampler, model.config.report).to_json()
    assert stored["kernel"]["estimate"] < stored["kernel"]["bound"] < stored["kernel"]["gaussian"]
    assert list(stored["columns"]) == ["x0", "x1"]
    assert stored["columns"]["x0"].keys() == {"estimate", "bound"}
    assert stored["recursion"]["memory"] == model.system.get_autoregressive_coefficient()
    assert stored["unit"] == model.data.space.unit

    step_counts = [scores["steps"] for scores in stored["recursion"]["by_steps"]]
    assert step_counts[:3] == [1, 2, 4]
    assert step_counts[-1] == assessment.burn_in


def test_autocorrelation_is_stored_stated_and_plotted(assessment, report_directory):
    stored = json.loads((report_directory / "bound.json").read_text(encoding="utf-8"))
    page = (report_directory / "report.html").read_text(encoding="utf-8")

    assert stored["autocorrelation"] == assessment.autocorrelation
    assert len(stored["autocorrelation"]) >= 3
    assert f"autocorrelation of its latent state is {max(stored['autocorrelation']):.2f}" in assessment.verdict()[2]
    assert 'alt="The autocorrelation is' in page


def test_verdict_reports_low_precision_copying_and_leakage(assessment):
    scores = replace(assessment.quality.samples, precision=0.4, copies=0.5)
    quality = replace(assessment.quality, samples=scores, held_out_near=0.3)
    quality_line, copying_line, *_ = replace(assessment, quality=quality).verdict()

    assert "some lie far from the data" in quality_line
    assert "miss" not in quality_line
    assert copying_line.startswith("The model copies its training data")
    assert "50% of the samples are near copies" in copying_line
    assert "Warning: 30% of the held-out rows nearly duplicate" in copying_line


def test_verdict_reports_a_small_but_significant_excess_of_copies(assessment):
    data_scores = replace(assessment.quality.data, copies=0.01)
    quality = replace(assessment.quality, data=data_scores, samples=replace(data_scores, copies=0.055), points=500)

    assert replace(assessment, quality=quality).verdict()[1].startswith("The model copies its training data")


@pytest.mark.parametrize(
    ("bound_changes", "expected"),
    [
        ({}, "detects no difference"),
        ({"lower": 0.1}, "still detects a difference"),
        ({"columns": {"a": ColumnBound(0.01, 0.07), "b": ColumnBound(0.3, 0.36)}}, "Column 'b' has the largest error"),
    ],
)
def test_verdict_reports_errors_that_precision_and_recall_miss(assessment, bound_changes, expected):
    quality = replace(assessment.quality, samples=assessment.quality.data)
    kernel = replace(assessment.bound.kernel, estimate=0.0)
    error_free_bound = replace(assessment.bound, lower=0.0, columns=None, kernel=kernel)
    bound = replace(error_free_bound, **bound_changes)

    assert expected in replace(assessment, quality=quality, bound=bound).verdict()[0]


def test_bounds_of_uncertified_model_claim_no_attractor(moons, tmp_path):
    model = ifsgen.fit(moons[:600], {"name": "resnet_softplus", "bare": True, "hidden": 4}, train=SHORT_TRAINING)
    assessment = ifsgen.write_report(model, tmp_path)

    assert assessment.bound.subject == "samples"
    assert assessment.bound.lower <= assessment.bound.direct
    assert "not to an attractor" in assessment.verdict()[2]
    assert "They claim nothing about an attractor" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_columns_are_compared_with_raw_data(moons):
    """A continuous model misses each atom of a binary column by up to half of its mass, but matches a constant."""
    rows = np.c_[moons[:2000, 0], np.arange(2000) % 2, np.full(2000, 0.1)]
    model = ifsgen.fit(rows, "affine", space="points", types={1: "continuous"}, train={"steps": 0})
    columns = model.bound().columns

    assert columns["x1"].estimate > 0.2
    assert columns["x2"].estimate == 0


def test_bounds_on_integer_points_are_named_as_bounds_on_the_unrounded_latents(tmp_path):
    points = np.random.default_rng(0).integers(-3, 4, (600, 2))
    model = ifsgen.fit(points, {"name": "cascade", "experts": 2}, space="points", train={"steps": 0})
    assessment = ifsgen.write_report(model, tmp_path)
    *_, kernel_line, wasserstein_line = assessment.verdict()

    assert not (model.sample(100, seed=0) % 1).any()
    assert f"in the data's units, {BEFORE_DECODING}" in wasserstein_line
    assert BEFORE_DECODING in kernel_line
    assert BEFORE_DECODING in assessment.to_json()["space"]
    assert "Only the column bounds apply to them" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("transform", "is_isometric"),
    [
        pytest.param(lambda points: points, True, id="continuous"),
        pytest.param(pd.DataFrame, True, id="continuous frame"),
        pytest.param(lambda points: points.round(2), False, id="rounded"),
        pytest.param(np.abs, False, id="nonnegative"),
        pytest.param(lambda points: pd.DataFrame(1000 * points).astype("int16"), False, id="integer frame"),
    ],
)
def test_units_are_unqualified_only_if_decoding_preserves_distances(moons, transform, is_isometric):
    model = ifsgen.fit(transform(moons[:200]), {"name": "cascade", "experts": 2}, space="points", train={"steps": 0})
    space = model.data.space
    latents = 3 * np.random.default_rng(0).normal(size=(50, 2))
    decoded_distances = pdist(np.asarray(space.schema.decode(space.decode(latents)), float))

    assert np.allclose(decoded_distances, space.unit * pdist(latents), rtol=1e-9, atol=0) == is_isometric
    assert (Units.from_space(space, 1).state_description == "in the data's units") == is_isometric
