"""The CUDA caching allocator's counters. Nothing here synchronizes or creates a context."""

from collections.abc import Callable
from typing import Any

import torch

from memprof import torch_private
from memprof.patching import Patches
from memprof.recording.schema import UNKNOWN
from memprof.sources.cuda_peaks import PEAKS, Stats
from memprof.sources.source import Reading, Stack


class _History:
    """torch's memory history, which is one setting for the process and may be the user's."""

    def __init__(self) -> None:
        self._ours = False
        self._patches = Patches()

    def start(self) -> None:
        if not self._ours and not torch_private.cuda_history_is_on():
            self._ours = torch_private.set_cuda_history(True)
            if self._ours:
                for owner, name in torch_private.cuda_history_calls():
                    self._patches.wrap(owner, name, self._yield_to_user)

    def stop(self) -> None:
        self._patches.undo()
        if self._ours:
            self._ours = False
            torch_private.set_cuda_history(False)

    def _yield_to_user(self, real: Callable[..., None]) -> Callable[..., None]:
        def record_history(*args: Any, **kwargs: Any) -> None:
            self.stop()
            real(*args, **kwargs)

        return record_history


class CudaDevices:
    """Finds the devices that this process uses, as it starts to use them."""

    def __init__(self) -> None:
        self._history = _History()
        self._found: set[int] = set()
        self._shares_peaks: bool | None = None
        if self._ready():
            for index in range(torch.cuda.device_count()):
                self.stats(index, cut=True)  # peaks from before the profiler are not this run's

    def new_sources(self) -> "list[CudaSource]":
        if not self._ready():
            return []
        fresh = [
            index
            for index in range(torch.cuda.device_count())
            if index not in self._found and _stat(self.stats(index), "reserved_bytes", "peak") > 0
        ]
        self._found.update(fresh)
        return [CudaSource(index, self) for index in fresh]

    @property
    def sees_peaks(self) -> bool:
        return bool(self._shares_peaks)

    def stats(self, index: int, cut: bool = False) -> Stats:
        if not self._shares_peaks:
            return torch.cuda.memory_stats_as_nested_dict(index)
        return PEAKS.cut(index) if cut else PEAKS.read(index)

    def trace(self, on: bool) -> None:
        if on:
            self._history.start()
        else:
            self._history.stop()

    def close(self) -> None:
        self._history.stop()
        if self._shares_peaks:
            PEAKS.close()

    def _ready(self) -> bool:
        if self._shares_peaks is None and torch.cuda.is_initialized():
            self._shares_peaks = PEAKS.open()
        return self._shares_peaks is not None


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
        # cudaMallocAsync fills only allocated and reserved bytes, and keeps no history.
        self.native = torch.cuda.get_allocator_backend() == "native"
        self._devices = devices

    def read(self) -> Reading:
        return self._reading(self._devices.stats(self.index))

    def cut(self) -> Reading:
        return self._reading(self._devices.stats(self.index, cut=True))

    def trace(self, on: bool) -> None:
        if self.native:
            self._devices.trace(on)

    def traced_blocks(self) -> dict[int, tuple[int, Stack]]:
        blocks = {}
        for segment in torch_private.cuda_segments() if self.native else []:
            if segment["device"] != self.index:
                continue
            address = segment["address"]
            for block in segment["blocks"]:
                if block["state"] == "active_allocated" and block.get("frames"):
                    frames = reversed(block["frames"])
                    stack = tuple((f["filename"], f["line"], f["name"]) for f in frames)
                    size = block.get("requested_size", block["size"])
                    blocks[block.get("address", address)] = (size, stack)
                address += block["size"]
        return blocks

    def close(self) -> None:
        """CudaDevices owns what was installed."""

    def _reading(self, stats: Stats) -> Reading:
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
            max(_stat(stats, "allocation", "allocated"), 0),
            stats.get("num_alloc_retries", 0),
        )


def _memory_fraction(index: int) -> float:
    try:
        return torch.cuda.get_per_process_memory_fraction(index)
    except (AttributeError, RuntimeError):  # before torch 2.8, or another allocator
        return 1.0
