"""Fixtures for all tests."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings
from sklearn.datasets import load_digits, make_moons
from threadpoolctl import threadpool_limits

from ifsgen import cli
from ifsgen.api.registration import REGISTRIES

ROOT = Path(__file__).parent.parent

# Two workers share the machine, and a second thread in each would only make them wait for each other.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # for the commands that tests start
    threadpool_limits(1)
    torch.set_num_threads(1)

# Neither a deadline nor the health check on speed may fail a test on a busy machine.
settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")


@pytest.fixture(autouse=True, scope="module")
def visible_devices():
    """Hide any GPU, also from the commands that tests start. Only a CPU repeats its training exactly."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: False)
        patch.setenv("CUDA_VISIBLE_DEVICES", "-1")
        yield


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def registries(monkeypatch):
    """Undo the test's calls of `ifsgen.register`."""
    for registry in REGISTRIES.values():
        monkeypatch.setattr(registry, "added", {})


@pytest.fixture
def generator():
    return torch.Generator().manual_seed(0)


@pytest.fixture(scope="session")
def moons():
    return make_moons(4000, noise=0.05, random_state=0)[0]


@pytest.fixture(scope="session")
def digits():
    return (load_digits().images[:400, :, :, None] * 15).astype(np.uint8)


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Run a command in this process, from an empty directory, and return its exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")

    def run_command(name, *overrides):
        monkeypatch.setattr(sys, "argv", [name, *map(str, overrides)])
        status = 0
        try:
            getattr(cli, name)()
        except SystemExit as exit_request:
            status = exit_request.code
        return status, *capsys.readouterr()

    return run_command


@pytest.fixture
def spawn(tmp_path):
    """Start `scripts/train.py` as its own process."""
    processes = []

    def start_training(*overrides, **options):
        arguments = [sys.executable, ROOT / "scripts/train.py", *overrides]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
        processes.append(subprocess.Popen(arguments, cwd=tmp_path, **pipes, **options))
        return processes[-1]

    yield start_training
    for process in processes:
        process.kill()
        process.communicate()
