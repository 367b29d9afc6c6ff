"""Data-parallel jobs under `torchrun`.

Every function here also works in a single process. The ones that communicate are collective operations: every rank
must call them, in the same order.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache

import torch
from torch import Tensor, distributed, nn

from ifsgen.errors import IfsgenError


@contextmanager
def join_process_group(device: torch.device) -> Iterator[None]:
    """Initialize the default process group inside the `with` block, if `torchrun` started several processes.

    Raises:
        IfsgenError: If `device` is a GPU and this machine has fewer GPUs than processes.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or distributed.is_initialized():
        yield
        return

    if device.type == "cuda":
        local_process_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        gpu_count = torch.cuda.device_count()
        if local_process_count > gpu_count:
            raise IfsgenError(
                f"{local_process_count} processes need a GPU each, and this machine has {gpu_count}; "
                f"use --nproc_per_node={gpu_count}, or device=cpu."
            )
        torch.cuda.set_device(device)

    distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        _get_cpu_group.cache_clear()
        distributed.destroy_process_group()


def get_rank() -> int:
    """Return the index of this process, which is 0 in a single-process job."""
    return distributed.get_rank() if distributed.is_initialized() else 0


def get_world_size() -> int:
    """Return the number of processes in the job."""
    return distributed.get_world_size() if distributed.is_initialized() else 1


def barrier() -> None:
    """Block until every rank has called this function."""
    if get_world_size() > 1:
        distributed.barrier()


def broadcast_object[T](value: T) -> T:
    """Return the `value` of rank 0 on every rank. It must be picklable."""
    objects = [value]
    if get_world_size() > 1:
        distributed.broadcast_object_list(objects)
    return objects[0]


def broadcast_state(module: nn.Module) -> None:
    """Overwrite the parameters and buffers of `module` on every rank with those of rank 0."""
    if get_world_size() == 1:
        return
    for tensor in module.state_dict().values():
        contiguous_tensor = tensor.contiguous()
        distributed.broadcast(contiguous_tensor, 0)
        tensor.copy_(contiguous_tensor)


def average_gradients(gradients: Sequence[Tensor]) -> None:
    """Replace each of the `gradients`, in place, by its mean over the ranks."""
    if get_world_size() == 1:
        return
    flat_gradients = torch.cat([gradient.flatten() for gradient in gradients])
    distributed.all_reduce(flat_gradients)
    means = flat_gradients.div_(get_world_size()).split([gradient.numel() for gradient in gradients])
    for gradient, mean in zip(gradients, means, strict=True):
        gradient.copy_(mean.view(gradient.shape))


def synchronize_progress(progress: float, stop_requested: bool) -> tuple[float, bool]:
    """Return the `progress` of rank 0, and whether `stop_requested` is true on any rank."""
    if get_world_size() == 1:
        return progress, stop_requested
    totals = torch.tensor([progress if get_rank() == 0 else 0, stop_requested], dtype=torch.float64)
    distributed.all_reduce(totals, group=_get_cpu_group(distributed.group.WORLD))
    return float(totals[0]), bool(totals[1])


def is_true_on_any_rank(condition: bool) -> bool:
    """Return the logical or of `condition` over the ranks."""
    _, is_true = synchronize_progress(0.0, condition)
    return is_true


@lru_cache(maxsize=1)
def _get_cpu_group(world: distributed.ProcessGroup | None) -> distributed.ProcessGroup | None:
    """Return a process group with a CPU backend, or None if the default group `world` has one.

    A message that went through the GPU would wait for all the kernels that are queued there.
    """
    if "gloo" in distributed.get_backend_config(world):
        return None
    group = distributed.new_group(backend="gloo")
    assert isinstance(group, distributed.ProcessGroup)  # every rank is a member
    return group
