"""The source of a run's data: reading it for training, and again when a finished run needs its rows."""

import os
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ifsgen import data as data_sources
from ifsgen.config import ARRAY_DATA_NAME, PICTURE_DATA_NAME, Config, DataConfig
from ifsgen.data import Dataset, add_labels
from ifsgen.data.registry import SOURCES
from ifsgen.errors import IfsgenError
from ifsgen.latent.encoded_dataset import EncodedDataset
from ifsgen.modalities import find_input_modality
from ifsgen.runtime.storage import CONFIG_FILE, RunDirectory


def read_source(config: DataConfig, seed: int, input_data: Any = None, *, allow_download: bool = False) -> Dataset:
    """Convert `input_data`, or if it is `None`, load the source that `config` names."""
    if input_data is not None:
        return find_input_modality(input_data).read_input(input_data, config.types)
    reader_config = replace(config, store=False)  # no reader takes `data.store`
    return data_sources.load(reader_config, seed, allow_download=allow_download)


def is_from_python(config: DataConfig) -> bool:
    """Return whether the data was an object that was passed to `ifsgen.fit`, so that it cannot be read again."""
    return config.name == ARRAY_DATA_NAME or (config.name == PICTURE_DATA_NAME and not config.path)


def load_encoded_dataset(
    directory: RunDirectory, config: Config, device: torch.device, input_data: Any = None, labels: Any = None
) -> EncodedDataset:
    """Load the space of a run. If the run stores no rows, its source is read when they are first used.

    Args:
        directory: The run directory.
        config: Its config.
        device: The device for the space.
        input_data: The `data` argument of `ifsgen.load`. It is read and verified immediately.
        labels: The `labels` argument of `ifsgen.load`.
    """
    read_dataset = partial(_read_source_again, directory, config.data, input_data, labels)
    data = EncodedDataset.load(directory, config, device, read_dataset)
    if input_data is not None or labels is not None:
        data.restore_rows(read_dataset(data.metadata["seed"]))
    return data


def _read_source_again(directory: RunDirectory, config: DataConfig, input_data: Any, labels: Any, seed: int) -> Dataset:
    """Read the data that the run in `directory` was trained on. A path as `input_data` replaces that of `config`."""
    if isinstance(input_data, str | os.PathLike) and config.name in SOURCES:
        path = os.fspath(input_data)
        has_path = "path" in SOURCES[config.name].settings
        dataset = read_source(replace(config, path=path) if has_path else replace(config, root=path), seed)
    elif input_data is not None:
        dataset = read_source(config, seed, input_data)
    else:
        dataset = _read_recorded_source(directory, config, seed)

    if labels is not None:
        add_labels(dataset, labels)
    return dataset


def _read_recorded_source(directory: RunDirectory, config: DataConfig, seed: int) -> Dataset:
    cause = f"this needs the training data, which {directory.path} does not store"
    if is_from_python(config):
        raise IfsgenError(
            f"{cause} and which came from Python; pass it as ifsgen.load(path, data=...) or to ifsgen.fit, "
            "or save the model with store_data=True."
        )
    try:
        return read_source(config, seed)
    except IfsgenError as error:
        raise IfsgenError(
            f"{cause}: {str(error).rstrip('.')}. If it has moved, correct its path in {directory.path / CONFIG_FILE}, "
            "or pass it as ifsgen.load(path, data=...)."
        ) from None
