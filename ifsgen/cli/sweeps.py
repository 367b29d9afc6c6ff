"""The setup of a sweep (`--multirun`), before its first job."""

import os
import sys
from pathlib import Path
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from ifsgen.cli.console import print_to_stderr
from ifsgen.cli.workers import register_graceful_backend
from ifsgen.errors import IfsgenError, translate_write_errors


class SweepSetup(Callback):
    """The Hydra callback that `conf/train.yaml` names. Hydra calls it before it writes `multirun.yaml`."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        try:
            _create_sweep_directory(Path(config.hydra.sweep.dir))
        except IfsgenError as error:
            print_to_stderr(f"error: {error}")
            sys.exit(1)  # Hydra would turn an exception into a warning, and continue
        if "joblib" in config.hydra.launcher._target_:
            register_graceful_backend()


def _create_sweep_directory(directory: Path) -> None:
    """Create `directory`, or accept one that holds only `multirun.yaml`, as a sweep of rejected jobs leaves it."""
    file_paths = (Path(parent, name) for parent, _, names in os.walk(directory) for name in names)
    if directory.is_file() or any(path != directory / "multirun.yaml" for path in file_paths):
        raise IfsgenError(f"{directory} exists and is not an empty directory; choose another out=.")
    with translate_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
