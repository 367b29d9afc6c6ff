"""The limit on how long a search runs: a wall-clock deadline, or a fixed amount of work."""

import time
from typing import Self

from ifsgen.config import validate_range

MAX_SECONDS = 10**8  # the upper limit of `train.seconds`


class TimeBudget:
    """Tracks the seconds that a search has left.

    Every expensive step calls `charge` with an estimate of its duration, in *nominal seconds*. The estimates depend
    only on array sizes, so a search that is limited by them gives the same result on a fast and on a slow machine.

    Args:
        seconds: The wall-clock limit, starting now; charges are then ignored. If None, charges are counted instead.
        nominal_seconds: The limit on the sum of the charges, if `seconds` is None.
    """

    def __init__(self, seconds: float | None, nominal_seconds: float) -> None:
        validate_range("the search's time limit in seconds", seconds, 0, MAX_SECONDS)
        self.total_seconds = nominal_seconds if seconds is None else seconds
        self._start_time = None if seconds is None else time.perf_counter()
        self._charged_seconds = 0.0
        self._parent: TimeBudget | None = None

    @property
    def remaining_seconds(self) -> float:
        """The seconds left, which are negative once the budget is exceeded."""
        if self._start_time is None:
            return self.total_seconds - self._charged_seconds
        return self.total_seconds - (time.perf_counter() - self._start_time)

    def charge(self, nominal_seconds: float) -> None:
        """Record the estimated duration of a step, here and in all parent budgets."""
        self._charged_seconds += nominal_seconds
        if self._parent is not None:
            self._parent.charge(nominal_seconds)

    def create_child(self, fraction: float) -> Self:
        """Return a budget with `fraction` of the remaining seconds. What it uses also counts against this budget."""
        seconds = fraction * max(0.0, self.remaining_seconds)
        child = type(self)(None if self._start_time is None else seconds, seconds)
        child._parent = self
        return child
