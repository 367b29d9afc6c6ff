"""Runs that build on a finished source run, through `autoencoder.from_run` or `train.from_run`."""

from dataclasses import replace

import numpy as np
import torch

from ifsgen.api.source import load_encoded_dataset
from ifsgen.config import ComponentConfig, Config, ContractionConfig
from ifsgen.data import Dataset
from ifsgen.errors import IfsgenError, format_override
from ifsgen.latent.encoded_dataset import EncodedDataset
from ifsgen.modalities import find_run_modality
from ifsgen.runtime.storage import MODEL_FILE, RunDirectory

# Of the source run's learning rate. The full rate would first undo much of what the model has learned.
CONTINUED_LEARNING_RATE_FACTOR = 0.3


def open_source_run(config: Config) -> RunDirectory | None:
    """Return the run whose space and split `config` reuses, if any."""
    if config.train.from_run and config.autoencoder.from_run:
        raise IfsgenError("train.from_run provides the autoencoder too; remove autoencoder.from_run.")
    path = config.train.from_run or config.autoencoder.from_run
    return None if path is None else RunDirectory(path)


def load_source_data(
    source_run: RunDirectory, config: Config, dataset: Dataset | None, fingerprint: str | None, device: torch.device
) -> tuple[EncodedDataset, Config]:
    """Load the encoded data of `source_run`, and merge the settings that come with it into `config`.

    Only an autoencoder can be applied to other data than it was trained on. The caller then makes a new split.

    Args:
        source_run: The run to reuse.
        config: The settings of the new run.
        dataset: The data that the new run names, or `None` if it takes that of `source_run`.
        fingerprint: The fingerprint of `dataset`.
        device: The device for the space.

    Raises:
        IfsgenError: If `config` or `dataset` conflicts with `source_run`.
    """
    source_config = source_run.read_config()
    setting = "train.from_run" if config.train.from_run else "autoencoder.from_run"
    for key, value in vars(config.autoencoder).items():
        if key != "from_run" and value not in (None, getattr(source_config.autoencoder, key)):
            raise IfsgenError(f"autoencoder.{key} differs from that of {source_run.path}; remove it, or {setting}.")
    if config.space not in ({"name": "auto"}, source_config.space):
        raise IfsgenError(f"{setting} reuses the space of {source_run.path}; remove space.")
    if config.data.types not in (None, source_config.data.types):
        raise IfsgenError(f"{setting} reuses the column types of {source_run.path}; remove data.types.")

    data = load_encoded_dataset(source_run, source_config, device)
    find_run_modality(data).validate_report_config(config.report)
    if dataset is not None and fingerprint != data.metadata["fingerprint"]:
        _validate_space_transfer(source_run, data, dataset, config)
    elif config.data.held_out not in (None, source_config.data.held_out):
        raise IfsgenError(f"{setting} reuses the split of {source_run.path}; remove data.held_out.")

    data_config = source_config.data if dataset is None else config.data
    config = replace(
        config,
        data=replace(data_config, held_out=source_config.data.held_out, store=config.data.store),
        space=source_config.space,
        autoencoder=replace(source_config.autoencoder, from_run=config.autoencoder.from_run),
    )
    if config.train.from_run:
        _validate_continuation(source_run, config, source_config)
        config = _inherit_model_and_recipe(config, source_config)
    return data, config


def restore_source_rows(source_data: EncodedDataset, dataset: Dataset, config: Config) -> EncodedDataset:
    """Return `source_data` with the rows and the labels of `dataset`, which has the same values.

    A model that continues training keeps its own labels, and `dataset` must then have the same ones or none.
    """
    if config.train.from_run and source_data.label_summary is not None:
        source_data.restore_rows(dataset)
        return source_data
    source_data.restore_rows(replace(dataset, labels=None))
    return source_data.replace_labels(dataset.labels)


def _validate_space_transfer(
    source_run: RunDirectory, source_data: EncodedDataset, dataset: Dataset, config: Config
) -> None:
    """Require that the space of `source_run` can encode `dataset`, on which it was not trained."""
    modality = find_run_modality(source_data)
    is_transferable = modality.has_transferable_space and not config.train.from_run
    if not is_transferable or not modality.matches_dataset(dataset, np.arange(len(dataset.values))):
        raise IfsgenError(
            f"{source_run.path} was trained on other data, so its split does not apply; give the same data."
        )

    row_shape = dataset.values.shape[1:]
    if row_shape != source_data.space.shape:
        raise IfsgenError(
            f"the autoencoder of {source_run.path} takes images shaped {source_data.space.shape}, not {row_shape}; "
            "resize them with data.size, or train a new one."
        )


def _validate_continuation(source_run: RunDirectory, config: Config, source_config: Config) -> None:
    """Require that `source_run` is finished, and that `config` changes neither its model nor the initializer."""
    if not source_run.has_file(MODEL_FILE):
        raise IfsgenError(
            f"{source_run.path} has no {MODEL_FILE} yet; "
            f"finish that run with {format_override('resume', source_run.path)}"
        )

    source_model = source_config.model
    for key, value in config.model.items():
        # An option may belong to the model or to one of its layers. The names of the layers do not count.
        components = [source_model] if key == "name" else [source_model, *source_model.get("layers", [])]
        if value not in [component.get(key) for component in components]:
            raise IfsgenError(
                f"train.from_run keeps the model of {source_run.path}, whose {key} is not {value}; remove it."
            )

    if config.train.start.name not in ("auto", "run"):
        raise IfsgenError("train.from_run provides the initial weights; remove train.start.")


def _inherit_model_and_recipe(config: Config, source_config: Config) -> Config:
    """Return `config` with the model of the source run, and with its recipe wherever `config` specifies none."""
    source_train = source_config.train
    train = replace(config.train, start=ComponentConfig(config.train.start, name="run"))

    loss = config.loss
    if "name" not in loss:  # the batch size and the learning rate were tuned for the source run's objective
        loss = ComponentConfig({key: value for key, value in source_config.loss.items() if key != "annealing"} | loss)
        assert source_train.rate
        # A source run that is itself a continuation has the reduced rate already.
        learning_rate = source_train.rate * (1 if source_train.from_run else CONTINUED_LEARNING_RATE_FACTOR)
        train = replace(
            train,
            batch=train.batch or source_train.batch,
            rate=train.rate or learning_rate,
            pool=source_train.pool if train.pool is None else train.pool,
        )

    contraction = source_config.contraction if config.contraction == ContractionConfig() else config.contraction
    return replace(config, model=source_config.model, loss=loss, train=train, contraction=contraction)
