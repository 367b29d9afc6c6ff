"""`ifsgen-train`."""

import os
import shlex
from collections.abc import Collection
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import OmegaConf

from ifsgen.cli.console import print_to_stderr
from ifsgen.cli.monitors import ProgressBar, WandbLogger
from ifsgen.config import RUN_DATA_NAME, Config, parse_config, validate_choice
from ifsgen.errors import IfsgenError, format_override
from ifsgen.runtime.memory import translate_memory_errors
from ifsgen.runtime.storage import CONFIG_FILE, MAPS_FILE, REPORT_FILE, RunDirectory

if TYPE_CHECKING:
    from ifsgen.api.model import Model

# The settings that may accompany `resume=`. They are never taken from the stored config.
RESUME_SETTINGS = ("device", "logger", "imports", "report.features")


def run_train(out: str, resume: str | None, device: str, logger: str | None, **settings: Any) -> None:
    """Train a model or resume a run, and write its report. The arguments are the fields of `schemas.Train`."""
    validate_choice("logger", logger or "none", ("none", "wandb"))
    overrides = _get_overrides()
    if resume is None:
        hydra = HydraConfig.get()
        run_directory = RunDirectory(hydra.runtime.output_dir if hydra.mode == RunMode.MULTIRUN else out)
        _defer_to_source_run(settings, overrides)
        config = _make_paths_absolute(parse_config(Config, settings))
    else:
        for key in overrides:
            if key not in ("resume", *RESUME_SETTINGS):
                raise IfsgenError(f"resume= continues with the stored settings, so {key} cannot change; remove it.")
        run_directory = RunDirectory(resume)
        config = run_directory.read_config()

    is_rank_zero = int(os.environ.get("RANK", 0)) == 0  # torchrun sets it
    try:
        with ExitStack() as stack:
            # The directory is created before torch is imported, so that a run that is killed early can be resumed.
            if is_rank_zero:
                stack.enter_context(
                    run_directory.create_run(config) if resume is None else run_directory.acquire_lock()
                )
            # This is the inner context, because `create_run` cleans up only after an `IfsgenError`.
            stack.enter_context(translate_memory_errors())
            _train_and_report(config, run_directory, device, logger, settings["report"]["features"])
    except KeyboardInterrupt:
        if is_rank_zero and run_directory.has_file(CONFIG_FILE):
            _print_resume_hint(run_directory, overrides)
        raise


def _get_overrides() -> dict[str, str]:
    """Return the overrides of this job as the user typed them, by key."""
    overrides: Any = OmegaConf.to_container(HydraConfig.get().overrides.task, resolve=False)
    return {override.lstrip("+~").split("=")[0]: override for override in overrides}


def _defer_to_source_run(settings: dict[str, Any], override_keys: Collection[str]) -> None:
    """With `train.from_run`, unset the default data, model and loss, so that those of the source run apply."""
    if not settings["train"]["from_run"]:
        return
    for group, unset_name in {"data": RUN_DATA_NAME, "model": None, "loss": None}.items():
        if {group, f"{group}.name", "experiment"}.isdisjoint(override_keys):
            settings[group]["name"] = unset_name


def _to_absolute_path(path: str | None) -> Any:
    return os.path.abspath(os.path.expanduser(path)) if path else path


def _make_paths_absolute(config: Config) -> Config:
    """Return `config` with absolute paths, so that the run resumes from any working directory."""
    data = replace(config.data, path=_to_absolute_path(config.data.path), root=_to_absolute_path(config.data.root))
    if data.system and "." in data.system:  # a file, and not a name from the catalog
        data = replace(data, system=_to_absolute_path(data.system))

    autoencoder = replace(config.autoencoder, from_run=_to_absolute_path(config.autoencoder.from_run))
    pretrained_path = _to_absolute_path(autoencoder.pretrained)
    if pretrained_path and os.path.isdir(pretrained_path):  # otherwise it is a name on Hugging Face
        autoencoder = replace(autoencoder, pretrained=pretrained_path)

    train = replace(config.train, from_run=_to_absolute_path(config.train.from_run))
    return replace(config, data=data, autoencoder=autoencoder, train=train)


def _print_resume_hint(run_directory: RunDirectory, overrides: dict[str, str]) -> None:
    arguments = [format_override("resume", run_directory.path)]
    arguments += [shlex.quote(overrides[key]) for key in RESUME_SETTINGS if key in overrides]
    print_to_stderr(f"stopped; continue with {' '.join(arguments)}")


def _train_and_report(
    config: Config, run_directory: RunDirectory, device: str, logger: str | None, features: str | None
) -> None:
    """Train on all ranks, and write the results on rank 0."""
    from ifsgen.api import job
    from ifsgen.runtime.devices import select_device
    from ifsgen.runtime.distributed import broadcast_object, get_rank, join_process_group

    with ExitStack() as stack:
        with join_process_group(select_device(device)):
            # The default directory has a timestamp, which differs between the ranks.
            run_directory = RunDirectory(broadcast_object(run_directory.path))
            if get_rank() > 0:
                job.run_job(config, run_directory, device, [], report_features=features)
                return
            wandb = stack.enter_context(closing(WandbLogger(config, run_directory))) if logger == "wandb" else None
            with closing(ProgressBar()) as progress_bar:
                callbacks = [progress_bar, wandb] if wandb else [progress_bar]
                model = job.run_job(config, run_directory, device, callbacks, report_features=features)
        _write_results(model, run_directory, features, wandb)


def _write_results(
    model: "Model", run_directory: RunDirectory, features: str | None, wandb: WandbLogger | None
) -> None:
    """Write the report, run the check if the modality asks for it, and print the verdicts."""
    from ifsgen.api.check import check
    from ifsgen.api.report import write_report

    try:
        with translate_memory_errors():
            assessment = write_report(model, run_directory.path, features=features)
    except IfsgenError as error:
        raise IfsgenError(f"the model is saved in {run_directory.path}, but its report failed: {error}") from None
    if wandb:
        wandb.log_result(model.config, assessment.to_json())
    print(*assessment.verdict(), *model.modality.summarize_model(model.sampler), sep="\n")

    if model.modality.should_check(assessment):
        result = check(model)
        file_names = [MAPS_FILE, *result.write_files(run_directory)]
        print(result.verdict)
        print(f"Wrote {', '.join(file_names)} in {run_directory.path}")
    print(f"Report: {run_directory.path / REPORT_FILE}")
