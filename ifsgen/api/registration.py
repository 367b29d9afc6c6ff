"""`register`: adding users' own components."""

from collections.abc import Callable
from typing import Any

from ifsgen.architectures import ARCHITECTURES, Architecture, create_function_architecture
from ifsgen.errors import IfsgenError
from ifsgen.latent import SPACES, Space
from ifsgen.latent.autoencoder.pretrained import create_autoencoder_space_class
from ifsgen.modalities import MODALITIES, Modality, register_modality
from ifsgen.runtime.registry import Registry
from ifsgen.systems.shape import Shape
from ifsgen.training import INITIALIZERS, OBJECTIVES, SCHEDULES, Objective, Schedule, Start

# The registry for the subclasses of each base class.
REGISTRIES: dict[type, Registry[Any]] = {
    Architecture: ARCHITECTURES,
    Objective: OBJECTIVES,
    Start: INITIALIZERS,
    Schedule: SCHEDULES,
    Space: SPACES,
    Modality: MODALITIES,
}


def register(name: str, build: Any, defaults: dict[str, Any] | Callable[[Shape], dict[str, Any]] | None = None) -> None:
    """Register a component under `name`.

    A run stores only the names and the options of its components, so register them again before loading it.

    Args:
        name: The value by which `model=`, `loss=`, `train.start=`, `train.schedule=` or `space=` selects it.
        build: One of the following.
            - A subclass of `Architecture`, `Objective`, `Start`, `Schedule` or `Space`. The keyword-only arguments of
              its constructor are its options.
            - A subclass of `Modality`, which then applies to all data that it matches.
            - An object with `encode` and `decode`, which becomes a space of images as `docs/images.md` describes.
            - Any other callable, as an architecture: `build(dim, **options)` returns a `systems.Block`.
        defaults: Only for such a callable: its options as plain data, or a function that computes them from a
            `systems.Shape`.

    >>> class Constant(Schedule):
    ...     def __call__(self, step, progress):
    ...         return 1.0
    >>> register("steady", Constant)
    """
    if _is_autoencoder(build):
        build = create_autoencoder_space_class(build)
    elif not callable(build):
        raise IfsgenError(
            f"cannot register {build!r:.60}; give a class, a function, or an object with encode and decode."
        )

    base_class = next((base for base in REGISTRIES if isinstance(build, type) and issubclass(build, base)), None)
    if base_class is None:
        ARCHITECTURES.add(name, create_function_architecture(build, defaults))
    elif defaults is not None:
        raise IfsgenError(f"{base_class.__name__} options have their defaults in __init__; remove the third argument.")
    elif base_class is Modality:
        register_modality(name, build)
    else:
        REGISTRIES[base_class].add(name, build)


def _is_autoencoder(value: Any) -> bool:
    """Return whether `value` is an instance with the methods `encode` and `decode`."""
    return not isinstance(value, type) and all(callable(getattr(value, name, None)) for name in ("encode", "decode"))
