"""A simulated CUDA device, which computes on the CPU and rejects the mixing of devices that CUDA rejects.

It detects tensors and generators on the wrong device, and counts synchronizations. It does not simulate CUDA's kernels,
rounding, memory or speed, and it does not see the operations inside a backward pass.
"""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

CPU = torch.device("cpu")
GPU = torch.device("cuda", 0)
MEMORY_BYTES = 2**31
TORCH_GENERATOR = torch.Generator  # the real class, which `simulate_gpu` replaces

# The names of torch functions, by how they treat devices.
SYNCHRONIZING_FUNCTIONS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__"}
TRANSFER_FUNCTIONS = {"to", "cpu", "cuda", "type_as"}
CROSS_DEVICE_FUNCTIONS = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "_parse_to"}  # accept any devices
SHAPE_ONLY_FUNCTIONS = {"view_as", "expand_as", "reshape_as"}  # use only the shape of their second tensor


class DeviceError(AssertionError):
    """An operation that CUDA would reject. It is not a `RuntimeError`, so that the code under test cannot catch it."""


class SimulatedGenerator(torch.Generator):
    """A CPU generator that reports the device it was created for."""

    device = CPU

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.device = GPU if torch.device(device).type == "cuda" else CPU


class SimulatedGpu(TorchFunctionMode):
    """Intercepts every torch function, to track which tensors are on the simulated device and to validate their use.

    Attributes:
        synchronization_count: How often the host would have waited for the device.
    """

    def __init__(self):
        super().__init__()
        self.synchronization_count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        kwargs = dict(kwargs or {})
        if name == "__get__" and function.__self__.__name__ in ("device", "is_cuda", "is_cpu"):
            on_gpu = _is_on_gpu(args[0])
            properties = {"device": GPU if on_gpu else CPU, "is_cuda": on_gpu, "is_cpu": not on_gpu}
            return properties[function.__self__.__name__]
        if name in CROSS_DEVICE_FUNCTIONS:
            return function(*args, **kwargs)
        if name in TRANSFER_FUNCTIONS:
            return self._transfer_tensor(name, *args, **kwargs)
        return self._run_operation(function, args, kwargs)

    def _run_operation(self, function, args, kwargs):
        name = function.__name__
        arguments = list(_flatten([args[:1] if name in SHAPE_ONLY_FUNCTIONS else args, list(kwargs.values())]))
        tensors = [argument for argument in arguments if torch.is_tensor(argument)]
        generators = [argument for argument in arguments if isinstance(argument, TORCH_GENERATOR)]

        on_gpu = any(_is_on_gpu(tensor) for tensor in tensors)
        if on_gpu:
            _validate_gpu_operands(name, tensors)
            if name in SYNCHRONIZING_FUNCTIONS:
                self.synchronization_count += 1

        requested_device = kwargs.get("device")
        if requested_device:
            on_gpu = torch.device(requested_device).type == "cuda"
            kwargs["device"] = CPU
        if any((generator.device.type == "cuda") != on_gpu for generator in generators):
            raise DeviceError(f"{name} got a generator of the other device")

        result = function(*args, **kwargs)
        if requested_device and name in ("as_tensor", "asarray") and on_gpu != _is_on_gpu(result):
            result = result.clone()  # these would otherwise share storage with an input on the other device
        return _mark_as_on_gpu(result) if on_gpu else result

    def _transfer_tensor(self, name, tensor, *args, **kwargs):
        source_on_gpu = _is_on_gpu(tensor)
        force_copy = kwargs.pop("copy", False)
        if name in ("cpu", "cuda"):
            target_on_gpu = name == "cuda"
            dtype = None
        else:
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)  # torch has no public parser of these overloads
            if args and torch.is_tensor(args[0]):
                target_on_gpu = _is_on_gpu(args[0])
            else:
                target_on_gpu = source_on_gpu if device is None else device.type == "cuda"

        if source_on_gpu and not target_on_gpu:
            self.synchronization_count += 1
        result = tensor.to(
            dtype or tensor.dtype,
            copy=force_copy or target_on_gpu != source_on_gpu,
            memory_format=kwargs.get("memory_format") or torch.preserve_format,
        )
        return _mark_as_on_gpu(result) if target_on_gpu else result


@contextmanager
def simulate_gpu():
    """Give torch one simulated CUDA device within this context, and yield its `SimulatedGpu`."""
    return_values = {
        "is_available": True,
        "device_count": 1,
        "get_device_properties": SimpleNamespace(total_memory=MEMORY_BYTES, major=7),
        "mem_get_info": (MEMORY_BYTES, MEMORY_BYTES),
        "memory_reserved": 0,
        "memory_allocated": 0,
    }
    with ExitStack() as stack:
        for name, value in return_values.items():
            stack.enter_context(mock.patch.object(torch.cuda, name, lambda *_, value=value: value))
        stack.enter_context(mock.patch.object(torch, "Generator", SimulatedGenerator))
        yield stack.enter_context(SimulatedGpu())


def _validate_gpu_operands(name, tensors):
    """Raise `DeviceError` if CUDA would reject the operation `name` on `tensors`, one of which is on the GPU."""
    if name in ("numpy", "__array__"):
        raise DeviceError("numpy cannot convert a tensor on the GPU")
    if name in ("__getitem__", "__setitem__") and _is_on_gpu(tensors[0]):
        # The indices into a GPU tensor may be on the CPU.
        tensors = [tensor for tensor in tensors if tensor.is_floating_point()]

    is_in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    for index, tensor in enumerate(tensors):
        # A scalar on the CPU may be an operand, but not the destination.
        is_destination = is_in_place and index == 0
        if not _is_on_gpu(tensor) and (tensor.ndim > 0 or is_destination):
            raise DeviceError(f"{name} got tensors on both devices")


def _flatten(values):
    """Yield the items of nested lists and tuples."""
    for value in values:
        if isinstance(value, list | tuple):
            yield from _flatten(value)
        else:
            yield value


def _get_storage(tensor):
    """Return the storage that carries the device flag, so that views and parameters share the flag."""
    return torch.func.debug_unwrap(tensor).untyped_storage()  # tensors inside `vmap` or `jacrev` have none of their own


def _is_on_gpu(tensor):
    return getattr(_get_storage(tensor), "is_on_simulated_gpu", False)


def _mark_as_on_gpu(result):
    for value in _flatten([result]):
        if torch.is_tensor(value):
            _get_storage(value).is_on_simulated_gpu = True
    return result
