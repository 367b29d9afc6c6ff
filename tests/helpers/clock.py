"""A fake clock, so that a test of a time budget does the same work on any machine under any load."""

import sys
import time

import pytest


class FakeClock:
    """Advances by `tick_seconds` each time that ifsgen reads it."""

    def __init__(self, tick_seconds: float) -> None:
        self.tick_seconds = tick_seconds
        self.read_count = 0
        self._read_real_clock = time.perf_counter

    @property
    def elapsed_seconds(self) -> float:
        return self.read_count * self.tick_seconds

    def read(self) -> float:
        """Replace `time.perf_counter`. Other libraries get the real time, so that their reads advance nothing."""
        caller_module = sys._getframe(1).f_globals.get("__name__", "")
        if not caller_module.startswith("ifsgen."):
            return self._read_real_clock()
        self.read_count += 1
        return self.elapsed_seconds


def install_fake_clock(monkeypatch: pytest.MonkeyPatch, tick_seconds: float = 0.01) -> FakeClock:
    """Make every `time.perf_counter()` call in ifsgen read a `FakeClock` until the test ends."""
    clock = FakeClock(tick_seconds)
    monkeypatch.setattr(time, "perf_counter", clock.read)
    return clock
