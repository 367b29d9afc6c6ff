"""Single training steps, and the detection of operations that would synchronize a GPU with the host."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ifsgen.api.job import build_training_stage
from ifsgen.config import Config, parse_config

SYNCHRONIZING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def make_collage_stage(name, dim, device):
    """Build and initialize the training stage of `model=name` for Gaussian latents of size `dim`."""
    config = parse_config(Config, {"model": name, "train": {"start": "auto" if name == "cascade" else "random"}})
    _, stage = build_training_stage(config, torch.randn(2000, dim, device=device), 1000)
    stage.begin(None)
    return stage


def run_training_step(stage, device):
    """Run the step with index 1. Step 0 would compute a contraction constant, whose eigenvalue routines synchronize."""
    stage.backward(1, 0.5, torch.Generator(device))
    stage.optimiser.step(1e-3)
    stage.after_step()


class SynchronizationRecorder(TorchDispatchMode):
    """A context that lists in `operations` each operation that copies a tensor's values to the host.

    Args:
        host_tensor: A tensor that always stays on the CPU, and whose reads are ignored.
    """

    def __init__(self, host_tensor=None):
        super().__init__()
        self.host_tensor = host_tensor
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        reads_values = bool(SYNCHRONIZING_TAGS & set(operation.tags)) or "linalg_check_errors" in str(operation)
        if reads_values and args[0] is not self.host_tensor:
            self.operations.append(operation)
        return operation(*args, **(kwargs or {}))
