"""Modalities: everything that depends on the kind of data.

A modality owns the default latent space, the conversion of users' data, the sample writers, the plots, the evaluation
and any training step that is specific to its data. Read `base` first: `Modality` is the interface, and implements what
all kinds of data share, with the help of `assessment` and `map_search`. Then read `points`, which `table` and
`fractal_image` extend, and `images`.

To add a modality, subclass `Modality`, and either list it in `MODALITIES` or pass it to `ifsgen.register`.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ifsgen.data import Dataset
from ifsgen.errors import IfsgenError
from ifsgen.latent import SPACES
from ifsgen.latent.encoded_dataset import EncodedDataset
from ifsgen.modalities.base import Modality
from ifsgen.modalities.fractal_image import FractalImageModality
from ifsgen.modalities.images import ImageModality
from ifsgen.modalities.points import PointModality
from ifsgen.modalities.table import TableModality
from ifsgen.runtime.registry import Registry

__all__ = [
    "MODALITIES",
    "Modality",
    "find_dataset_modality",
    "find_input_modality",
    "find_run_modality",
    "register_modality",
]

# The first modality that matches is used, so special cases precede general ones. Registered ones precede all of these.
MODALITIES: Registry[Modality] = Registry(
    "modality",
    "modality",
    {
        "table": TableModality,
        "fractal_image": FractalImageModality,
        "images": ImageModality,
        "points": PointModality,
    },
)


def register_modality(name: str, modality_class: type[Modality]) -> None:
    """Register a modality. If its `default_space` is a class, register that space under the same name."""
    MODALITIES.add(name, modality_class)
    if isinstance(modality_class.default_space, type):
        SPACES.add(name, modality_class.default_space)


def _iter_modalities() -> Iterator[Modality]:
    for name, modality_class in (MODALITIES.added | MODALITIES.built_in).items():
        yield modality_class(name)


def find_input_modality(data: Any) -> Modality:
    """Find the modality that reads `data`, the argument of `ifsgen.fit`."""
    return next(modality for modality in _iter_modalities() if modality.accepts_input(data))


def find_dataset_modality(dataset: Dataset, training_rows: np.ndarray) -> Modality:
    """Find the modality that chooses the latent space for `dataset`, given the indices of its training rows."""
    for modality in _iter_modalities():
        if modality.matches_dataset(dataset, training_rows):
            return modality
    raise _create_no_match_error(f"data of the kind {dataset.kind!r}")


def find_run_modality(data: EncodedDataset) -> Modality:
    """Find the modality of a run. Runs do not store its name, so it is derived from their encoded data."""
    for modality in _iter_modalities():
        if modality.matches_run(data):
            return modality
    raise _create_no_match_error(f"rows of shape {data.space.shape}")


def _create_no_match_error(description: str) -> IfsgenError:
    return IfsgenError(
        f"no modality takes {description}; register one with ifsgen.register "
        "(on the command line, imports=[your_module])."
    )
