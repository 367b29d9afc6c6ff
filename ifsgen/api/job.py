"""The training job, from data to a model. `ifsgen.fit` and the training command both run it.

The job reads and splits the data, fits the latent space, resolves the defaults of the model, and trains it. Each step
stores its result in the run directory, and a resumed job skips the steps whose results it finds there. The encoded
rows are among those results, and the job deletes them when it finishes, unless `data.store` is set.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ifsgen.api import record, reuse
from ifsgen.api.model import Model, build_system, load
from ifsgen.api.source import is_from_python, load_encoded_dataset, read_source
from ifsgen.architectures import (
    compute_data_statistics,
    resolve_model_config,
    resolve_principal_subspace,
    resolve_training_config,
)
from ifsgen.config import RUN_DATA_NAME, ComponentConfig, Config
from ifsgen.data import Dataset, add_labels, compute_default_held_out_fraction
from ifsgen.errors import IfsgenError
from ifsgen.evaluation.bounds.model_error import compute_batch_shape
from ifsgen.latent import Space
from ifsgen.latent.encoded_dataset import (
    ROW_FILES,
    EncodedDataset,
    encode_dataset,
    load_labels,
    save_labels,
    split_dataset,
)
from ifsgen.latent.principal_whitening import MAX_DENSE_DIM
from ifsgen.modalities import find_dataset_modality, find_run_modality
from ifsgen.runtime.callbacks import Callback
from ifsgen.runtime.devices import select_device
from ifsgen.runtime.distributed import barrier, broadcast_object, get_rank
from ifsgen.runtime.loop import Session, train_stage
from ifsgen.runtime.seeding import seed_default_generator
from ifsgen.runtime.storage import DATA_FILE, MODEL_FILE, RunDirectory
from ifsgen.systems.contexts import Contexts
from ifsgen.training import CollageStage


def run_job(
    config: Config,
    run_directory: RunDirectory | None,
    device: str,
    callbacks: Sequence[Callback],
    input_data: Any = None,
    labels: Any = None,
    report_features: str | None = None,
) -> Model:
    """Run the steps of training whose results `run_directory` does not hold yet.

    Every rank must call this, and rank 0 must hold the lock of `run_directory`.

    Args:
        config: The settings. Automatic values are resolved here.
        run_directory: Where to store the run, or `None` to write nothing.
        device: `auto`, `cpu` or `cuda`.
        callbacks: These receive the notes and the metrics.
        input_data: The `data` argument of `ifsgen.fit`, or `None` to load `config.data`.
        labels: The `labels` argument of `ifsgen.fit`.
        report_features: The network that the caller's report will need. It is fetched before training.
    """
    torch_device = select_device(device)
    if run_directory and broadcast_object(run_directory.has_file(MODEL_FILE)):
        model = load(run_directory.path, device, data=input_data)
        barrier()
        if get_rank() == 0:  # a job may have been killed after it wrote the weights
            _delete_stored_rows(model, run_directory)
        return model
    history = run_directory.read_metrics() if run_directory else []
    session = Session(config.seed, torch_device, run_directory, callbacks, config.train.checkpoint_seconds, history)
    session.report_features = report_features

    has_stored_data = run_directory is not None and broadcast_object(run_directory.has_file(DATA_FILE))
    if run_directory and has_stored_data:
        data = load_encoded_dataset(run_directory, config, torch_device)
    else:
        data, config = _prepare_data(config, session, input_data, labels)

    modality = find_run_modality(data)
    modality.fetch_report_features(session)
    training_labels = data.training_labels
    build_stage = partial(
        build_training_stage,
        config,
        torch.from_numpy(data.latents).to(torch_device),
        len(data.held_out),
        is_pca_ordered=data.space.is_pca_ordered,
        labels=None if training_labels is None else torch.from_numpy(training_labels.indices).to(torch_device),
    )
    resolved_config, stage = build_stage(data.metadata["maps"])
    search = modality.plan_map_search(config, stage, data, session)

    # All settings are valid at this point, so a rejected job has written no data.
    if not has_stored_data:
        _store_data(data, config if search else resolved_config, session)  # a search may change the number of maps

    seconds = config.train.seconds
    if search:
        resolved_config, stage = search.run(build_stage)
        seconds = search.get_remaining_seconds()
        if session.writable_directory:
            session.writable_directory.write_config(resolved_config)

    stage.block.train()
    train_stage(stage, session, resolved_config.train.steps, seconds)
    final_config = record.record_final_memory(resolved_config, stage.block, session)
    record.note_rescaled_modules(stage, final_config, session)

    notes = list(dict.fromkeys(data.metadata["notes"] + session.notes))  # an earlier job may have encoded the data
    model = Model(stage.block.eval(), data, final_config, torch_device, session.history, notes)
    if session.writable_directory:
        _store_model(model, session.writable_directory)
    return model


def build_training_stage(
    config: Config,
    latents: Tensor,
    held_out_count: int,
    map_count: int | None = None,
    is_pca_ordered: bool = False,
    labels: Tensor | None = None,
) -> tuple[Config, CollageStage]:
    """Resolve the defaults of the model and of its recipe, and build the untrained system.

    Args:
        config: The settings, with the space resolved.
        latents: The training latents, of shape `(row_count, dim)`.
        held_out_count: The number of held-out rows.
        map_count: The number of maps of the fractal behind the data, if it is known.
        is_pca_ordered: Whether the coordinates of `latents` are principal components in order of variance.
        labels: The label index of each row, of shape `(row_count,)`.

    Returns:
        The fully resolved config, and the stage that trains the system.
    """
    dim = latents.shape[1]
    config = resolve_principal_subspace(config, latents, is_pca_ordered)
    statistics = compute_data_statistics(latents[:, : config.model.get("leading")], labels, map_count)
    config = resolve_model_config(config, statistics)
    system = build_system(config, dim, latents.device)

    held_out_state_count = held_out_count // Contexts(dim, system.dim).points_per_state
    compute_batch_shape(held_out_state_count, config.report)  # raises before training if the bounds would fail

    config = resolve_training_config(config, system.get_core(), statistics)
    with seed_default_generator(config.seed, "recipe"):  # users' components may initialize weights of their own
        return config, CollageStage(system, latents, config, labels)


def _prepare_data(config: Config, session: Session, input_data: Any, labels: Any) -> tuple[EncodedDataset, Config]:
    """Read, split and encode the data, or take it from a source run. Return it, and `config` with its space."""
    source_run = reuse.open_source_run(config)
    if source_run is None:
        dataset = _read_dataset(config, config.seed, session, input_data, labels)
        return _split_and_encode(dataset, dataset.compute_fingerprint(), config, session)

    if config.data.name == RUN_DATA_NAME:
        return reuse.load_source_data(source_run, config, None, None, session.device)

    # Generated data must be the same as in the source run, whose split refers to it.
    dataset = _read_dataset(config, source_run.read_json(DATA_FILE)["seed"], session, input_data, labels)
    fingerprint = dataset.compute_fingerprint()
    source_data, inherited_config = reuse.load_source_data(source_run, config, dataset, fingerprint, session.device)
    if source_data.metadata["fingerprint"] == fingerprint:
        return reuse.restore_source_rows(source_data, dataset, config), inherited_config

    session.emit_note(f"the autoencoder of {source_run.path} was trained on other data, so this run has a new split.")
    config = replace(inherited_config, data=config.data)
    return _split_and_encode(dataset, fingerprint, config, session, source_data.space)


def _read_dataset(config: Config, seed: int, session: Session, input_data: Any, labels: Any) -> Dataset:
    """Convert `input_data` or load `config.data`, attach the labels, and emit the reader's notes."""
    if input_data is None and is_from_python(config.data):
        raise IfsgenError("this run's data came from Python; continue it with ifsgen.resume(path, data).")
    dataset = read_source(config.data, seed, input_data, allow_download=True)

    if labels is not None:
        add_labels(dataset, labels)
    elif session.run_directory and dataset.labels is None:  # a resumed run has stored its labels
        dataset.labels = broadcast_object(load_labels(session.run_directory) if session.writable_directory else None)

    for note in dataset.notes:
        session.emit_note(note)
    return dataset


def _split_and_encode(
    dataset: Dataset, fingerprint: str, config: Config, session: Session, trained_space: Space | None = None
) -> tuple[EncodedDataset, Config]:
    """Split `dataset`, and encode it in `trained_space` or else in a space that is fitted to the training rows."""
    if config.data.held_out is None:
        held_out_fraction = compute_default_held_out_fraction(len(dataset.values))
        config = replace(config, data=replace(config.data, held_out=held_out_fraction))
    splits = split_dataset(dataset, fingerprint, config, session)
    training_rows, held_out_rows = splits
    if session.writable_directory:
        save_labels(session.writable_directory, dataset.labels)

    modality = find_dataset_modality(dataset, training_rows)
    modality.validate_report_config(config.report)
    if trained_space is None:
        config = modality.resolve_space(config, dataset, training_rows)
    if config.autoencoder.latent:
        _validate_model_early(config, config.autoencoder.latent, len(training_rows), len(held_out_rows), session.device)
    modality.fetch_report_features(session)
    data = encode_dataset(dataset, fingerprint, splits, config, session, trained_space)
    return data, record.record_skipped_sharpening(config, data.space)


def _validate_model_early(config: Config, dim: int, row_count: int, held_out_count: int, device: torch.device) -> None:
    """Build the stage on placeholder latents, to reject invalid settings before the autoencoder trains for minutes."""
    latents = torch.zeros(1, dim, device=device).expand(row_count, -1)
    # Whether `model.labelled` is possible depends on the real latents.
    model = ComponentConfig({key: value for key, value in config.model.items() if key != "labelled"})
    build_training_stage(replace(config, model=model), latents, held_out_count, is_pca_ordered=dim > MAX_DENSE_DIM)


def _store_data(data: EncodedDataset, config: Config, session: Session) -> None:
    """Write the encoded data and `config`, and delete the checkpoints of the space. Every rank must call this."""
    barrier()
    if session.writable_directory:
        session.writable_directory.write_config(config)
        data.save(session.writable_directory, store_rows=True)
        session.writable_directory.delete_checkpoints()
    barrier()


def _store_model(model: Model, directory: RunDirectory) -> None:
    """Replace the checkpoints by the final weights, and the initial settings by the final ones."""
    directory.write_tensors(MODEL_FILE, model.system.state_dict())
    directory.write_config(model.config, model.record)
    directory.delete_checkpoints()
    _delete_stored_rows(model, directory)


def _delete_stored_rows(model: Model, directory: RunDirectory) -> None:
    """Replace the rows of a finished run by its bounds and the rows' summary, unless `data.store` is set."""
    if model.config.data.store or not any(map(directory.has_file, ROW_FILES)):
        return
    model.write_bounds(directory)
    model.data.delete_stored_rows(directory)
