"""Learning rate schedules, which the setting `train.schedule` selects."""

from typing import Annotated

from ifsgen.runtime.registry import Range, Registry
from ifsgen.runtime.schedule import DEFAULT_DECAY_FRACTION, DEFAULT_WARMUP_STEPS, compute_trapezoid_factor


class Schedule:
    """The base class of schedules, which give the factor on `train.rate` at each step.

    A subclass implements `__call__`, and takes its options as keyword-only arguments.
    """

    def __call__(self, step: int, progress: float) -> float:
        """Return the factor on the learning rate.

        Args:
            step: The index of the step, from 0.
            progress: The used fraction of the step budget or the time budget, in `[0, 1)`.
        """
        raise NotImplementedError


class TrapezoidSchedule(Schedule):
    """A linear warm-up, a plateau at 1, and a linear decay to 0.

    Args:
        warm_up: The number of warm-up steps.
        fall: The final fraction of the budget over which the factor decays.

    >>> TrapezoidSchedule(warm_up=10, fall=0.5)(step=99, progress=0.75)
    0.5
    """

    def __init__(
        self,
        *,
        warm_up: Annotated[int, Range(1, 10**9)] = DEFAULT_WARMUP_STEPS,
        fall: Annotated[float, Range(1e-6, 1)] = DEFAULT_DECAY_FRACTION,
    ) -> None:
        self.warmup_steps = warm_up
        self.decay_fraction = fall

    def __call__(self, step: int, progress: float) -> float:
        return compute_trapezoid_factor(step, progress, self.warmup_steps, self.decay_fraction)


class InverseSqrtSchedule(Schedule):
    """The default `TrapezoidSchedule`, multiplied by `min(1, √(after / (step + 1)))`.

    Minibatch transport gradients are mostly noise, so at a constant learning rate the weights of a long run would
    follow a random walk.

    Args:
        after: The number of steps before the inverse square root decay begins.
    """

    def __init__(self, *, after: Annotated[int, Range(1, 10**9)] = 400) -> None:
        self.decay_start_step = after

    def __call__(self, step: int, progress: float) -> float:
        return compute_trapezoid_factor(step, progress) * min(1, self.decay_start_step / (step + 1)) ** 0.5


SCHEDULES: Registry[Schedule] = Registry(
    "train.schedule", "schedule", {"trapezoid": TrapezoidSchedule, "settling": InverseSqrtSchedule}
)
