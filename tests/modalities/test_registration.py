"""Selecting a modality, and adding one from outside the package."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import ifsgen
from ifsgen import IfsgenError
from ifsgen.modalities import MODALITIES


class FlattenedSpace(ifsgen.Space):
    def to_codes(self, values):
        return values.reshape(len(values), -1)

    def from_codes(self, codes):
        return codes.numpy().reshape(-1, *self.shape)


class SequenceModality(ifsgen.Modality):
    """Real-valued sequences of shape `(N, T, C)`."""

    row_rank = 2
    default_space = FlattenedSpace

    def accepts_input(self, data):
        return isinstance(data, np.ndarray) and data.ndim == 3 and data.dtype.kind == "f"

    def plot_samples(self, sampler, samples):
        """Draw the first channel as a heat map with one row per sequence."""
        return Image.fromarray(np.clip(128 + 32 * samples[:, :, 0], 0, 255).astype(np.uint8))


@pytest.fixture
def random_walks():
    return np.random.default_rng(0).normal(size=(1000, 4, 2)).cumsum(1)


@pytest.fixture
def sequence_model(random_walks, registries):
    ifsgen.register("sequences", SequenceModality)
    return ifsgen.fit(random_walks, train={"steps": 2}, report={"block": 20, "blocks": 2})


def test_a_registered_modality_fits_saves_loads_samples_and_reports(sequence_model, random_walks, tmp_path):
    sequence_model.save(tmp_path)
    model = ifsgen.load(tmp_path, data=random_walks)
    assert model.modality.name == "sequences"
    assert model.config.space.name == "sequences"

    samples = model.sample(4000, seed=0)
    assert np.array_equal(samples, sequence_model.sample(4000, seed=0))
    np.testing.assert_allclose(samples.var(0), random_walks.var(0), rtol=0.2)
    np.testing.assert_allclose(model.decode(model.encode(random_walks)), random_walks, atol=1e-5)
    with pytest.raises(IfsgenError, match="was trained on"):
        model.bound(random_walks)

    assessment = ifsgen.write_report(model, tmp_path)
    assert assessment.bound.lower < assessment.bound.best
    assert json.loads((tmp_path / "bound.json").read_text())["verdict"] == assessment.verdict()
    expected_plot = model.modality.plot_samples(model.sampler, model.sample(100, seed=model.config.seed))
    assert np.array_equal(Image.open(tmp_path / "samples.png"), expected_plot)
    assert "data:image/png" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_the_commands_work_on_a_registered_modality(sequence_model, command):
    sequence_model.save("run")
    for file_name in ("samples.npy", "samples.png", "chains.gif"):
        status, _, errors = command("sample", "run=run", "n=7", "seed=3", f"out={file_name}")
        assert status == 0, errors
    assert np.array_equal(np.load("samples.npy"), sequence_model.sample(7, seed=3))
    assert Image.open("chains.gif").n_frames > 1

    assert "these samples are sequences" in command("sample", "run=run", "out=samples.csv")[2]
    assert not Path("samples.csv").exists()
    assert "a model of sequences" in command("check", "run=run")[2]


def test_a_run_of_an_unregistered_modality_names_the_remedy(sequence_model):
    del MODALITIES.added["sequences"]
    with pytest.raises(IfsgenError, match=r"no modality takes rows of shape \(4, 2\); register one"):
        sequence_model.sample(1)


def test_built_in_modalities_are_derived_from_the_stored_run(moons, digits, registries, tmp_path):
    ifsgen.register("sequences", SequenceModality)  # which must not capture other data
    table = pd.DataFrame({"x": moons[:200, 0], "sign": np.where(moons[:200, 1] > 0, "positive", "negative")})
    triangle = Image.fromarray(np.pad(255 * np.tri(32, dtype=np.uint8), 16))
    cases = {
        "points": (moons[:200], {}),
        "table": (table, {}),
        "images": (digits[:100, :, :, 0], {"autoencoder": {"steps": 1}}),
        "fractal_image": (triangle, {"model": "cascade"}),
    }
    for name, (data, settings) in cases.items():
        ifsgen.fit(data, train={"steps": 0}, out=tmp_path / name, **settings)
        assert ifsgen.load(tmp_path / name).modality.name == name
