"""Run directories of format 2, written by commit 504a8fe, and what that commit sampled from them.

The fixtures are frozen: a change that breaks these tests needs a migration, not a new fixture.
"""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import ifsgen
from ifsgen.latent.autoencoder import space
from tests.conftest import ROOT
from tests.helpers.images import EdgeFeatures

FIXTURES = ROOT / "tests/fixtures/format-2"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
STOPPED_RUNS = [name for name in EXPECTED if name.startswith("stopped-")]
FINISHED_RUNS = [name for name in EXPECTED if name not in STOPPED_RUNS]


@pytest.fixture
def run_directory(name, tmp_path):
    return shutil.copytree(FIXTURES / name, tmp_path / name)


def assert_samples_match(samples, expected, tolerance):
    """Compare tables exactly, images to one gray level, and points to `tolerance`."""
    if isinstance(samples, pd.DataFrame):
        assert json.loads(samples.to_json(orient="values", date_format="iso")) == expected
    elif samples.dtype == np.uint8:
        np.testing.assert_allclose(samples, expected, atol=max(1.01, 255 * tolerance))
    else:
        np.testing.assert_allclose(samples, expected, atol=tolerance)


def get_last_steps(model):
    return [[row["stage"], row["step"]] for row in model.history[-8:]]


@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_seed_gives_released_samples_before_and_after_saving(name, run_directory, tmp_path):
    expected = EXPECTED[name]
    sample_count = len(expected["samples"])
    ifsgen.load(run_directory, "cpu").save(tmp_path / "saved")
    for path in run_directory, tmp_path / "saved":
        model = ifsgen.load(path, "cpu")
        assert model.certificate.constant == pytest.approx(expected["constant"], rel=1e-6)
        assert get_last_steps(model) == expected["history"]
        assert_samples_match(model.sample(sample_count, seed=7), expected["samples"], 1e-4)
        if "given" in expected:
            samples = model.sample(sample_count, seed=7, given=expected["given"])
            assert_samples_match(samples, expected["given_samples"], 1e-4)


@pytest.mark.parametrize("name", ["table", "images", "picture"])
def test_report_is_written_for_each_modality(name, run_directory):
    ifsgen.write_report(ifsgen.load(run_directory, "cpu"), run_directory)
    figures = json.loads((run_directory / "bound.json").read_text())
    assert figures["constant"] == pytest.approx(EXPECTED[name]["constant"], rel=1e-6)


@pytest.mark.parametrize("name", STOPPED_RUNS)
def test_stopped_run_resumes_to_released_model(name, run_directory, monkeypatch):
    monkeypatch.setattr(space, "load_feature_network", lambda device: EdgeFeatures())
    needs_images = name in ("stopped-autoencoder", "stopped-sharpening")
    model = ifsgen.resume(run_directory, np.load(FIXTURES / "images.npy") if needs_images else None, device="cpu")
    expected = EXPECTED[name]
    assert get_last_steps(model) == expected["history"]
    assert (run_directory / "latents.npy").exists()
    # The remaining steps round differently on a CPU that multiplies in bfloat16.
    assert_samples_match(model.sample(len(expected["samples"]), seed=7), expected["samples"], 0.05)
