"""`config.yaml` and the report record what happened in a run, where that differs from its settings."""

import numpy as np
import pandas as pd
import pytest
import yaml
from torch import nn

import ifsgen
from ifsgen import systems
from ifsgen.latent.autoencoder import space
from tests.helpers.runs import fit_until_crash, have_equal_weights

HIGH_MEMORY_MODEL = {"name": "resnet", "depth": 1, "width": 8, "memory": 0.9}


def read_stored_config(directory):
    return yaml.safe_load((directory / "config.yaml").read_text(encoding="utf-8"))


@pytest.mark.parametrize("step_count", [0, 3])
def test_the_final_memory_is_recorded_and_reported(step_count, moons, tmp_path):
    ifsgen.fit(moons[:300], HIGH_MEMORY_MODEL, train={"steps": step_count}, out=tmp_path)
    model = ifsgen.load(tmp_path, data=moons[:300])
    final_memory = model.system.get_autoregressive_coefficient()
    assert final_memory < 0.8

    stored_config = read_stored_config(tmp_path)
    assert stored_config["model"]["layers"][0]["memory"] == pytest.approx(final_memory, rel=1e-7)
    note = f"model.memory fell from 0.9 to {final_memory:.4g} to meet contraction.target=0.9."
    assert note in stored_config["record"]["notes"]
    if step_count:
        ifsgen.write_report(model, tmp_path, block=20, blocks=2)
        assert note in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_run_whose_memory_fell_resumes_and_is_continued(moons, tmp_path):
    settings = {"train": {"steps": 4, "checkpoint_seconds": 0}, "store_data": True}
    fit_until_crash(moons[:300], tmp_path, "ifs", 3, HIGH_MEMORY_MODEL, **settings)
    resumed = ifsgen.resume(tmp_path)
    uninterrupted = ifsgen.fit(moons[:300], HIGH_MEMORY_MODEL, **settings)
    assert have_equal_weights(resumed, uninterrupted)
    assert resumed.config == uninterrupted.config
    assert resumed.notes == uninterrupted.notes

    continued = ifsgen.fit(None, train={"from_run": tmp_path, "steps": 0, "calibrate": False})
    assert continued.config.model == resumed.config.model
    assert not any("memory" in note for note in continued.notes)


def test_skipped_sharpening_is_recorded_and_its_note_survives_resuming(digits, tmp_path, monkeypatch):
    def raise_network_error(device):
        raise OSError

    monkeypatch.setattr(space, "load_feature_network", raise_network_error)
    settings = {"autoencoder": {"steps": 2, "sharpen": 2}, "train": {"steps": 1}, "store_data": True}
    fit_until_crash(digits[:100], tmp_path, "ifs", 1, **settings)
    ifsgen.resume(tmp_path)

    stored_config = read_stored_config(tmp_path)
    assert stored_config["autoencoder"]["sharpen"] == 0
    assert any("not sharpened" in note for note in stored_config["record"]["notes"])


def test_merged_duplicates_are_counted(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"kind": rng.choice(["a", "b"], 100), "mass": rng.normal(size=100)})
    with pytest.warns(UserWarning, match="duplicates"):
        model = ifsgen.fit(pd.concat([table] * 3), held_out=0.2, train={"steps": 0})
    model.save(tmp_path, store_data=True)

    assert read_stored_config(tmp_path)["record"]["merged_duplicates"] == 160
    assert "160 of the 240 training rows are duplicates and were merged." in ifsgen.load(tmp_path).notes


class ScalingExperts(systems.ModuleExperts):
    def shrink(self, factor):
        for layer in self.maps:
            layer.weight.data *= factor


@pytest.mark.parametrize(
    ("experts_class", "mode", "expected_notes"),
    [
        (systems.ModuleExperts, "project", ["the input of the modules in ModuleExperts is scaled by 0.3"]),
        (ScalingExperts, "project", ["the weights of ScalingExperts were rescaled"]),
        (systems.ModuleExperts, "none", []),
    ],
)
def test_a_note_says_that_a_users_module_was_rescaled(experts_class, mode, expected_notes, moons, registries):
    def build_expanding_system(dim):
        layer = nn.Linear(dim, dim)
        nn.init.eye_(layer.weight).data *= 2.5
        return systems.MixtureOfExperts(dim, experts_class([layer]))

    ifsgen.register("expanding", build_expanding_system)
    model = ifsgen.fit(moons[:300], "expanding", train={"steps": 0}, contraction={"mode": mode})
    notes = [note for note in model.notes if "contraction.target" in note]
    assert len(notes) == len(expected_notes)
    assert all(map(str.startswith, notes, expected_notes))
