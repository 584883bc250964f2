"""The GPUs' peaks from memprof's own C counter, so that torch's never need a reset."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from memprof.sources import torch_private
from memprof.sources.shared_peaks import Stats
from memprof.sources.source import Raw


class CudaCounter:
    """Hears of each block from the caching allocator, and is checked against its statistics."""

    def __init__(self, counter: Any, torchs_stats: Callable[[int], Stats]) -> None:
        self._counter = counter
        self._torchs_stats = torchs_stats
        self.leaves_out_trials: bool = counter.watch_trials()

    @classmethod
    def start(cls) -> "CudaCounter | None":
        """Starts the counter. Returns None where it was not built, or cannot follow this torch."""
        try:
            counter = importlib.import_module("memprof.sources._cuda_counter")
        except ImportError:
            return None
        calls = torch_private.peak_calls("cuda")
        return cls(counter, getattr(*calls[0][:2])) if calls and counter.install() else None

    def stats(self, index: int, reset_peak: bool) -> Stats | None:
        """Returns torch's statistics with our peaks, or None if the counter has missed a block."""
        events = self._counter.events(index)
        stats = self._torchs_stats(index)
        allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
        active, requested = stats["active_bytes"]["all"], stats["requested_bytes"]["all"]
        counts = stats["allocation"]["all"]
        levels = allocated["current"], reserved["current"], active["current"] - requested["current"]
        blocks = counts["current"], counts["allocated"]
        if not self._counter.calibrate(index, events, *levels, *blocks):
            return None
        figures = self._counter.read(index, reset_peak)
        _, _, _, allocated["peak"], reserved["peak"], _, counts["allocated"], _ = figures
        return stats

    def peek(self, index: int) -> tuple[int, ...]:
        """Returns the fields of a reading, without taking any lock of torch's."""
        return self._counter.read(index, False)

    def largest_trial(self, index: int) -> int:
        return self._counter.largest_trial(index)

    def raw_reader(self, index: int) -> Callable[[], Raw]:
        return functools.partial(self._counter.read_raw, index)

    def close(self) -> None:
        self._counter.uninstall()
