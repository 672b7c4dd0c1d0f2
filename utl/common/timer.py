"""The timer for a run's cost. It is paused during work whose result is cached for later runs."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

_paused_seconds = 0.0  # total paused time, in seconds


def read_timer() -> float:
    """Return `time.perf_counter()` minus the total paused time."""
    return time.perf_counter() - _paused_seconds


@contextmanager
def pause_timer() -> Iterator[None]:
    """Pause the timer inside the block. Blocks may be nested."""
    global _paused_seconds
    pause_time = read_timer()
    try:
        yield
    finally:
        _paused_seconds = time.perf_counter() - pause_time
