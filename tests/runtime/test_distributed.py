"""Jobs of two processes under `torchrun`, which communicate over the loopback interface."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import ifsgen
from tests.conftest import ROOT
from tests.helpers.scores import compute_outlier_fraction

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's name of the loopback interface")

# The train command, which also saves each rank's weights. Its fake clock runs twice as fast on rank 1, so the ranks
# take equally many steps only if they follow the progress of rank 0.
WEIGHT_SAVING_SCRIPT = """
import os
import pytest
import torch
from ifsgen import cli
from ifsgen.api import job
from tests.helpers.clock import install_fake_clock

rank = int(os.environ["RANK"])
run_job = job.run_job

def run_job_and_save_weights(*arguments, **options):
    model = run_job(*arguments, **options)
    weights = model.system.state_dict() | model.data.space.to_tensors()
    torch.save({key: tensor.clone() for key, tensor in weights.items()}, f"weights{rank}.pt")
    return model

job.run_job = run_job_and_save_weights
install_fake_clock(pytest.MonkeyPatch(), tick_seconds=0.003 * (1 + rank))
cli.train()
"""


def train_with_two_processes(working_directory, script, *overrides):
    """Run `script` under `torchrun`, and return the model of the one run directory that it writes."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    python_path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    result = subprocess.run(
        [*torchrun, "--nproc_per_node=2", script, "device=cpu", *overrides],
        cwd=working_directory,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": python_path},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    (run_directory,) = (working_directory / "runs").iterdir()
    return ifsgen.load(run_directory)


def test_ranks_have_identical_weights_after_both_stages(tmp_path):
    (tmp_path / "train.py").write_text(WEIGHT_SAVING_SCRIPT)
    model = train_with_two_processes(tmp_path, "train.py", "autoencoder.steps=20", "train.seconds=1")
    assert model.history[-1]["step"] > 0

    first_weights = torch.load(tmp_path / "weights0.pt")
    second_weights = torch.load(tmp_path / "weights1.pt")
    for key, tensor in first_weights.items():
        assert torch.equal(tensor, second_weights[key]), key


def test_two_processes_match_sample_quality_of_one(moons, tmp_path):
    np.save(tmp_path / "moons.npy", moons)
    overrides = ("data=points", "data.path=moons.npy", "train.start=random", "train.steps=300")
    samples = train_with_two_processes(tmp_path, ROOT / "scripts/train.py", *overrides).sample(4000, seed=0)
    baseline = ifsgen.fit(moons, train={"start": "random", "steps": 300}).sample(4000, seed=0)
    assert compute_outlier_fraction(samples, moons) < compute_outlier_fraction(baseline, moons) + 0.01
    assert compute_outlier_fraction(moons, samples) < compute_outlier_fraction(moons, baseline) + 0.01
