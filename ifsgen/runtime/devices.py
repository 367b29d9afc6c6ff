"""Device selection, and the settings that depend on the device: chunk sizes and mixed precision."""

import os
import warnings

import torch

from ifsgen.config import validate_choice
from ifsgen.errors import IfsgenError
from ifsgen.runtime.memory import translate_memory_errors

# A GPU's chunks are larger than a CPU's by one multiple for each 256 MiB of its memory, up to 64 times at 16 GiB.
GPU_BYTES_PER_CHUNK_MULTIPLE = 2**28
MAX_CHUNK_MULTIPLE = 64
MIN_BFLOAT16_COMPUTE_CAPABILITY = 8  # Ampere is the first CUDA architecture with bfloat16 instructions.
CPU_BFLOAT16_CAPABILITIES = ("avx512_bf16", "amx_bf16")


def select_device(name: str) -> torch.device:
    """Return the device for the setting `device=name`. Under `torchrun`, each local rank gets its own GPU.

    Args:
        name: `"cpu"`, `"cuda"`, or `"auto"` for a GPU if a usable one exists and the CPU otherwise.

    Raises:
        IfsgenError: If a GPU is required and torch cannot compute on one.
    """
    validate_choice("device", name, ("auto", "cpu", "cuda"))
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise IfsgenError("device=cuda, but torch finds no CUDA device; use device=cpu or device=auto.")

    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    device = torch.device("cuda", local_rank % torch.cuda.device_count())
    try:
        # `is_available` is also true of a GPU for which this build of torch has no kernels, so run one.
        with translate_memory_errors():
            torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        cause = f"torch cannot compute on {device} ({str(error).splitlines()[0]})"
        remedy = "check that the GPU is not in use and that this build of torch supports it"
        # All ranks must use one device type, so a rank cannot fall back to the CPU on its own.
        is_distributed = int(os.environ.get("WORLD_SIZE", 1)) > 1
        if name == "cuda" or is_distributed:
            raise IfsgenError(f"{cause}; {remedy}, or use device=cpu.") from None
        warnings.warn(f"{cause}, so the CPU is used; {remedy}.", stacklevel=1)
        return torch.device("cpu")
    return device


def get_chunk_size(cpu_chunk_size: int, device: torch.device | str) -> int:
    """Return the number of elements to process at a time on `device`.

    The size on a GPU depends on its total memory and not on its free memory, so that one seed always gives the same
    samples on the same GPU.

    Args:
        cpu_chunk_size: The number of elements that suits a CPU's cache. It would leave a GPU mostly idle.
        device: The device that processes the chunks.
    """
    if torch.device(device).type != "cuda":
        return cpu_chunk_size
    multiple = torch.cuda.get_device_properties(device).total_memory // GPU_BYTES_PER_CHUNK_MULTIPLE
    return cpu_chunk_size * max(1, min(MAX_CHUNK_MULTIPLE, multiple))


def autocast_bfloat16(device: torch.device) -> torch.autocast:
    """Return a context that autocasts to bfloat16 if `device` has bfloat16 instructions, and otherwise does nothing.

    Other devices emulate bfloat16, which is slower than float32.
    """
    if device.type == "cuda" and torch.cuda.get_device_properties(device).major >= MIN_BFLOAT16_COMPUTE_CAPABILITY:
        return torch.autocast("cuda", torch.bfloat16)
    cpu_has_bfloat16 = any(torch.cpu.get_capabilities().get(name) for name in CPU_BFLOAT16_CAPABILITIES)
    return torch.autocast("cpu", torch.bfloat16, enabled=cpu_has_bfloat16 and device.type == "cpu")
