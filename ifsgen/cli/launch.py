"""Running a command under Hydra, so that every error that the user can correct is reported in one line."""

import argparse
import atexit
import gc
import inspect
import os
import re
import signal
import sys
import textwrap
import traceback
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from dataclasses import fields
from importlib import import_module
from importlib.resources import files
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ifsgen.cli.console import configure_output_encoding, print_to_stderr
from ifsgen.cli.error_messages import format_hydra_error, format_unknown_override
from ifsgen.cli.schemas import SCHEMAS
from ifsgen.cli.workers import track_job
from ifsgen.errors import IfsgenError, Interrupted
from ifsgen.runtime.memory import translate_memory_errors

CONFIG_PACKAGE = "ifsgen_conf"
COMPONENT_GROUPS = ("data", "model", "loss")  # the config groups whose presets name a registered component
HELP_WIDTH = 100
SIGNAL_STATUS_OFFSET = 128  # shells report death by signal n as the exit status 128 + n

# The module that defines `run_<command>`. It is imported only when the command runs.
COMMAND_MODULES = {
    "train": "ifsgen.cli.training",
    "sample": "ifsgen.cli.sampling",
    "report": "ifsgen.cli.commands",
    "check": "ifsgen.cli.commands",
    "construct": "ifsgen.cli.commands",
}


class _JobFailedError(Exception):
    """A job of a sweep has failed and printed the cause. Unlike `SystemExit`, this lets the other jobs run."""


def launch_command(command: str) -> None:
    """Run `command` with the arguments in `sys.argv`.

    The exit status is 1 if a job fails, 2 if Hydra rejects the arguments, and 128 + n after signal n.
    """
    configure_output_encoding()
    if {"-h", "--help"} & set(sys.argv[1:]):
        print(_format_help(command))
        return

    atexit.register(_skip_final_garbage_collection)
    ConfigStore.instance().store(f"{command}_schema", SCHEMAS[command])
    if command == "train":
        _store_missing_presets(sys.argv[1:])
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors instead of printing several lines
    previous_handler = signal.signal(signal.SIGTERM, _raise_interrupted)

    def run_job(config: DictConfig) -> None:
        _run_job(command, config)

    try:
        with _skip_help_validation():
            hydra.main(f"pkg://{CONFIG_PACKAGE}", command, "1.3")(run_job)()
    except _JobFailedError:
        sys.exit(1)
    except BrokenExecutor:
        print_to_stderr(
            "error: a worker was killed, often for lack of memory; lower hydra.launcher.n_jobs, and resume= its runs."
        )
        sys.exit(1)
    except (HydraException, OmegaConfBaseException) as error:
        print_to_stderr(f"error: {format_hydra_error(error, command)}")
        sys.exit(2)
    except KeyboardInterrupt as interrupt:
        signal_number = interrupt.args[0] if isinstance(interrupt, Interrupted) else signal.SIGINT
        sys.exit(SIGNAL_STATUS_OFFSET + signal_number)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _list_presets(group: str) -> list[str]:
    return sorted(path.name.removesuffix(".yaml") for path in files(CONFIG_PACKAGE).joinpath(group).iterdir())


def _format_help(command: str) -> str:
    """Format the help text. Hydra's own copies its whole store for each config group, which takes most of a second."""
    paragraphs = [inspect.getdoc(SCHEMAS[command]) or ""]
    if command == "train":
        for group in (*COMPONENT_GROUPS, "experiment"):
            presets = ", ".join(_list_presets(group))
            paragraphs.append(textwrap.fill(f"{group}= {presets}", HELP_WIDTH, subsequent_indent="  "))
    paragraphs.append("Settings, given as key=value or group.key=value (null is automatic, and ??? is required):")
    paragraphs.append(OmegaConf.to_yaml(SCHEMAS[command]) + "\ndocs/reference.md describes each of them.")
    return "\n\n".join(paragraphs)


def _store_missing_presets(arguments: Sequence[str]) -> None:
    """Make `model=NAME` mean `model.name=NAME` if there is no such YAML preset, and likewise `data=` and `loss=`.

    A registered component then needs no preset, and its registry reports an unknown name.
    """
    if any(argument.startswith(("-cd", "--config-dir", "hydra.searchpath")) for argument in arguments):
        return  # the user has presets of their own, which Hydra would validate against ours
    for argument in arguments:
        group, _, names = argument.partition("=")
        if group in COMPONENT_GROUPS and re.fullmatch(r"[\w,-]+", names):  # commas separate the values of a sweep
            for name in set(names.split(",")) - {"", *_list_presets(group)}:
                ConfigStore.instance().store(name, {"name": name}, group=group)


@contextmanager
def _skip_help_validation() -> Iterator[None]:
    """Let Hydra 1.3 build its argument parser on Python 3.14.

    Hydra passes a lazy object as a help string. Python 3.14's argparse validates help strings when they are added,
    and raises on that object. Hydra 1.4 disables the validation itself.
    """
    validate = getattr(argparse.ArgumentParser, "_check_help", None)
    argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]
    try:
        yield
    finally:
        argparse.ArgumentParser._check_help = validate  # type: ignore[attr-defined]


def _raise_interrupted(signal_number: int, _: object) -> None:
    raise Interrupted(signal_number)


def _run_job(command: str, config: DictConfig) -> None:
    """Run one Hydra job, and print its error."""
    hydra_config = HydraConfig.get()
    is_sweep = hydra_config.mode == RunMode.MULTIRUN
    prefix = f"error in job {hydra_config.job.num}" if is_sweep else "error"
    try:
        with track_job(), translate_memory_errors():
            _call_command(command, _resolve_settings(command, config))
        return
    except IfsgenError as error:
        print_to_stderr(f"{prefix}: {error}")
    except Exception:
        if not is_sweep:
            raise
        # Hydra would show only the first failure of a sweep.
        print(f"{prefix}:\n{traceback.format_exc()}", file=sys.stderr, flush=True)

    # This is outside the handlers, because Hydra keeps each exception alive, with the tensors of its context.
    raise _JobFailedError if is_sweep else SystemExit(1)


def _resolve_settings(command: str, config: DictConfig) -> dict[str, Any]:
    """Convert `config` to plain data, and reject missing and unknown settings."""
    try:
        missing_keys = OmegaConf.missing_keys(config)
        if missing_keys:
            key = max(missing_keys)  # any deterministic choice would do
            raise IfsgenError(f"{key} is required; add {key}=…")
        settings: Any = OmegaConf.to_container(config, resolve=True)
    except OmegaConfBaseException as error:
        raise IfsgenError(format_hydra_error(error, command)) from None

    unknown_keys = settings.keys() - {field.name for field in fields(SCHEMAS[command])}  # added with `+key=`
    if unknown_keys:
        raise IfsgenError(format_unknown_override(min(unknown_keys), command))
    return settings


def _call_command(command: str, settings: dict[str, Any]) -> None:
    for module_name in settings.pop("imports", []):
        _import_user_module(module_name)
    with warnings.catch_warnings():
        warnings.showwarning = _print_warning
        warnings.simplefilter("ignore", SyntaxWarning)  # raised when Python first compiles some dependencies
        run_command = getattr(import_module(COMMAND_MODULES[command]), f"run_{command}")
        run_command(**settings)


def _import_user_module(name: str) -> None:
    sys.path.append(os.getcwd())
    try:
        import_module(name)
    except ModuleNotFoundError as error:
        raise IfsgenError(
            f"cannot import {name} ({error}); name a module on the Python path or in the working directory."
        ) from None


def _print_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print_to_stderr(f"warning: {message}")


def _skip_final_garbage_collection() -> None:
    """Exempt all objects from the collection at exit, which would take a quarter of a short command's time.

    Triton, which torchvision and timm import, reports its uncollected objects as leaks on standard error. A command
    that has imported it therefore does the collection.
    """
    if "triton" not in sys.modules:
        gc.freeze()
