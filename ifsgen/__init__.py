"""Generative models that are stochastic iterated function systems.

`fit` trains a `Model`, `load` opens a saved one, and `register` adds an architecture or another component. To read the
source, start with `ifsgen.api`. The exported names are imported on first use, so that `--help` does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ifsgen import constructor, systems
    from ifsgen.api.check import check
    from ifsgen.api.fitting import fit, resume
    from ifsgen.api.model import Model, load
    from ifsgen.api.registration import register
    from ifsgen.api.report import write_report
    from ifsgen.architectures import Architecture
    from ifsgen.errors import IfsgenError
    from ifsgen.latent import Space
    from ifsgen.modalities import Modality
    from ifsgen.runtime.callbacks import Callback
    from ifsgen.training import Objective, Schedule, Start

__all__ = [
    "Architecture",
    "Callback",
    "IfsgenError",
    "Modality",
    "Model",
    "Objective",
    "Schedule",
    "Space",
    "Start",
    "check",
    "constructor",
    "fit",
    "load",
    "register",
    "resume",
    "systems",
    "write_report",
]

# The module that defines each exported name. The other names in `__all__` are subpackages.
_DEFINING_MODULES = {
    "Architecture": "architectures",
    "Callback": "runtime.callbacks",
    "IfsgenError": "errors",
    "Modality": "modalities",
    "Model": "api.model",
    "Objective": "training",
    "Schedule": "training",
    "Space": "latent",
    "Start": "training",
    "check": "api.check",
    "fit": "api.fitting",
    "load": "api.model",
    "register": "api.registration",
    "resume": "api.fitting",
    "write_report": "api.report",
}


def __getattr__(name: str) -> Any:
    if name in _DEFINING_MODULES:
        return getattr(import_module(f"ifsgen.{_DEFINING_MODULES[name]}"), name)
    if name in __all__:
        return import_module(f"ifsgen.{name}")
    raise AttributeError(f"module 'ifsgen' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
