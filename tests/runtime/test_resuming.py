"""A run that is interrupted by a crash, a full disk or a signal resumes to the weights of an uninterrupted run."""

import errno
import os
import signal
import subprocess
import sys

import pytest

import ifsgen
from ifsgen import IfsgenError
from ifsgen.runtime.storage import CHECKPOINT_FILE, RunDirectory
from tests.helpers.runs import CHECKPOINTED_SETTINGS, fit_until_crash, have_equal_weights

CHECKPOINTED_TRAINING = CHECKPOINTED_SETTINGS["train"]

# The train command, which pauses after it records a given step until it reads a line from standard input.
PAUSING_SCRIPT = """
import os, sys
from ifsgen import cli
from ifsgen.runtime.loop import Session

record_metrics = Session.record_metrics

def record_metrics_and_pause(session, row):
    record_metrics(session, row)
    if row["step"] == int(os.environ["PAUSE_STEP"]):
        print("paused", flush=True)
        sys.stdin.readline()

Session.record_metrics = record_metrics_and_pause
cli.train()
"""


@pytest.fixture
def start_paused_job(tmp_path):
    """Return a function that starts the train command in a subprocess, and returns it when it has paused."""
    processes = []
    script = tmp_path / "pausing_train.py"
    script.write_text(PAUSING_SCRIPT)

    def start_job(pause_step, *overrides):
        process = subprocess.Popen(
            [sys.executable, script, *overrides],
            cwd=tmp_path,
            env=os.environ | {"PAUSE_STEP": str(pause_step)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
        )
        processes.append(process)
        assert "paused\n" in process.stdout, process.stderr.read()  # This reads up to that line.
        return process

    yield start_job
    for process in processes:
        with process:
            process.kill()


@pytest.mark.parametrize(
    ("stage", "step"), [("autoencoder", 0), ("autoencoder", 7), ("ifs", 0), ("ifs", 7), ("ifs", 12)]
)
def test_resumed_run_equals_uninterrupted_run(stage, step, digits, tmp_path):
    fit_until_crash(digits, tmp_path, stage, step, **CHECKPOINTED_SETTINGS)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"incomplete')

    resumed = ifsgen.resume(tmp_path, digits)

    uninterrupted = ifsgen.fit(digits, **CHECKPOINTED_SETTINGS)
    assert have_equal_weights(resumed, uninterrupted)
    assert [row["step"] for row in ifsgen.load(tmp_path).history] == [row["step"] for row in uninterrupted.history]
    assert not list(tmp_path.glob("checkpoint*"))


@pytest.mark.parametrize("model", ["gated_moe", "resnet_softplus", "transformer"])
def test_other_architectures_resume_exactly(model, moons, tmp_path):
    fit_until_crash(moons, tmp_path, "ifs", 7, model, train=CHECKPOINTED_TRAINING)
    assert have_equal_weights(ifsgen.resume(tmp_path), ifsgen.fit(moons, model, train=CHECKPOINTED_TRAINING))


def test_resuming_with_other_data_is_rejected(digits, tmp_path):
    fit_until_crash(digits, tmp_path, "autoencoder", 7, **CHECKPOINTED_SETTINGS)
    with pytest.raises(IfsgenError, match="data has changed"):
        ifsgen.resume(tmp_path, digits[::-1])


def test_full_disk_and_damaged_checkpoint_leave_valid_checkpoint(moons, tmp_path, monkeypatch):
    def raise_no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    class FillDiskAtStep7(ifsgen.Callback):
        def on_metrics(self, row):
            if row["step"] == 7:
                monkeypatch.setattr(os, "fsync", raise_no_space)

    with pytest.raises(IfsgenError, match=r"checkpoint.safetensors \(No space left"):
        ifsgen.fit(moons, out=tmp_path, callbacks=[FillDiskAtStep7()], train=CHECKPOINTED_TRAINING)
    monkeypatch.undo()
    _, info = RunDirectory(tmp_path).read_tensors(CHECKPOINT_FILE)
    assert info["step"] == 6

    checkpoint = tmp_path / CHECKPOINT_FILE
    checkpoint.write_bytes(checkpoint.read_bytes()[:-4] + b"oops")
    with pytest.raises(IfsgenError, match=r"damaged.*delete it"):
        ifsgen.resume(tmp_path)

    checkpoint.unlink()
    assert have_equal_weights(ifsgen.resume(tmp_path), ifsgen.fit(moons, train=CHECKPOINTED_TRAINING))


def test_running_job_holds_lock_and_resumes_exactly_after_signals(start_paused_job, command, tmp_path):
    overrides = ("data=moons", "data.points=1000", "train.steps=60", "model=moe", "train.batch=128")
    process = start_paused_job(0, *overrides, "out=run")
    _, _, errors = command("train", "resume=run")
    assert "another job is writing" in errors
    process.kill()
    process.wait()

    for stop_signal, pause_step in (signal.SIGINT, 18), (signal.SIGTERM, 36):
        process = start_paused_job(pause_step, "resume=run")
        process.send_signal(stop_signal)
        _, errors = process.communicate("\n")
        assert process.returncode == 128 + stop_signal
        assert "continue with resume=run" in errors
        _, info = RunDirectory(tmp_path / "run").read_tensors(CHECKPOINT_FILE)
        assert info["step"] == pause_step + 1

    status, _, _ = command("train", "resume=run")
    assert status == 0
    status, _, _ = command("train", *overrides, "out=uninterrupted")
    assert status == 0
    assert have_equal_weights(ifsgen.load("run"), ifsgen.load("uninterrupted"))
