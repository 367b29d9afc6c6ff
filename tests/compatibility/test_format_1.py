"""Run directories of format 1, written by commit 7b12b6e.

The fixtures are frozen: a change that breaks these tests needs a migration, not a new fixture.
"""

import json
import shutil

import numpy as np
import pytest
import torch

import ifsgen
from ifsgen.data import split_rows
from ifsgen.runtime.storage import CHECKPOINT_FILE, RunDirectory
from tests.conftest import ROOT
from tests.helpers.runs import fit_until_crash

FIXTURES = ROOT / "tests/fixtures/format-1"
ONE_GRAY_LEVEL = 1.01


@pytest.fixture
def run_directory(name, tmp_path):
    return shutil.copytree(FIXTURES / name, tmp_path / name)


@pytest.mark.parametrize("name", ["images", "points"])
def test_run_loads_with_released_weights_and_data(name, run_directory):
    expected = json.loads((FIXTURES / f"{name}.json").read_text())
    model = ifsgen.load(run_directory, "cpu")
    assert model.certificate.constant == pytest.approx(expected["constant"], rel=1e-6)
    np.testing.assert_allclose(model.encode(model.data.examples), model.data.held_out, atol=1e-3)
    tolerance = ONE_GRAY_LEVEL if name == "images" else 1e-6
    np.testing.assert_allclose(model.decode(model.data.latents[:2]), expected["decoded"], atol=tolerance)

    states = torch.from_numpy(model.data.latents[:4])
    for layer in model.system.layers:
        states = layer.mean_step(states)
    np.testing.assert_allclose(states.detach(), expected["stepped"], atol=1e-4)
    assert model.history
    assert ifsgen.write_report(model, run_directory).bound.certified


@pytest.mark.parametrize(
    ("name", "sample_count", "tolerance"),
    [("images", 20, ONE_GRAY_LEVEL), ("points", 40_000, 1e-4), ("contexts", 40_000, 1e-4)],
)
def test_seed_gives_released_samples_before_and_after_saving(name, sample_count, tolerance, run_directory, tmp_path):
    expected = json.loads((FIXTURES / "samples.json").read_text())[name]
    ifsgen.load(run_directory, "cpu").save(tmp_path / "saved")
    for path in run_directory, tmp_path / "saved":
        samples = ifsgen.load(path, "cpu").sample(sample_count, seed=7)
        np.testing.assert_allclose(samples[-2:], expected, atol=tolerance)


@pytest.mark.parametrize("name", ["stopped-cascade", "stopped-sinkhorn", "stopped-resnet"])
def test_stopped_run_resumes_from_its_checkpoint(name, run_directory):
    checkpoint = RunDirectory(run_directory).read_tensors(CHECKPOINT_FILE)[0]
    model = ifsgen.resume(run_directory, device="cpu")
    assert [row["step"] for row in model.history] == [0, 1, 2, 3, 4, 5, 6, 6]

    weights = model.system.state_dict()
    key = next(key for key in weights if key.endswith(("linear", "up.weight")))
    assert 0 < (weights[key] - checkpoint[f"block.{key}"]).abs().max() < 0.3
    reloaded = ifsgen.load(run_directory, "cpu")
    assert np.array_equal(model.sample(9, seed=0, steps=3), reloaded.sample(9, seed=0, steps=3))


@pytest.mark.parametrize("name", ["points", "contexts"])
def test_from_run_starts_at_released_weights(name, run_directory):
    original = ifsgen.load(run_directory)
    continued = ifsgen.fit(None, train={"from_run": run_directory, "steps": 0})
    np.testing.assert_allclose(continued.sample(9, seed=0, steps=3), original.sample(9, seed=0, steps=3), atol=1e-4)


def test_autoencoder_resumes_on_its_original_split(digits, tmp_path):
    """Format 1 separated duplicate rows. The current split would hold out images that the checkpoint has seen."""
    duplicated_images = digits[:100].repeat(2, 0)
    settings = {"autoencoder": {"steps": 4}, "train": {"steps": 0, "checkpoint_seconds": 0}, "held_out": 0.1}
    fit_until_crash(duplicated_images, tmp_path, "autoencoder", 3, **settings)
    directory = RunDirectory(tmp_path)
    directory.write_json("source.json", {"fingerprint": directory.read_json("source.json")["fingerprint"]})

    held_out_rows = ifsgen.resume(tmp_path, duplicated_images).data.split[-20:]
    assert list(held_out_rows) == list(np.random.default_rng(0).permutation(200)[:20])
    assert len(split_rows(duplicated_images, 0.1, 0)[1]) != 20
