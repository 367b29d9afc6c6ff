"""The memory check before an allocation, and the errors when an allocation fails regardless."""

import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import ifsgen
from ifsgen import IfsgenError
from ifsgen.runtime.memory import require_memory, translate_memory_errors
from tests.helpers.limits import set_resource_limit

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="these limits are read only on Linux")
GIGABYTE = 10**9


def assert_one_gigabyte_available(limit_name, device=None):
    """Assert that 0.5 GB is accepted, and that 1 GB exceeds the usable fraction of the limit `limit_name`."""
    require_memory(GIGABYTE / 2, "this", "do less", device)
    message = rf"this needs about 1.0 GB, and \d+ MB can be used .*{limit_name}.*; do less"
    with pytest.raises(IfsgenError, match=message):
        require_memory(GIGABYTE, "this", "do less", device)


@linux_only
@pytest.mark.parametrize(("limit", "usage_field", "flag"), [("RLIMIT_AS", "vms", "-v"), ("RLIMIT_DATA", "data", "-d")])
def test_require_memory_respects_ulimit(limit, usage_field, flag):
    used_bytes = getattr(psutil.Process().memory_info(), usage_field)
    with set_resource_limit(limit, used_bytes + GIGABYTE):
        assert_one_gigabyte_available(f"ulimit {flag}")


@linux_only
@pytest.mark.parametrize(
    ("membership", "limited_group", "limit_file", "no_limit", "usage_key"),
    [
        ("0::/job/step/hidden", "job", "memory.max", "max", "anon"),
        ("4:memory:/job/step/hidden", "memory/job", "memory.limit_in_bytes", 2**63 - 4096, "total_rss"),
    ],
    ids=["v2", "v1"],
)
def test_require_memory_respects_ancestor_cgroup(
    membership, limited_group, limit_file, no_limit, usage_key, tmp_path, monkeypatch
):
    limits = {tmp_path / limited_group: 3 * GIGABYTE, tmp_path / limited_group / "step": no_limit}
    for directory, limit in limits.items():
        directory.mkdir(parents=True)
        (directory / limit_file).write_text(f"{limit}\n")
        (directory / "memory.stat").write_text(f"file {GIGABYTE}\n{usage_key} {2 * GIGABYTE}\n")
    (tmp_path / "self").write_text(f"1:cpu:/\n{membership}\n")
    monkeypatch.setattr("ifsgen.runtime.memory.CGROUP_ROOT", tmp_path)
    monkeypatch.setattr("ifsgen.runtime.memory.CGROUP_MEMBERSHIP_FILE", tmp_path / "self")
    assert_one_gigabyte_available("container")


def test_require_memory_counts_free_and_cached_gpu_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (4 * 10**8, 80 * GIGABYTE))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 26 * 10**8)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 20 * 10**8)
    assert_one_gigabyte_available("GPU", torch.device("cuda", 0))


def raise_gpu_out_of_memory():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


@pytest.mark.parametrize(
    "exhaust_memory",
    [lambda: np.empty(2**58), lambda: torch.empty(2**58), raise_gpu_out_of_memory],
    ids=["numpy", "torch", "gpu"],
)
def test_out_of_memory_gives_one_line_error_and_resumable_run(exhaust_memory, command, monkeypatch):
    def exhaust_memory_at_step_5(_, row):
        if row["step"] == 5:
            exhaust_memory()

    monkeypatch.setattr("ifsgen.cli.training._write_results", lambda *_: None)
    monkeypatch.setattr("ifsgen.cli.monitors.ProgressBar.on_metrics", exhaust_memory_at_step_5)
    overrides = ("data=moons", "data.points=1000", "train.steps=9", "train.checkpoint_seconds=0")
    status, _, errors = command("train", *overrides, "out=run")
    assert status == 1
    assert errors.count("\n") == 1
    assert "out of memory" in errors
    assert Path("run/checkpoint.safetensors").exists()

    # A checkpoint that does not fit in memory must not be reported as damaged.
    with monkeypatch.context() as patch:
        patch.setattr("ifsgen.runtime.storage.compute_checksum", lambda *_: exhaust_memory())
        _, _, errors = command("train", "resume=run")
        assert "out of memory" in errors
    assert ifsgen.resume("run").history[-1]["step"] == 9


def test_other_runtime_errors_are_not_translated():
    with pytest.raises(RuntimeError, match="must match"), translate_memory_errors():
        torch.ones(2) + torch.ones(3)
