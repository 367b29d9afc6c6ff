"""A failed job leaves either no run directory or a resumable one, and a missing file is reported with a remedy."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

import ifsgen
from ifsgen import IfsgenError
from ifsgen.config import Config
from ifsgen.runtime.storage import RunDirectory
from tests.helpers.limits import set_resource_limit


@pytest.mark.skipif(sys.platform == "win32", reason="needs RLIMIT_FSIZE")
@pytest.mark.parametrize(("max_file_bytes", "is_resumable"), [(0, False), (4000, True)])
def test_run_can_be_restarted_or_resumed_after_failed_write(max_file_bytes, is_resumable, moons, tmp_path):
    run_directory = tmp_path / "run"
    with pytest.raises(IfsgenError, match="cannot write"), set_resource_limit("RLIMIT_FSIZE", max_file_bytes):
        ifsgen.fit(moons, out=run_directory, train={"steps": 1})
    assert run_directory.exists() == is_resumable

    if is_resumable:
        ifsgen.resume(run_directory, moons)
    else:
        ifsgen.fit(moons, out=run_directory, train={"steps": 1})
    assert ifsgen.load(run_directory).history[-1]["step"] == 1


def test_rejected_job_removes_directory_when_held_lock_cannot_be_deleted(moons, tmp_path, monkeypatch):
    """Simulate Windows, where only filelock can delete the lock file, on release."""
    original_unlink = Path.unlink

    def unlink_unless_lock(path, missing_ok=False):
        if path.name == ".lock":
            raise PermissionError("in use")
        original_unlink(path, missing_ok)

    class SelfDeletingLock(FileLock):
        def release(self, force=False):
            super().release(force)
            if os.path.exists(self.lock_file):
                os.remove(self.lock_file)

    monkeypatch.setattr(Path, "unlink", unlink_unless_lock)
    monkeypatch.setattr("ifsgen.runtime.storage.FileLock", SelfDeletingLock)
    with pytest.raises(IfsgenError, match="too few points"):
        ifsgen.fit(moons[:3], out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_missing_file_error_names_remedy(moons, tmp_path):
    ifsgen.fit(moons, out=tmp_path / "run", train={"steps": 0}, store_data=True)
    with pytest.raises(IfsgenError, match="name one of the runs in it"):
        ifsgen.load(tmp_path)

    (tmp_path / "run/latents.npy").unlink()
    with pytest.raises(IfsgenError, match="is missing; restore a copy"):
        ifsgen.load(tmp_path / "run")


def test_a_config_that_is_truncated_anywhere_is_named(tmp_path):
    directory = RunDirectory(tmp_path)
    directory.write_config(Config(seed=12))
    content = (tmp_path / "config.yaml").read_bytes()
    for length in range(len(content) - 1, 0, -11):
        (tmp_path / "config.yaml").write_bytes(content[:length])
        with pytest.raises(IfsgenError, match=r"config.yaml is (truncated|damaged)"):
            ifsgen.load(tmp_path)


def test_storage_does_not_import_torch():
    script = "import sys, ifsgen.runtime.storage; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
