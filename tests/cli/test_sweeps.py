"""Sweeps (`--multirun`): a rejected, failed or interrupted job loses no work and does not affect the others."""

import os
import signal
import sys
import time
import weakref
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import ifsgen
from ifsgen.runtime.storage import CHECKPOINT_FILE, RunDirectory

MOONS = ("data=moons", "data.points=1000")
POLL_SECONDS = 0.05


def test_a_sweep_continues_after_a_rejected_job_and_gets_one_report(command):
    sweep = ("contraction.target=2,0.05,0.5", "seed=0,1")
    status, _, errors = command("train", "-m", *MOONS, "train.steps=5", "model=moe", *sweep, "out=sweep")
    assert status == 1
    assert "contraction.target is 2" in errors

    assert command("report", "run=sweep")[0] == 0
    assert Path("sweep/report.html").read_text().count("contraction.target=0.05") == 2
    assert Path("sweep/sweep.png").exists()


def test_a_sweep_runs_in_parallel(spawn, tmp_path):
    launcher = ("hydra/launcher=joblib", "hydra.launcher.n_jobs=2")
    process = spawn("-m", *MOONS, "train.steps=5", "seed=0,1", *launcher, "out=sweep")
    _, errors = process.communicate()
    assert "Traceback" not in errors
    assert process.returncode == 0
    assert [ifsgen.load(tmp_path / "sweep" / name).config.seed for name in "01"] == [0, 1]


@pytest.mark.parametrize("existing_file", ["notes.txt", "7/config.yaml"])
def test_a_sweep_rejects_a_directory_that_is_in_use(existing_file, command):
    Path("sweep/7").mkdir(parents=True)
    for path in Path("sweep", existing_file), Path("sweep/multirun.yaml"):
        path.write_text("mine")

    status, _, errors = command("train", "-m", *MOONS, "train.steps=0", "seed=0,1", "out=sweep")
    assert status == 1
    assert errors.count("\n") == 1
    assert "not an empty directory" in errors
    assert Path("sweep/multirun.yaml").read_text() == "mine"
    assert not Path("sweep/0").exists()


def test_every_failed_job_is_reported_and_frees_its_tensors(command, monkeypatch):
    tensor_references = []
    was_alive_in_next_job = []

    def raise_error(config, *_, **__):
        was_alive_in_next_job.extend(reference() is not None for reference in tensor_references)
        weights = torch.zeros(3)
        tensor_references.append(weakref.ref(weights))
        raise ZeroDivisionError(f"with seed {config.seed}")

    monkeypatch.setattr("ifsgen.api.job.run_job", raise_error)
    _, _, errors = command("train", "-m", "contraction.target=2,3", "out=sweep")
    assert errors.count("error in job") == 2

    status, _, errors = command("train", "-m", "seed=5,6", "out=sweep")  # the rejected sweep left the directory usable
    assert status == 1
    assert was_alive_in_next_job == [False]
    for text in ("job 0", "with seed 5", "job 1", "with seed 6"):
        assert text in errors


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize(
    ("seeds", "worker_count", "signal_number", "signals_process_group"),
    [("0,1", 3, signal.SIGINT, True), ("0,1,2,3,4,5", 2, signal.SIGTERM, False)],
    ids=["Ctrl-C with an idle worker", "SIGTERM with queued jobs"],
)
def test_an_interrupted_parallel_sweep_checkpoints_every_running_job(
    seeds, worker_count, signal_number, signals_process_group, spawn, tmp_path
):
    job = (*MOONS, "model=moe", "train.start=random", "train.steps=1000000000", "train.checkpoint_seconds=inf")
    launcher = ("hydra/launcher=joblib", f"hydra.launcher.n_jobs={worker_count}")
    process = spawn("-m", *job, f"seed={seeds}", *launcher, "out=sweep", start_new_session=True)
    runs = [RunDirectory(tmp_path / "sweep" / name) for name in "01"]
    try:
        while not all(run.read_metrics() for run in runs):
            assert process.poll() is None, process.communicate()
            time.sleep(POLL_SECONDS)
        send_signal = os.killpg if signals_process_group else os.kill
        send_signal(process.pid, signal_number)
        _, errors = process.communicate()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    assert process.returncode == 128 + signal_number
    assert "Traceback" not in errors
    for run in runs:
        assert run.has_file(CHECKPOINT_FILE)
        assert f"continue with resume={run.path}" in errors
    assert len(list(tmp_path.glob("sweep/*/config.yaml"))) == 2
