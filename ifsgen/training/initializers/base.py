"""The base class of initializers."""

from collections.abc import Callable

from ifsgen.runtime.loop import Stage
from ifsgen.training.task import Task


class Start:
    """An initializer, which sets the block's weights before the first training step.

    This class keeps the random weights that the block was built with, and is `train.start=random`. A subclass
    implements `apply`, and takes its options as keyword-only arguments.

    Attributes:
        task: The block and the data.
        time_fraction: The fraction of `train.seconds` that `apply` may use.
        finish_time_fraction: The fraction of `train.seconds` that is reserved for `finish` and for the other work
            after the last step.

    >>> class SmallWeights(Start):
    ...     def apply(self, seconds):
    ...         for weight in self.task.block.parameters():
    ...             weight.data *= 0.1
    """

    time_fraction = 0.5
    finish_time_fraction = 0.02

    def __init__(self, task: Task) -> None:
        self.task = task

    def apply(self, seconds: float | None) -> None:
        """Change the weights of `self.task.block` in place, within the time limit `seconds` if there is one."""

    def finish(self, seconds: float | None) -> None:
        """Refine the weights after the last training step, within the time limit `seconds` if there is one."""

    def initialize_stage(self, stage: Stage, prepare_first_step: Callable[[], None], seconds: float | None) -> None:
        """Make `stage` ready for its first step. Only an initializer that runs training steps has to override this.

        Args:
            stage: The stage that trains `self.task.block`.
            prepare_first_step: A function that must be called after `apply` and before any training step.
            seconds: The time limit of the whole stage, if there is one.
        """
        self.apply(scale_time_limit(seconds, self.time_fraction))
        prepare_first_step()


def scale_time_limit(seconds: float | None, fraction: float) -> float | None:
    """Return `fraction` of the time limit `seconds`, or None if there is no limit."""
    return None if seconds is None else fraction * seconds
