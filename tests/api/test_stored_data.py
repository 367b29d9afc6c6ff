"""A finished run holds no rows. It samples without them, and reads its source again for whatever needs them."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ifsgen
from ifsgen import IfsgenError
from ifsgen.api import job
from tests.conftest import ROOT
from tests.helpers.runs import fit_until_crash

SHORT_TRAINING = {"steps": 2}
FILES_WITHOUT_ROWS = {"config.yaml", "data.json", "metrics.jsonl", "split.npy"} | {
    f"{name}.safetensors" for name in ("model", "space", "summary")
}


def list_files(directory):
    return {path.name for path in directory.iterdir()} - {".lock", "source.json"}


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    color = rng.choice(["red", "green", "blue"], 600)
    side = np.where(color == "red", "left", rng.choice(["left", "right"], 600))
    return pd.DataFrame({"color": color, "side": side, "mass": rng.normal(size=600).round(4)})


@pytest.fixture(scope="module")
def table_run(table, tmp_path_factory):
    directory = tmp_path_factory.mktemp("table_run")
    return ifsgen.fit(table, train=SHORT_TRAINING, out=directory), directory


def test_finished_and_saved_runs_hold_no_rows(table_run, tmp_path):
    model, directory = table_run
    model.save(tmp_path / "saved")
    ifsgen.load(directory).save(tmp_path / "saved_again")
    for path in directory, tmp_path / "saved", tmp_path / "saved_again":
        assert list_files(path) == FILES_WITHOUT_ROWS
        assert ifsgen.load(path).bound() == model.bound()


def test_rows_are_stored_on_request(table_run, tmp_path):
    model, _ = table_run
    model.save(tmp_path, store_data=True)
    loaded_model = ifsgen.load(tmp_path)
    assert loaded_model.config.data.store
    assert np.array_equal(loaded_model.data.latents, model.data.latents)


@pytest.mark.parametrize("given", [None, {"color": ["red", "blue"]}, {"color": "green", "side": "right"}])
def test_a_table_gives_the_same_samples_without_its_rows(given, table_run):
    model, directory = table_run
    assert ifsgen.load(directory).sample(50, seed=1, given=given).equals(model.sample(50, seed=1, given=given))


def test_a_joint_condition_that_no_row_meets_is_rejected_without_the_rows(table_run):
    with pytest.raises(IfsgenError, match="fewer than 5 training rows"):
        ifsgen.load(table_run[1]).sample(5, given={"color": "red", "side": "right"})


def test_the_copies_of_a_row_do_not_put_its_values_in_the_summary():
    points = np.random.default_rng(0).normal(size=(100, 2)).round(5).repeat(10, 0)
    assert ifsgen.fit(points, space="points", train={"steps": 0}).data.summary.value_counts == {}


def test_saved_bounds_are_not_given_for_other_weights_or_settings(table_run):
    model = ifsgen.load(table_run[1])
    with pytest.raises(IfsgenError, match=r"came from Python; pass it as ifsgen.load\(path, data="):
        model.bound(confidence=0.99)

    next(model.system.parameters()).data += 0.01
    with pytest.raises(IfsgenError, match="came from Python"):
        model.bound()


def test_supplied_data_is_verified_and_encoded_as_in_training(table_run, table):
    model, directory = table_run
    data = ifsgen.load(directory, data=table).data
    for name in ("latents", "held_out", "examples", "split"):
        assert np.array_equal(getattr(data, name), getattr(model.data, name))

    with pytest.raises(IfsgenError, match="data has changed"):
        ifsgen.load(directory, data=table[::-1])


def test_labels_that_the_nearest_rows_decide_need_the_data_and_the_labels(moons, tmp_path):
    points = moons[:500]
    labels = (points[:, 0] > 0).astype(int)
    model = ifsgen.fit(points, "moe", labels=labels, train={"steps": 0}, out=tmp_path)
    assert list_files(tmp_path) == FILES_WITHOUT_ROWS
    assert ifsgen.load(tmp_path).labels == [0, 1]

    with pytest.raises(IfsgenError, match="came from Python"):
        ifsgen.load(tmp_path).sample(9, given={"label": 1})
    with pytest.raises(IfsgenError, match="pass labels="):
        ifsgen.load(tmp_path, data=points).sample(9, given={"label": 1})
    samples = ifsgen.load(tmp_path, data=points, labels=labels).sample(9, seed=0, given={"label": 1})
    assert np.array_equal(samples, model.sample(9, seed=0, given={"label": 1}))


def test_commands_sample_without_the_source_and_report_with_it(moons, command):
    np.save("points.npy", moons[:300])
    assert command("train", "data=points", "data.path=points.npy", "train.steps=0", "out=run")[0] == 0
    figures = Path("run/bound.json").read_text()
    Path("points.npy").rename("moved.npy")

    for file_name in ("x.csv", "x.png", "x.gif"):
        assert command("sample", "run=run", "n=20", "steps=2", f"out={file_name}")[0] == 0
    _, _, errors = command("report", "run=run")
    assert "points.npy does not exist" in errors
    assert "If it has moved" in errors

    ifsgen.write_report(ifsgen.load("run", data="moved.npy"), "new_report")
    assert Path("new_report/bound.json").read_text() == figures

    np.save("points.npy", moons[1:301])
    assert "data has changed" in command("train", "train.from_run=run", "out=continued")[2]
    Path("moved.npy").replace("points.npy")
    assert command("train", "train.from_run=run", "train.steps=0", "out=continued")[0] == 0


def test_a_table_is_plotted_without_its_rows(table_run, command):
    assert command("sample", f"run={table_run[1]}", "n=200", "out=x.png")[0] == 0


@pytest.mark.parametrize(
    ("name", "row_plots"), [("images", {"data", "neighbours", "reconstructions"}), ("resnet", {"neighbours"})]
)
def test_reports_plot_rows_only_on_request(name, row_plots):
    model = ifsgen.load(ROOT / "tests/fixtures/format-2" / name)
    assessment = model.modality.assess(model.sampler, model.config.report)
    assert row_plots <= model.modality.plot_for_report(model.sampler, assessment).keys()
    model.config.data.store = False
    assert row_plots.isdisjoint(model.modality.plot_for_report(model.sampler, assessment))


def test_a_fractal_image_is_rendered_without_its_mask(tmp_path):
    model = ifsgen.load(ROOT / "tests/fixtures/format-2/picture")
    model.save(tmp_path)
    assert list_files(tmp_path) == FILES_WITHOUT_ROWS
    assert np.array_equal(ifsgen.load(tmp_path).render(), model.render())


def test_a_stopped_run_keeps_its_rows_until_it_finishes(moons, tmp_path, monkeypatch):
    fit_until_crash(moons[:300], tmp_path / "stopped", "ifs", 1, train=SHORT_TRAINING)
    shutil.copytree(tmp_path / "stopped", tmp_path / "killed_at_the_end")
    with monkeypatch.context() as patch:
        patch.setattr(job, "_delete_stored_rows", lambda *_: None)
        ifsgen.resume(tmp_path / "killed_at_the_end")

    for directory in tmp_path / "stopped", tmp_path / "killed_at_the_end":
        assert "latents.npy" in list_files(directory)
        ifsgen.resume(directory)
        assert list_files(directory) == FILES_WITHOUT_ROWS
