"""The CUDA caching allocator's counters. Nothing here synchronizes or creates a context."""

import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from memprof.patching import Patches
from memprof.recording.schema import UNKNOWN
from memprof.sources import cuda_history
from memprof.sources.cuda_peaks import PEAKS, Stats
from memprof.sources.source import Reading, Stack

# NVIDIA's, on servers, Jetsons and WSL; then AMD's.
DRIVER_FILES = ("/proc/driver/nvidia", "/dev/nvidiactl", "/dev/nvmap", "/dev/dxg", "/dev/kfd")


class _DriverCounters:
    """cudaMallocAsync's counters are the driver's, and a call to it may spoil a graph capture."""

    def __init__(self, read: Callable[[int, bool], Stats], patches: Patches) -> None:
        self._read = read
        self._lock = threading.RLock()
        self._capturing = False
        self._latest: dict[int, Stats] = {}
        patches.wrap(torch.cuda.CUDAGraph, "capture_begin", self._wrap_begin)
        patches.wrap(torch.cuda.CUDAGraph, "capture_end", self._wrap_end)

    def read(self, index: int, cut: bool) -> Stats:
        with self._lock:
            if not self._capturing:
                self._latest[index] = self._read(index, cut)
            return self._latest.get(index, {})

    def _wrap_begin(self, real: Callable[..., None]) -> Callable[..., None]:
        def capture_begin(*args: Any, **kwargs: Any) -> None:
            with self._lock:
                real(*args, **kwargs)
                self._capturing = True

        return capture_begin

    def _wrap_end(self, real: Callable[..., None]) -> Callable[..., None]:
        def capture_end(*args: Any, **kwargs: Any) -> None:
            try:
                real(*args, **kwargs)
            finally:
                self._capturing = False

        return capture_end


def gpu_may_appear() -> bool:
    """Goes by the driver's files, since asking torch can initialize CUDA and so break `fork`."""
    if not torch.backends.cuda.is_built():
        return False
    return sys.platform != "linux" or any(map(os.path.exists, DRIVER_FILES))


class CudaDevices:
    """Finds the devices that this process uses, as it starts to use them."""

    def __init__(self) -> None:
        self.native = True  # other allocators fill only allocated and reserved bytes, if any
        self.sees_peaks = False
        self.shortfall: str | None = None  # what cannot be measured, for the user
        self._history = cuda_history.History()
        self._patches = Patches()
        self._read: Callable[[int, bool], Stats] = self._read_counters
        self._found: set[int] = set()
        self._readable: bool | None = None  # unknown until CUDA is initialized
        for index in self._in_use():
            self.stats(index, cut=True)  # peaks from before the profiler are not this run's

    def new_sources(self) -> "list[CudaSource]":
        fresh = self._in_use()
        self._found.update(fresh)
        return [CudaSource(index, self) for index in fresh]

    def stats(self, index: int, cut: bool = False) -> Stats:
        return self._read(index, cut)

    def trace(self, on: bool) -> None:
        if on:
            self._history.start()
        else:
            self._history.stop()

    def close(self) -> None:
        self._history.stop()
        self._patches.undo()
        self.sees_peaks = False

    def _in_use(self) -> list[int]:
        """Others are only ever read: under cudaMallocAsync, a reset would create a context."""
        if self._readable is None and torch.cuda.is_initialized():
            self._readable = self._open()
        return [
            index
            for index in range(torch.cuda.device_count() if self._readable else 0)
            if index not in self._found and _stat(self.stats(index), "reserved_bytes", "peak") > 0
        ]

    def _open(self) -> bool:
        try:
            self.native = torch.cuda.get_allocator_backend() == "native"
            torch.cuda.memory_stats_as_nested_dict(0)
        except (AttributeError, RuntimeError):
            self.shortfall = (
                "The CUDA allocator in use gives no statistics, so GPU memory is not measured. "
                "Steps and host memory are still recorded."
            )
            return False
        self.sees_peaks = PEAKS.open()
        if self.sees_peaks:
            self._patches.on_undo(PEAKS.close)
        else:
            self.shortfall = (
                "With this version of torch, GPU peaks cannot be read without changing your own, "
                "so they are unknown."
            )
        if not self.native:
            self._read = _DriverCounters(self._read_counters, self._patches).read
        return True

    def _read_counters(self, index: int, cut: bool) -> Stats:
        if not self.sees_peaks:
            return torch.cuda.memory_stats_as_nested_dict(index)
        return PEAKS.cut(index) if cut else PEAKS.read(index)


class _Total:
    """A count that only rises, although the user's `reset_accumulated_memory_stats` zeroes it."""

    def __init__(self) -> None:
        self._total = self._last = 0

    def update(self, count: int, is_cut: bool) -> int:
        """Only cuts are remembered: reads come from any thread, and so out of order."""
        total = self._total + (count - self._last if count >= self._last else count)
        if is_cut:
            self._total, self._last = total, count
        return total


def _stat(stats: Stats, name: str, metric: str) -> int:
    try:
        return stats[name]["all"][metric]
    except KeyError:
        return UNKNOWN


class CudaSource:
    def __init__(self, index: int, devices: CudaDevices) -> None:
        properties = torch.cuda.get_device_properties(index)
        self.index = index
        self.name = f"cuda:{index}"
        self.model: str | None = properties.name
        self.capacity: int | None = int(properties.total_memory * _memory_fraction(index))
        self.uuid = str(properties.uuid) if hasattr(properties, "uuid") else None
        self.native = devices.native
        self._devices = devices
        self._allocations, self._retries = _Total(), _Total()

    def read(self) -> Reading:
        return self._reading(self._devices.stats(self.index), False)

    def cut(self) -> Reading:
        return self._reading(self._devices.stats(self.index, cut=True), True)

    def trace(self, on: bool) -> None:
        if self.native:
            self._devices.trace(on)

    def traced_blocks(self) -> dict[int, tuple[int, Stack]]:
        return cuda_history.traced_blocks(self.index) if self.native else {}

    def close(self) -> None:
        """CudaDevices owns what was installed."""

    def _reading(self, stats: Stats, is_cut: bool) -> Reading:
        allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
        requested = _stat(stats, "requested_bytes", "current") if self.native else UNKNOWN
        sees_peaks = self._devices.sees_peaks
        return Reading(
            allocated["current"],
            reserved["current"],
            allocated["current"] if requested == UNKNOWN else requested,
            allocated["peak"] if sees_peaks else UNKNOWN,
            reserved["peak"] if sees_peaks else UNKNOWN,
            _stat(stats, "allocation", "current") if self.native else UNKNOWN,
            self._allocations.update(max(_stat(stats, "allocation", "allocated"), 0), is_cut),
            self._retries.update(stats.get("num_alloc_retries", 0), is_cut),
        )


def _memory_fraction(index: int) -> float:
    try:
        with torch.cuda.device(index):  # some versions' getter changes the current device
            return torch.cuda.get_per_process_memory_fraction(index)
    except (AttributeError, RuntimeError):  # an older torch, or another allocator
        return 1.0
