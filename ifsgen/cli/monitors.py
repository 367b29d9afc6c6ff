"""The callbacks of the training command: the progress bar and the Weights & Biases logger."""

import os
import sys
from collections.abc import Callable
from typing import Any

from tqdm import tqdm

from ifsgen.cli.console import print_to_stderr
from ifsgen.config import Config, to_plain_data
from ifsgen.runtime.callbacks import Callback
from ifsgen.runtime.storage import SAMPLES_FILE, RunDirectory

PROGRESS_METRICS = ("step", "loss", "constant", "ratio")
TERMINAL_REFRESH_SECONDS = 0.1
LOG_FILE_REFRESH_SECONDS = 10  # each refresh adds to the file

WANDB_LOGIN_TIMEOUT_SECONDS = 20  # without a timeout, a missing API key prompts forever on a terminal
WANDB_INIT_TIMEOUT_SECONDS = 30
WANDB_STAGES = ("autoencoder", "sharpening", "ifs")
WANDB_BOUND_KEYS = ("certified", "constant", "measured", "floor", "one_point", "vacuous")
WANDB_FRACTAL_IMAGE_KEYS = ("self_similar", "hausdorff", "f1")


class ProgressBar(Callback):
    """Prints the notes, and one progress bar for each stage, on stderr."""

    def __init__(self) -> None:
        self.bar: Any = None
        self.stage: str | None = None

    def on_note(self, text: str) -> None:
        print_to_stderr(f"note: {text}")

    def on_metrics(self, row: dict[str, Any]) -> None:
        if row["stage"] != self.stage:
            self.close()
            self.stage = row["stage"]
            self.bar = tqdm(
                desc=self.stage,
                total=1.0,
                initial=row["progress"],
                bar_format="{desc:11} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}",
                mininterval=TERMINAL_REFRESH_SECONDS if sys.stderr.isatty() else LOG_FILE_REFRESH_SECONDS,
                miniters=0,
            )
        self.bar.set_postfix({key: row[key] for key in PROGRESS_METRICS if key in row}, refresh=False)
        self.bar.update(row["progress"] - self.bar.n)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


class WandbLogger(Callback):
    """Logs the config, the metrics, the samples and the bounds. Its first failure disables it; training continues."""

    def __init__(self, config: Config, run_directory: RunDirectory) -> None:
        self.config = config
        self.run_directory = run_directory
        self.is_enabled = True
        self.run: Any = None  # created on first use, so that a rejected job leaves no files

    def on_metrics(self, row: dict[str, Any]) -> None:
        metrics = {f"{row['stage']}/{key}": value for key, value in row.items() if key != "stage"}
        self._call_safely(lambda: self.run.log(metrics))

    def log_result(self, config: Config, result: dict[str, Any]) -> None:
        """Log the resolved `config`, the main values of `result` (the contents of `bound.json`), and the samples."""
        self._call_safely(lambda: self._log_result(config, result))

    def close(self) -> None:
        if self.run is not None:
            self._call_safely(self.run.finish)

    def _call_safely(self, action: Callable[[], object]) -> None:
        """Call `action` with a started run, and turn any exception into a warning."""
        if not self.is_enabled:
            return
        try:
            if self.run is None:
                self._start_run()
            action()
        except Exception as error:
            self.is_enabled = False
            print_to_stderr(
                f"warning: wandb failed ({error}); the run continues, and its metrics are in {self.run_directory.path}."
            )

    def _start_run(self) -> None:
        import wandb

        self.run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "ifsgen"),
            name=self.run_directory.path.name,
            dir=str(self.run_directory.path),
            config=to_plain_data(self.config),
            settings=wandb.Settings(login_timeout=WANDB_LOGIN_TIMEOUT_SECONDS, init_timeout=WANDB_INIT_TIMEOUT_SECONDS),
        )
        for stage in WANDB_STAGES:  # each stage counts its steps from 0, and wandb drops steps that go backwards
            self.run.define_metric(f"{stage}/*", step_metric=f"{stage}/step")

    def _log_result(self, config: Config, result: dict[str, Any]) -> None:
        import wandb

        self.run.config.update(to_plain_data(config), allow_val_change=True)

        values = {key: result.get(key) for key in WANDB_BOUND_KEYS} | result.get("bounds", {})
        if image_fit := result.get("picture"):
            values |= {key: image_fit[key] for key in WANDB_FRACTAL_IMAGE_KEYS}
            values["collage"] = image_fit["collage"]["bound"]
        row = {f"bound/{key}": value for key, value in values.items() if value is not None}
        if self.run_directory.has_file(SAMPLES_FILE):
            row["samples"] = wandb.Image(str(self.run_directory.path / SAMPLES_FILE))
        self.run.log(row)
