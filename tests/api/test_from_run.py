"""Continuing the training of a finished run with `train.from_run`."""

import shutil

import numpy as np
import pytest

import ifsgen
from ifsgen import IfsgenError
from tests.helpers.runs import fit_until_crash, have_equal_weights
from tests.helpers.scores import compute_outlier_fraction


@pytest.fixture(scope="module")
def source_run(moons, tmp_path_factory):
    directory = tmp_path_factory.mktemp("source_run")
    model = {"name": "resnet", "depth": 4, "anchors": 1}
    ifsgen.fit(moons, model, train={"steps": 30, "batch": 256}, seed=3, out=directory, store_data=True)
    return directory


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_training_starts_from_the_source_weights_and_improves_on_them(source_run, moons):
    original_files = read_files(source_run)
    source_model = ifsgen.load(source_run)
    assert have_equal_weights(ifsgen.fit(None, train={"from_run": source_run, "steps": 0}), source_model)

    continued_model = ifsgen.fit(None, train={"from_run": source_run, "steps": 300})
    assert np.array_equal(continued_model.data.split, source_model.data.split)
    source_outliers = compute_outlier_fraction(source_model.sample(4000, seed=0), moons)
    assert compute_outlier_fraction(continued_model.sample(4000, seed=0), moons) < 0.7 * source_outliers
    assert read_files(source_run) == original_files


def test_the_default_cascade_recovers_its_clusters_and_resumes(moons, tmp_path):
    ifsgen.fit(moons, out=tmp_path / "source")
    train = {"from_run": tmp_path / "source", "steps": 20, "checkpoint_seconds": 0}
    fit_until_crash(moons, tmp_path / "continued", "ifs", 9, train=train)

    model = ifsgen.resume(tmp_path / "continued")
    assert have_equal_weights(model, ifsgen.fit(moons, train=train))
    samples = model.sample(4000, seed=0)
    assert compute_outlier_fraction(samples, moons) < 0.03
    assert compute_outlier_fraction(moons, samples) < 0.03


@pytest.mark.parametrize(
    ("data_scale", "settings", "message"),
    [
        (2, {}, "trained on other data"),
        (1, {"model": "cascade"}, "whose name is not cascade"),
        (1, {"model": {"depth": 5}}, "whose depth is not 5"),
        (1, {"held_out": 0.4}, "reuses the split"),
    ],
)
def test_changes_to_the_data_or_the_model_are_rejected(data_scale, settings, message, source_run, moons):
    with pytest.raises(IfsgenError, match=message):
        ifsgen.fit(data_scale * moons, train={"from_run": source_run}, **settings)


def test_an_unfinished_source_run_is_rejected_before_anything_is_written(source_run, tmp_path):
    shutil.copytree(source_run, tmp_path / "unfinished", ignore=shutil.ignore_patterns("model.safetensors"))
    with pytest.raises(IfsgenError, match="finish that run with resume="):
        ifsgen.fit(None, train={"from_run": tmp_path / "unfinished"}, out=tmp_path / "continued")
    assert not (tmp_path / "continued").exists()


def test_the_command_needs_only_the_source_directory(source_run, command):
    status, _, errors = command("train", f"train.from_run={source_run}", "train.steps=2", "out=continued")
    assert status == 0, errors
    assert ifsgen.load("continued").config.model == ifsgen.load(source_run).config.model

    _, _, errors = command("train", f"train.from_run={source_run}", "data=moons", "out=other")
    assert "other data" in errors
