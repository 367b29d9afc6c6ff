"""Memory limits: a check before a large allocation, and one-line errors when an allocation fails.

Torch is imported only to query a GPU, so that `translate_memory_errors` can also guard the import of torch.
"""

import errno
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import psutil

from ifsgen.errors import IfsgenError

if TYPE_CHECKING:
    import torch

MAX_MEMORY_FRACTION = 0.8  # of the available memory, because the callers' estimates are rough
CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")

# Torch and the dynamic loader report a failed allocation with generic exception types, so only the message tells.
GPU_OUT_OF_MEMORY_PATTERN = re.compile(r"(CUDA|HIP)( error:)? out of memory|_STATUS_ALLOC_FAILED")
HOST_OUT_OF_MEMORY_PATTERN = re.compile(r"DefaultCPUAllocator|bad_alloc|Cannot allocate memory|failed to map segment")


class MemoryLimit(NamedTuple):
    """The memory that one limit allows. Limits compare by `available_bytes`."""

    available_bytes: int
    description: str  # completes a sentence in an error message, such as "on the GPU"


def require_memory(required_bytes: float, subject: str, remedy: str, device: "torch.device | None" = None) -> None:
    """Check that an allocation can fit in memory, before any of it is made.

    Args:
        required_bytes: An estimate of the allocation's size.
        subject: What needs the memory, for the error message, such as `"this model"`.
        remedy: The end of the error message, such as `"lower train.batch"`.
        device: The device of the allocation. None means the host.

    Raises:
        IfsgenError: If `required_bytes` exceeds `MAX_MEMORY_FRACTION` of the available memory.
    """
    limit = _get_gpu_limit(device) if device is not None and device.type == "cuda" else min(_iter_host_limits())
    usable_bytes = MAX_MEMORY_FRACTION * limit.available_bytes
    if required_bytes > usable_bytes:
        raise IfsgenError(
            f"{subject} needs about {_format_bytes(required_bytes)}, and {_format_bytes(max(0, usable_bytes))} "
            f"can be used {limit.description}; {remedy}."
        )


@contextmanager
def translate_memory_errors() -> Iterator[None]:
    """Convert a failed allocation, on the host or on a GPU, to an `IfsgenError`. Other exceptions propagate."""
    try:
        yield
    except (MemoryError, RuntimeError, OSError, ImportError) as error:
        if GPU_OUT_OF_MEMORY_PATTERN.search(str(error)):
            message = "the GPU ran out of memory; free GPU memory, use device=cpu"
        elif _is_host_out_of_memory(error):
            message = f"out of memory {min(_iter_host_limits()).description}; allow more memory"
        else:
            raise
        raise IfsgenError(f"{message}, or use a smaller batch, model or dataset. Any checkpoints are kept.") from None


def _is_host_out_of_memory(error: Exception) -> bool:
    return (
        isinstance(error, MemoryError)
        or getattr(error, "errno", None) == errno.ENOMEM
        or HOST_OUT_OF_MEMORY_PATTERN.search(str(error)) is not None
    )


def _format_bytes(byte_count: float) -> str:
    return f"{byte_count / 1e9:,.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:.0f} MB"


def _get_gpu_limit(device: "torch.device") -> MemoryLimit:
    from torch import cuda

    free_bytes, _ = cuda.mem_get_info(device)
    # The driver counts the cache of torch's allocator as used, but this process can reuse it.
    cached_bytes = cuda.memory_reserved(device) - cuda.memory_allocated(device)
    return MemoryLimit(free_bytes + cached_bytes, "on the GPU")


def _iter_host_limits() -> Iterator[MemoryLimit]:
    """Yield the physical memory and, on Linux, what each resource limit and control group still allows."""
    yield MemoryLimit(psutil.virtual_memory().total, "on this machine")
    if sys.platform != "linux":
        return

    import resource

    usage = psutil.Process().memory_info()
    for resource_id, used_bytes, ulimit_flag in (
        (resource.RLIMIT_AS, usage.vms, "-v"),
        (resource.RLIMIT_DATA, usage.data, "-d"),
    ):
        soft_limit, _ = resource.getrlimit(resource_id)
        if soft_limit != resource.RLIM_INFINITY:
            yield MemoryLimit(soft_limit - used_bytes, f"under ulimit {ulimit_flag}")
    for available_bytes in _iter_cgroup_available_bytes():
        yield MemoryLimit(available_bytes, "under the limit of this container or cluster job")


def _iter_cgroup_available_bytes() -> Iterator[int]:
    """Yield the unused part of the memory limit of this process's control group, and of each of its ancestors."""
    if not CGROUP_MEMBERSHIP_FILE.exists():
        return
    for line in CGROUP_MEMBERSHIP_FILE.read_text().splitlines():
        _, controllers, group_name = line.split(":", 2)
        # The usage statistic leaves out the page cache, which the kernel reclaims on demand.
        if not controllers:  # cgroup v2
            root = CGROUP_ROOT
            limit_file = "memory.max"
            usage_key = "anon"
        elif "memory" in controllers.split(","):  # cgroup v1
            root = CGROUP_ROOT / "memory"
            limit_file = "memory.limit_in_bytes"
            usage_key = "total_rss"
        else:
            continue

        group = Path(group_name.lstrip("/"))
        for directory in (root / path for path in (group, *group.parents)):
            # A container hides some groups (OSError), and a group without a limit holds "max" (ValueError).
            with suppress(OSError, ValueError):
                statistics = dict(row.split() for row in (directory / "memory.stat").read_text().splitlines())
                yield int((directory / limit_file).read_text()) - int(statistics.get(usage_key, 0))
