"""The commands, with the arguments that users type."""

import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import ifsgen
from ifsgen import systems
from ifsgen.errors import format_override
from tests.conftest import ROOT

MOONS = ("data=moons", "data.points=1000", "train.steps=5")
DIGITS = ("autoencoder.steps=10", "train.steps=5")


def read_json(path):
    return json.loads(Path(path).read_text())


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


@pytest.fixture
def run_successfully(command):
    """Run a command, require the exit status 0, and return its stdout."""

    def run_command(*arguments):
        status, output, errors = command(*arguments)
        assert status == 0, errors
        return output

    return run_command


@pytest.fixture
def skip_report(monkeypatch):
    monkeypatch.setattr("ifsgen.cli.training._write_results", lambda *_: None)


def test_the_default_job_writes_a_complete_run_that_can_be_moved_and_reused(command, run_successfully):
    assert "Certified" in run_successfully("train", *DIGITS, "report.show_data=true")
    (run_directory,) = Path("runs").iterdir()
    run_directory.rename("moved")

    expected_files = {"config.yaml", "metrics.jsonl", "summary.safetensors", "split.npy", "samples.png", "report.html"}
    assert read_files("moved").keys() >= expected_files
    expected_keys = {"certified", "constant", "order", "bounds", "measured", "floor", "vacuous"}
    assert read_json("moved/bound.json").keys() >= expected_keys
    page = Path("moved/report.html").read_text()
    assert page.count("src=") >= 5
    assert page.count('src="data:image/png') == page.count("src=")
    assert "<script" not in page

    for file_name in ("x.npy", "x.png", "x.gif"):
        run_successfully("sample", "run=moved", "n=7", "seed=3", f"out={file_name}")
    assert np.array_equal(np.load("x.npy"), ifsgen.load("moved").sample(7, 3))
    assert Image.open("x.gif").n_frames > 1

    run_successfully("train", "autoencoder.from_run=moved", "train.steps=1", "seed=9", "data.store=true", "out=second")
    first_data = ifsgen.load("moved").data
    for name in ("latents", "held_out", "split"):
        assert np.array_equal(getattr(first_data, name), np.load(f"second/{name}.npy"))
    assert "other data" in command("train", "autoencoder.from_run=moved", "data=moons")[2]


def test_column_names_are_preserved_and_escaped(command, run_successfully, moons):
    names = ["<script>alert(1)</script>", "$\\bad{$"]
    pd.DataFrame(1e3 * moons[:1000], columns=names).to_csv("données (1).csv", sep=";", decimal=",", index=False)
    run_successfully("train", "data=points", 'data.path="données (1).csv"', "train.steps=5", "out=run")
    assert "<script" not in Path("run/report.html").read_text()

    run_successfully("sample", "run=run", "n=500", "out=x.csv")
    run_successfully("sample", "run=run", "n=50", "out=x.gif")
    samples = pd.read_csv("x.csv")
    assert list(samples) == names
    assert samples.std().to_numpy() == pytest.approx(1e3 * moons.std(0), rel=0.15)
    assert "overwrite=true" in command("sample", "run=run", "out=x.csv")[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "train.step=5"], "did you mean train.steps?"),
        (["train", "train.lr=0.1"], "no setting train.lr; use train.rate, the learning rate"),
        (["train", "+train.optimizer=adam"], "use train.optimiser"),
        (["train", "batch_size=8"], "use train.batch"),
        (["train", "+epochs=3"], "use train.steps"),
        (["train", "autoencoder.n_epochs=3"], "use autoencoder.steps"),
        (["train", "model.codes=64"], "no setting model.codes"),
        (["train", "model=mo"], "no architecture is registered as 'mo'; choose among"),
        (["train", "experiment=mo"], "there is no experiment=mo; choose among cascade_celeba"),
        (["train", "train.steps=many"], "train.steps=many"),
        (["train", "model.layers=4"], "takes a list in brackets, as in 'model.layers=[mixing,moe]'"),
        (["train", "train=4"], "set one of train.steps, "),
        (["train", "seed=null"], "seed takes an integer"),
        (["train", "hydra/launcher=x"], "no hydra/launcher=x"),
        (["train", "out=${x}"], "keep it as text"),
        (["train", "data.columns=[âge, b]"], """'data.columns=["âge",b]'"""),
        (["train", "autoencoder.from_run=few.npy"], "is a file, not a run directory"),
        (["train", "autoencoder.from_run=nowhere"], "not a run directory"),
        (["train", "seed=1,2"], "--multirun"),
        (["train", "data.path=a(1).csv"], "inner quotes"),
        (["train", "data=points", "data.path=missing.npy"], "does not exist"),
        (["train", "data=points", "data.path=inf.npy"], "row"),
        (["train", "data=points", "data.path=few.npy"], "too few points"),
        (["train", "model=resnet", "model.heads=2"], "model.heads does nothing"),
        (["train", "logger=tensorboard"], "choose among"),
        (["train", "imports=[no_such_module]"], "cannot import"),
        (["train", "report.features=timm/resnet18.a1_in1k", "data=moons"], "only to images"),
        (["train", "resume=nowhere"], "not a run directory"),
        (["train", "resume=nowhere", "train.steps=9"], "cannot change"),
        (["sample", "run=x", "out=x.npy", "+step=1"], "did you mean steps?"),
        (["sample", "out=x.npy"], "run is required"),
        (["sample", "run=nowhere", "out=x.txt"], "end its name"),
        (["sample", "run=nowhere", "out=x.ifs", "n=5"], "n does nothing for a .ifs file"),
        (["sample", "run=nowhere", "out=x.yaml", "steps=5"], "steps does nothing for a .yaml file"),
        (["report", "run=nowhere"], "not a run directory"),
        (["construct", "system=cantor", "k=90", "out=runs/phi"], "float64"),
    ],
)
def test_invalid_arguments_print_one_line_and_leave_no_run(arguments, message, command):
    np.save("inf.npy", np.r_[np.random.default_rng(0).random((99, 2)), [[np.inf, 1]]])
    np.save("few.npy", np.eye(3))
    status, _, errors = command(*arguments)
    assert status != 0
    assert message in errors
    assert errors.count("\n") == 1
    assert not list(Path().glob("runs/*/*"))


@pytest.mark.parametrize("option", ["+model.options.count=3", "+model.count=3"])
def test_a_registered_architecture_needs_no_preset_and_no_schema(option, run_successfully, registries, skip_report):
    def build_mixture(dim, count):
        return systems.MixtureOfExperts(dim, systems.MlpExperts(dim, count, 4))

    ifsgen.register("my_mixture", build_mixture, {"count": 2})
    run_successfully("train", *MOONS, "model=my_mixture", option, "out=run")
    assert ifsgen.load("run").system.experts.count == 3


def test_sampling_draws_a_new_seed_and_prints_it(run_successfully):
    run_successfully("train", *MOONS, "out=run")
    seed_override = run_successfully("sample", "run=run", "n=50", "out=a.npy").split()[-1]
    run_successfully("sample", "run=run", "n=50", "out=b.npy")
    assert not np.isin(np.load("a.npy"), np.load("b.npy")).all(1).any()
    run_successfully("sample", "run=run", "n=50", seed_override, "out=c.npy")
    assert np.array_equal(np.load("a.npy"), np.load("c.npy"))

    # A check uses the run's seed instead.
    check_arguments = ("check", "run=run", "system=sierpinski", "n=500", "k=2")
    first_output = run_successfully(*check_arguments)
    first_result = read_json("run/check.json")
    assert run_successfully(*check_arguments) == first_output
    assert read_json("run/check.json") == first_result


@pytest.mark.parametrize("directory", ["données (1)", "${oc.env:HOME}, 'b'"])
def test_the_printed_resume_hint_can_be_pasted(directory, command, run_successfully, monkeypatch, skip_report):
    with monkeypatch.context() as patch:
        patch.setattr("ifsgen.cli.monitors.ProgressBar.on_metrics", lambda *_: signal.raise_signal(signal.SIGINT))
        _, _, errors = command("train", *MOONS, "device=cpu", *shlex.split(format_override("out", directory)))
    resume_override, *other_overrides = shlex.split(errors.partition("continue with ")[2])
    assert other_overrides == ["device=cpu"]

    _, _, errors = command("sample", *shlex.split(format_override("run", directory)), "out=x.npy")
    assert shlex.split(errors.partition("finish that run with ")[2]) == [resume_override]

    run_successfully("train", resume_override, *other_overrides)
    assert Path(directory, "model.safetensors").exists()


def test_redirected_output_is_utf8_even_if_the_default_is_cp1252(tmp_path):
    arguments = [sys.executable, ROOT / "scripts/construct.py", "system=cantor", "k=1", "out=phi"]
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    process = subprocess.run(arguments, cwd=tmp_path, env=environment, capture_output=True)
    assert process.returncode == 0
    assert "φ_1 has width" in process.stdout.decode()


def test_an_existing_run_is_never_overwritten(command, run_successfully):
    run_successfully("train", *MOONS, "out=run")
    original_files = read_files("run")
    status, _, errors = command("train", *MOONS, "seed=1", "out=run")
    assert status == 1
    assert "already holds a run" in errors
    assert read_files("run") == original_files


def test_the_verdict_names_a_collapsed_model(run_successfully):
    assert "has collapsed" in run_successfully("train", *MOONS, "model=resnet", "model.skip=0.5", "out=run")


def test_the_report_of_an_uncertified_model_has_estimates_instead_of_bounds(run_successfully):
    output = run_successfully("train", *MOONS, "model=transformer", "model.bare=true", "out=run")
    assert "Uncertified" in output
    assert "where they started" in output
    assert read_json("run/bound.json")["bounds"] == {"paper": None, "k_step": None, "held_out": None}
    assert "Lyapunov exponent" in Path("run/report.html").read_text()


def test_a_divergent_model_is_reported_and_not_sampled(command, run_successfully):
    model = ifsgen.fit(np.random.default_rng(0).random((200, 2)), "moe", train={"steps": 0})
    model.system.experts.linear.data *= 100
    model.save("run", store_data=True)
    assert "chains diverge" in run_successfully("report", "run=run")
    assert "chains diverge" in command("sample", "run=run", "out=x.npy")[2]
    assert not Path("x.npy").exists()


@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "conf/experiment").glob("*.yaml")))
def test_every_experiment_preset_trains(name, run_successfully, monkeypatch, skip_report):
    def load_random_data(config, seed, allow_download):
        rng = np.random.default_rng(0)
        if config.name == "moons":
            return ifsgen.data.from_array(rng.random((400, 2)))
        return ifsgen.data.from_array(rng.integers(256, size=(60, 4, 4, 1), dtype=np.uint8))

    monkeypatch.setattr("ifsgen.data.load", load_random_data)
    overrides = ["train.steps=1", "report.block=2"]
    if name.startswith(("cascade", "latent")):
        overrides.append("autoencoder.steps=1")
    run_successfully("train", f"experiment={name}", *overrides, "out=run")
    assert list(Path("run").rglob("model.safetensors"))


def test_a_fractal_is_learned_checked_exported_and_constructed(command, run_successfully):
    data = ("data=fractal", "data.system=sierpinski", "data.points=10000")
    output = run_successfully("train", *data, "model=affine", "report.block=100", "out=run")
    assert "The model has 3 affine maps" in output

    assert "choose a system in 2-D" in command("check", "run=run", "system=cantor")[2]
    run_successfully("check", "run=run", "n=20000")
    result = read_json("run/check.json")
    assert result["passed"]
    assert result["accepted"]["4"] > 0.85
    assert result["covered"]["4"] == 1
    run_successfully("check", "run=run", "system=koch", "n=5000")
    assert not read_json("run/check.json")["passed"]
    assert Path("run/check.png").exists()

    run_successfully("sample", "run=run", "out=learned.ifs")
    run_successfully("construct", "system=learned.ifs", "k=3", "lift=true", "out=phi")
    assert ifsgen.constructor.load_indicator("phi/phi.safetensors").width == read_json("phi/construct.json")["width"]


@pytest.mark.parametrize("name", ["train", "sample", "report", "check", "construct"])
def test_help_imports_neither_torch_nor_numpy(name):
    arguments = [sys.executable, "-X", "importtime", ROOT / f"scripts/{name}.py", "--help"]
    process = subprocess.run(arguments, capture_output=True, text=True)
    assert f"ifsgen-{name}" in process.stdout
    assert " torch" not in process.stderr
    assert " numpy" not in process.stderr


def test_wandb_receives_the_config_the_metrics_the_bound_and_the_samples(command, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    status, _, errors = command("train", *MOONS, "logger=wandb", "out=run")
    assert status == 0
    assert "wandb failed" not in errors

    (log_path,) = Path("run/wandb").glob("offline-*/*.wandb")
    for key in (b"contraction", b"ifs/loss", b"bound/held_out"):
        assert key in log_path.read_bytes()
    assert list(log_path.parent.rglob("samples*.png"))


def test_a_wandb_failure_gives_one_warning_and_the_run_finishes(command, monkeypatch):
    monkeypatch.setattr("wandb.init", lambda **_: 1 / 0)
    status, _, errors = command("train", *MOONS, "logger=wandb", "out=run")
    assert status == 0
    assert errors.count("wandb failed") == 1
    assert Path("run/report.html").exists()


def test_features_that_cannot_be_fetched_stop_the_job_before_training(command, monkeypatch):
    def raise_network_error(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(pytest.importorskip("timm"), "create_model", raise_network_error)
    _, _, errors = command("train", *DIGITS, "report.features=timm/tiny", "out=run")
    assert "check the network connection" in errors
    assert not Path("run").exists()


def test_pretrained_features_are_loaded_only_on_request_and_named_in_the_verdict(run_successfully, monkeypatch):
    timm = pytest.importorskip("timm")
    create_model = timm.create_model
    requests = []

    def create_untrained_model(name, pretrained, **options):
        requests.append((name, pretrained))
        return create_model("mobilenetv3_small_050", **options)

    monkeypatch.setattr(timm, "create_model", create_untrained_model)
    output = run_successfully("train", *DIGITS, "data.held_out=0.02", "report.features=timm/tiny", "out=run")
    assert "Fréchet distance on timm/tiny" in output
    assert read_json("run/bound.json")["frechet"]["samples"] > 0

    run_successfully("report", "run=run")  # this must ignore the stored report.features
    assert set(requests) == {("hf-hub:timm/tiny", True)}
    assert read_json("run/bound.json")["frechet"] is None
