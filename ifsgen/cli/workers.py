"""Graceful shutdown of a parallel sweep, so that each running job saves a checkpoint.

By default, joblib kills all its workers as soon as the sweep is interrupted or a signal terminates an idle worker.
"""

import multiprocessing
import signal
import sys
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any

from ifsgen.cli.console import configure_output_encoding
from ifsgen.errors import Interrupted

# The state of a worker process.
_is_running_job = False
_stop_signal: int | None = None


def register_graceful_backend() -> None:
    """Replace joblib's `loky` backend, which is the only one that Hydra's launcher uses."""
    from joblib import register_parallel_backend
    from joblib.parallel import LokyBackend

    class GracefulBackend(LokyBackend):
        """On abort, this signals the workers and waits for their jobs before joblib kills them."""

        def configure(self, *args: Any, **kwargs: Any) -> int:
            self.futures: list[Future[Any]] = []
            return super().configure(*args, initializer=_initialize_worker, **kwargs)

        def submit(self, *args: Any, **kwargs: Any) -> Future[Any]:
            future = super().submit(*args, **kwargs)
            self.futures.append(future)
            return future

        def abort_everything(self, ensure_ready: bool = True) -> None:
            if sys.platform != "win32":  # Windows cannot catch SIGTERM, and sends Ctrl-C to the workers anyway
                for worker in multiprocessing.active_children():
                    worker.terminate()
            wait(self.futures)  # jobs that have not started fail at once in `track_job`
            super().abort_everything(ensure_ready)

    register_parallel_backend("loky", GracefulBackend)


def _initialize_worker() -> None:
    configure_output_encoding()
    for signal_number in signal.SIGINT, signal.SIGTERM:
        signal.signal(signal_number, _handle_stop_signal)


def _handle_stop_signal(signal_number: int, _: object) -> None:
    """Interrupt the running job, if any. An idle worker only records the signal."""
    global _stop_signal
    # Ctrl-C arrives twice, from the terminal and from the sweep. The second must not interrupt the checkpoint.
    is_first_signal = _stop_signal is None and not isinstance(sys.exception(), KeyboardInterrupt)
    _stop_signal = signal_number
    if is_first_signal and _is_running_job:
        raise Interrupted(signal_number)


@contextmanager
def track_job() -> Iterator[None]:
    """Mark this process as running a job. A worker that has received a stop signal starts no further job."""
    global _is_running_job, _stop_signal
    try:
        _is_running_job = True
        if _stop_signal is not None:
            raise Interrupted(_stop_signal)
        yield
    except Interrupted as interrupt:
        if multiprocessing.parent_process():
            _stop_signal = interrupt.args[0]
        raise
    finally:
        _is_running_job = False
