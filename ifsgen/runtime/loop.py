"""The training loop that every stage uses, with its budget, metrics, checkpoints and signal handling."""

import math
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ifsgen.errors import IfsgenError, Interrupted
from ifsgen.runtime.callbacks import Callback
from ifsgen.runtime.distributed import (
    average_gradients,
    barrier,
    broadcast_object,
    broadcast_state,
    get_rank,
    synchronize_progress,
)
from ifsgen.runtime.optimizer import Optimizer
from ifsgen.runtime.schedule import compute_trapezoid_factor
from ifsgen.runtime.seeding import derive_seed
from ifsgen.runtime.storage import CHECKPOINT_FILE, RunDirectory

METRICS_ROWS_PER_STAGE = 100  # one for each percent of progress
MAX_METRICS_INTERVAL_SECONDS = 10.0  # so that a slow stage still shows progress


class Stage(nn.Module):
    """One phase of training, such as that of the autoencoder or of the IFS. Its `state_dict` is the whole checkpoint.

    `train_stage` calls `begin`, then `backward` and `after_step` for each step, and then `end`.

    Attributes:
        name: The stage's name in metrics and checkpoints. It is also hashed into the seed of each step.
        learning_rate: The peak learning rate.
        learning_rate_setting: The config key of `learning_rate`, for the error message if training diverges.
        loss_limit: The absolute loss at which training counts as diverged.
        optimiser: The optimizer. This spelling is a key prefix in checkpoints.
    """

    name: str
    learning_rate: float
    learning_rate_setting: str
    loss_limit = math.inf
    optimiser: Optimizer

    def begin(self, seconds: float | None) -> None:
        """Prepare for the first step, within the stage's time budget of `seconds`. A resumed stage skips this."""

    def backward(self, step: int, progress: float, generator: torch.Generator) -> Tensor:
        """Compute the gradients of the parameters for one batch, and return the detached scalar loss.

        Args:
            step: The index of the step, from 0.
            progress: The fraction of the budget that is used.
            generator: The source of all randomness in the step. It is seeded for this step and this rank.
        """
        raise NotImplementedError

    def get_learning_rate_factor(self, step: int, progress: float) -> float:
        """Return the factor by which `learning_rate` is multiplied in this step."""
        return compute_trapezoid_factor(step, progress)

    def after_step(self) -> None:
        """Process the weights that the optimizer has just updated."""

    def get_reserved_time_fraction(self) -> float:
        """Return the fraction of a time budget that is reserved for `end`."""
        return 0.0

    def end(self, seconds: float | None) -> None:
        """Finish the stage after its last step, within the remaining `seconds`."""

    def get_metrics(self) -> dict[str, float]:
        """Return the stage's own entries for a row of metrics."""
        return {}


@dataclass
class Session:
    """The state that the stages of one job share.

    Attributes:
        seed: The seed of the run.
        device: The device on which this process trains.
        run_directory: Where the run is stored, or None for a run that is kept in memory.
        callbacks: The receivers of notes and metrics.
        checkpoint_seconds: The interval between checkpoints.
        history: The rows of metrics of all stages so far.
        notes: The notes so far, for `config.yaml` and the report.
        report_features: The `report.features` of the command line. A stored one is never downloaded.
    """

    seed: int
    device: torch.device
    run_directory: RunDirectory | None = None
    callbacks: Sequence[Callback] = ()
    checkpoint_seconds: float = 30.0
    history: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    report_features: str | None = None

    @property
    def writable_directory(self) -> RunDirectory | None:
        """The run directory on rank 0, which is its only writer, and None on the other ranks."""
        return self.run_directory if get_rank() == 0 else None

    def emit_note(self, text: str) -> None:
        """Record a fact about the run in `notes`, and pass it to the callbacks."""
        self.notes.append(text)
        self.emit_status(text)

    def emit_status(self, text: str) -> None:
        """Pass a message to the callbacks without recording it, such as one about progress."""
        for callback in self.callbacks:
            callback.on_note(text)

    def record_metrics(self, row: dict[str, Any]) -> None:
        """Append `row` to `history` and to `metrics.jsonl`, and pass it to the callbacks."""
        self.history.append(row)
        if self.writable_directory:
            self.writable_directory.append_metrics(row)
        for callback in self.callbacks:
            callback.on_metrics(row)


def train_stage(stage: Stage, session: Session, steps: int | None, seconds: float | None = None) -> None:
    """Train `stage` until either budget is used, resuming from its checkpoint if the run directory has one.

    Args:
        stage: The stage to train.
        session: The job that the stage belongs to.
        steps: The maximum number of steps, or None for no limit.
        seconds: The time budget, including `stage.begin` and `stage.end`, or None for no limit.

    Raises:
        IfsgenError: If training diverges.
        Interrupted: On SIGINT or SIGTERM, if the session has a run directory. The current step is checkpointed first.
    """
    resume_point = _restore_checkpoint(stage, session)
    _truncate_history(session, stage.name, resume_point)
    _TrainingLoop(stage, session, steps, seconds, resume_point).run()


def read_checkpoint_stage_name(session: Session) -> str | None:
    """Return the name of the stage that wrote the latest checkpoint, or None if there is no checkpoint."""
    directory = session.run_directory
    if directory is None or (file_name := directory.find_latest_checkpoint()) is None:
        return None
    with directory.guard_read(file_name):
        return directory.read_tensor_info(file_name)["stage"]


class _ResumePoint(NamedTuple):
    """The state of the loop at a checkpoint."""

    step: int
    elapsed_seconds: float


class _TrainingLoop:
    """One call of `train_stage`. All times are in seconds since the stage began, including the time before a resume."""

    def __init__(
        self,
        stage: Stage,
        session: Session,
        max_steps: int | None,
        max_seconds: float | None,
        resume_point: _ResumePoint | None,
    ) -> None:
        self.stage = stage
        self.session = session
        self.max_steps = max_steps
        self.max_seconds = max_seconds
        self.is_resumed = resume_point is not None
        self.step, elapsed_seconds = resume_point or _ResumePoint(0, 0.0)
        self.clock_origin = time.perf_counter() - elapsed_seconds

        self.setup_seconds = 0.0  # the duration of `stage.begin`
        self.available_seconds = math.inf  # the part of the time budget that is left for steps
        self.progress = 0.0

        # The loss is summed on the device and read only for a row of metrics, because a read waits for the device.
        self.loss_sum = torch.zeros((), device=session.device)
        self.loss_count = 0
        self.last_metrics_index = 0
        self.last_metrics_time = 0.0
        self.last_checkpoint_time = 0.0

    def run(self) -> None:
        self._begin()
        has_directory = self.session.run_directory is not None
        with _defer_stop_signals(enabled=has_directory) as caught_signals, torch.enable_grad():
            self._run_steps(caught_signals)
        if caught_signals:
            raise Interrupted(caught_signals[0])
        self._end()

    def _begin(self) -> None:
        if self.is_resumed:
            self.setup_seconds = _get_recorded_setup_seconds(self.session, self.stage.name)
        else:
            self.stage.begin(self.max_seconds)
            self.setup_seconds = self._get_elapsed_seconds()
        broadcast_state(self.stage)

        if self.max_seconds is not None:
            unreserved_fraction = 1 - self.stage.get_reserved_time_fraction()
            self.available_seconds = self.max_seconds * unreserved_fraction - self.setup_seconds
        self.progress = broadcast_object(self._compute_progress())
        self.last_metrics_index = self._get_metrics_index()
        self.last_metrics_time = self._get_elapsed_seconds()
        self.last_checkpoint_time = self.last_metrics_time

    def _run_steps(self, caught_signals: list[int]) -> None:
        # The first row follows the installation of the signal handlers. A run that is seen to have started therefore
        # writes a checkpoint when it is stopped.
        if self.step == 0:
            self._record_metrics()

        generator = torch.Generator(self.session.device)
        while self.progress < 1:
            self._take_step(generator)
            self.progress, must_stop = synchronize_progress(self._compute_progress(), bool(caught_signals))

            is_checkpoint_due = self._is_checkpoint_due(must_stop)
            if is_checkpoint_due or self._is_metrics_row_due():
                self._record_mean_loss()
            if is_checkpoint_due:
                self._write_checkpoint()
            if must_stop:
                barrier()  # `torchrun` kills all ranks when one exits, so they wait for the checkpoint of rank 0.
                raise Interrupted(caught_signals[0] if caught_signals else signal.SIGTERM)

    def _take_step(self, generator: torch.Generator) -> None:
        stage = self.stage
        generator.manual_seed(derive_seed(self.session.seed, stage.name, self.step, get_rank()))
        try:
            self.loss_sum += stage.backward(self.step, self.progress, generator)
        except torch.linalg.LinAlgError:  # The eigenvalue routines raise this for weights that are not finite.
            raise self._create_divergence_error() from None
        average_gradients(stage.optimiser.get_gradients())
        stage.optimiser.step(stage.learning_rate * stage.get_learning_rate_factor(self.step, self.progress))
        stage.after_step()
        self.step += 1
        self.loss_count += 1

    def _end(self) -> None:
        self._require_finite_parameters()
        if self.max_seconds is None:
            self.stage.end(None)
        else:
            self.stage.end(max(0.0, self.max_seconds - self._get_elapsed_seconds()))
        broadcast_state(self.stage)
        self._record_metrics()

    def _get_elapsed_seconds(self) -> float:
        return time.perf_counter() - self.clock_origin

    def _compute_progress(self) -> float:
        """Return the used fraction of the step budget or of the time budget, whichever is larger."""
        if self.max_steps == 0 or self.available_seconds <= 0:
            return 1.0
        time_progress = (self._get_elapsed_seconds() - self.setup_seconds) / self.available_seconds
        step_progress = 0.0 if self.max_steps is None else self.step / self.max_steps
        return max(time_progress, step_progress)

    def _get_metrics_index(self) -> int:
        return int(self.progress * METRICS_ROWS_PER_STAGE)

    def _is_metrics_row_due(self) -> bool:
        return (
            self._get_metrics_index() > self.last_metrics_index
            or self._get_elapsed_seconds() - self.last_metrics_time > MAX_METRICS_INTERVAL_SECONDS
        )

    def _is_checkpoint_due(self, must_stop: bool) -> bool:
        if self.session.writable_directory is None:
            return False
        return must_stop or self._get_elapsed_seconds() - self.last_checkpoint_time >= self.session.checkpoint_seconds

    def _record_metrics(self, **values: float) -> None:
        row = {
            "stage": self.stage.name,
            "step": self.step,
            "seconds": round(self._get_elapsed_seconds(), 3),
            "progress": min(1.0, self.progress),
        }
        self.session.record_metrics(row | values | self.stage.get_metrics())

    def _record_mean_loss(self) -> None:
        """Record a row with the mean loss of the steps since the previous row."""
        mean_loss = float(self.loss_sum) / self.loss_count
        if not abs(mean_loss) < self.stage.loss_limit:  # The negation also catches NaN.
            raise self._create_divergence_error()
        self._record_metrics(loss=mean_loss)

        self.loss_sum.zero_()
        self.loss_count = 0
        self.last_metrics_time = self._get_elapsed_seconds()
        self.last_metrics_index = self._get_metrics_index()

    def _write_checkpoint(self) -> None:
        assert self.session.writable_directory is not None
        self._require_finite_parameters()
        info = {"stage": self.stage.name, "step": self.step, "seconds": self._get_elapsed_seconds()}
        self.session.writable_directory.write_tensors(CHECKPOINT_FILE, self.stage.state_dict(), info)
        self.last_checkpoint_time = self._get_elapsed_seconds()

    def _require_finite_parameters(self) -> None:
        if not all(parameter.isfinite().all() for parameter in self.stage.parameters()):
            raise self._create_divergence_error()

    def _create_divergence_error(self) -> IfsgenError:
        stage = self.stage
        return IfsgenError(
            f"the {stage.name} loss diverged by step {self.step}; "
            f"lower {stage.learning_rate_setting} from {stage.learning_rate:g}."
        )


def _restore_checkpoint(stage: Stage, session: Session) -> _ResumePoint | None:
    """Load the latest checkpoint into `stage`. Return None if there is none, or if another stage wrote it."""
    directory = session.run_directory
    if directory is None or (file_name := directory.find_latest_checkpoint()) is None:
        return None
    with directory.guard_read(file_name):
        tensors, info = directory.read_tensors(file_name)
        if info["stage"] != stage.name:
            return None
        stage.load_state_dict(tensors)
        return _ResumePoint(int(info["step"]), float(info["seconds"]))


def _truncate_history(session: Session, stage_name: str, resume_point: _ResumePoint | None) -> None:
    """Delete the stage's rows of metrics after `resume_point`, because those steps are about to be repeated."""
    last_step = -1 if resume_point is None else resume_point.step
    session.history[:] = [row for row in session.history if row["stage"] != stage_name or row["step"] <= last_step]
    if session.writable_directory:
        session.writable_directory.write_metrics(session.history)


def _get_recorded_setup_seconds(session: Session, stage_name: str) -> float:
    """Return the duration of the stage's `begin`, which is the time in its first row of metrics."""
    return next((row["seconds"] for row in session.history if row["stage"] == stage_name), 0.0)


@contextmanager
def _defer_stop_signals(enabled: bool) -> Iterator[list[int]]:
    """Append SIGINT and SIGTERM to the yielded list instead of stopping, so that a step can finish and be saved."""
    caught_signals: list[int] = []
    previous_handlers = {}
    # Python allows only the main thread to install signal handlers.
    if enabled and threading.current_thread() is threading.main_thread():
        for stop_signal in (signal.SIGINT, signal.SIGTERM):
            previous_handlers[stop_signal] = signal.signal(stop_signal, lambda number, _: caught_signals.append(number))
    try:
        yield caught_signals
    finally:
        for stop_signal, handler in previous_handlers.items():
            signal.signal(stop_signal, handler)
