"""`fit` and `resume`: they turn Python arguments into a config and a run directory, and start the job."""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from torch import nn

from ifsgen.api import job
from ifsgen.api.model import Model
from ifsgen.api.registration import register
from ifsgen.config import PICTURE_DATA_NAME, RUN_DATA_NAME, BaseConfig, Config, parse_config
from ifsgen.errors import IfsgenError
from ifsgen.modalities import find_input_modality
from ifsgen.runtime.callbacks import Callback
from ifsgen.runtime.distributed import get_rank
from ifsgen.runtime.memory import translate_memory_errors
from ifsgen.runtime.storage import RunDirectory


def fit(
    data: Any,
    model: str | dict[str, Any] | None = None,
    *,
    labels: Any = None,
    loss: str | dict[str, Any] | None = None,
    held_out: float | None = None,
    types: dict[Any, str] | None = None,
    out: str | Path | None = None,
    store_data: bool = False,
    device: str = "auto",
    callbacks: Sequence[Callback] = (),
    **settings: Any,
) -> Model:
    """Train an IFS.

    Args:
        data: A DataFrame; an array or a tensor of points `(N, D)` or of images `(N, H, W, C)`; a PyTorch
            dataset; or one image of a fractal, as a PIL image or a path. It may be `None` with
            `train={"from_run": path}`, if that run stores its data or can read it again.
        model: The name of an architecture, or a dictionary of `name` and options. The default is `cascade`, and
            `affine` for a fractal image.
        labels: An integer or a string for each row, for `sample(n, given={"label": …})`.
        loss: The objective, in the same form as `model`. The default is `debiased`.
        held_out: The fraction of the rows that is held out for the bounds.
        types: The types of some columns of a table, as in `{"zip": "category"}`. The others are inferred.
        out: A new or empty directory for the checkpoints and the finished run. Without it nothing is written.
        store_data: Whether the finished run keeps its encoded rows, which is the setting `data.store`.
        device: `auto`, `cpu` or `cuda`.
        callbacks: These receive the notes and the metrics.
        settings: `seed`, and the other groups of the command line as dictionaries. `autoencoder` may also be an object
            with `encode` and `decode`, which is then registered under the name of its class.

    >>> import numpy as np
    >>> points = np.random.default_rng(0).normal(size=(500, 2))
    >>> model = fit(points, {"name": "moe", "experts": 4}, train={"steps": 10}, contraction={"target": 0.5})
    >>> model.certificate.constant <= 0.5, model.sample(3).shape
    (True, (3, 2))
    """
    if isinstance(model, nn.Module):
        raise IfsgenError(
            "model is an nn.Module, but a saved run rebuilds its model by name; "
            "pass a function that builds it to ifsgen.register, then fit that name."
        )
    data_settings = {"held_out": held_out, "types": types, "store": store_data}
    config = _build_config(data, data_settings, settings | {"model": model or {}, "loss": loss or {}})
    if data is None and not config.train.from_run:
        raise IfsgenError("data is None; pass an array of points or images.")
    if data is None and labels is not None:
        raise IfsgenError("labels belong to the rows of data, which is None; pass the data too, or omit labels.")

    run_directory = None if out is None else RunDirectory(out)
    lock = run_directory.create_run(config) if run_directory and get_rank() == 0 else nullcontext()
    with lock, translate_memory_errors():
        return job.run_job(config, run_directory, device, callbacks, data, labels)


def resume(path: str | Path, data: Any = None, *, device: str = "auto", callbacks: Sequence[Callback] = ()) -> Model:
    """Finish an interrupted run.

    Args:
        path: The run directory.
        data: The training data. It is needed only if it came from Python and the autoencoder had not finished.
        device: `auto`, `cpu` or `cuda`.
        callbacks: These receive the notes and the metrics.
    """
    run_directory = RunDirectory(path)
    config = run_directory.read_config()
    lock = run_directory.acquire_lock() if get_rank() == 0 else nullcontext()
    with lock, translate_memory_errors():
        return job.run_job(config, run_directory, device, callbacks, data)


def _build_config(data: Any, data_settings: dict[str, Any], settings: dict[str, Any]) -> Config:
    """Build the config from the arguments of `fit`. This modifies `data_settings` and `settings`."""
    autoencoder = settings.get("autoencoder", {})
    if not isinstance(autoencoder, Mapping | BaseConfig):
        space_name = type(autoencoder).__name__
        register(space_name, autoencoder)
        settings |= {"autoencoder": {}, "space": space_name}

    for group in ("autoencoder", "train"):  # absolute paths let the run resume from any working directory
        values = settings.get(group)
        if isinstance(values, dict) and values.get("from_run"):
            settings[group] = values | {"from_run": os.path.abspath(os.path.expanduser(values["from_run"]))}

    data_name = RUN_DATA_NAME
    if data is not None:
        modality = find_input_modality(data)
        data_name = modality.data_name
        if data_name == PICTURE_DATA_NAME and isinstance(data, str | os.PathLike):  # a report reads the file again
            data_settings["path"] = os.path.abspath(os.path.expanduser(data))
        contraction = settings.get("contraction", {})
        if isinstance(contraction, Mapping):
            settings["contraction"] = {**modality.contraction_defaults, **contraction}
    return parse_config(Config, settings | {"data": data_settings | {"name": data_name}})
