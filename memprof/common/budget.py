"""Keeps optional work within the overhead target."""

import contextlib
import math
import os
import time
from collections.abc import Iterator

FREE_SECONDS = 4.0
SHARE_OF_RUN = 0.01


def time_limit(seconds: float) -> float:
    """memprof's own tests lift every such limit, so that no verdict depends on the machine."""
    return math.inf if os.environ.get("MEMPROF_NO_TIME_LIMITS") else seconds


class Budget:
    """CPU time to spend: a fixed allowance, and a share of the run so far."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._free = time_limit(FREE_SECONDS)
        self._spent = 0.0

    @property
    def is_left(self) -> bool:
        return self._spent < self._free + SHARE_OF_RUN * (time.monotonic() - self._started)

    def charge(self, seconds: float) -> None:
        self._spent += seconds

    @contextlib.contextmanager
    def charged(self) -> Iterator[None]:
        started = time.thread_time()
        try:
            yield
        finally:
            self._spent += time.thread_time() - started
