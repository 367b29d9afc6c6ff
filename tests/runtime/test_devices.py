"""Device selection and chunk sizes. The GPUs are mocked."""

from types import SimpleNamespace

import pytest
import torch

from ifsgen import IfsgenError
from ifsgen.runtime.devices import get_chunk_size, select_device
from ifsgen.runtime.distributed import join_process_group


@pytest.fixture
def single_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)


@pytest.mark.parametrize(("memory_gib", "multiple"), [(2, 8), (8, 32), (80, 64)])
def test_chunk_size_grows_with_gpu_memory(memory_gib, multiple, monkeypatch):
    properties = SimpleNamespace(total_memory=memory_gib * 2**30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    assert get_chunk_size(1000, torch.device("cuda", 0)) == 1000 * multiple
    assert get_chunk_size(1000, torch.device("cpu")) == 1000


def test_gpu_without_kernels_is_not_selected(single_gpu, monkeypatch):
    def raise_missing_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nSearch for…")

    monkeypatch.setattr(torch, "ones", raise_missing_kernel)
    with pytest.warns(UserWarning, match="no kernel image.*the CPU is used"):
        assert select_device("auto") == torch.device("cpu")
    with pytest.raises(IfsgenError, match=r"no kernel image.*device=cpu"):
        select_device("cuda")


def test_two_processes_on_one_gpu_are_rejected(single_gpu, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(IfsgenError, match="--nproc_per_node=1"), join_process_group(torch.device("cuda", 0)):
        pass
