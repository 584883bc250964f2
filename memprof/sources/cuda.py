"""The CUDA caching allocator's counters. Nothing here synchronizes or creates a context."""

import os
import sys
import traceback
from collections.abc import Callable, Iterable
from typing import Any

import torch

from memprof.common.budget import Budget, Stakes
from memprof.common.heartbeat_thread import on_heartbeat_thread
from memprof.common.patching import Patches
from memprof.recording.schema import UNKNOWN
from memprof.sources import cuda_history, torch_private
from memprof.sources.counters import Counters, stat
from memprof.sources.cublas_workspaces import find_workspaces
from memprof.sources.cuda_counter import CudaCounter
from memprof.sources.cuda_graphs import GraphPools
from memprof.sources.cuda_trace import trace_from
from memprof.sources.cudnn_trials import Trials
from memprof.sources.shared_peaks import PEAKS, Stats
from memprof.sources.source import MOST_TRACED_BLOCKS, Blocks, Raw, Reading, Trace
from memprof.sources.torch_private import cudnn_benchmarks

# NVIDIA's, on servers, Jetsons and WSL; then AMD's.
DRIVER_FILES = ("/proc/driver/nvidia", "/dev/nvidiactl", "/dev/nvmap", "/dev/dxg", "/dev/kfd")
# A snapshot makes a dictionary for each block, and one for each frame of each block's stack.
# Either limit is worth about 50 MiB of host memory and half a second.
MOST_BLOCKS, MOST_BLOCKS_WITH_STACKS = MOST_TRACED_BLOCKS, 10_000
# A peak is listed only a few times, so it may have the frames of that many stacks this deep.
DEPTH_AT_A_PEAK = 150


def gpu_may_appear() -> bool:
    """Goes by the driver's files, since asking torch can initialize CUDA and so break `fork`."""
    if not torch.backends.cuda.is_built():
        return False
    return sys.platform != "linux" or any(map(os.path.exists, DRIVER_FILES))


class CudaDevices:
    """Finds the devices that this process uses, as it starts to use them."""

    kind = "cuda"

    def __init__(self, budget: Budget) -> None:
        self.native = True  # other allocators fill only allocated and reserved bytes, if any
        self.sees_peaks = False
        self.shortfall: str | None = None  # what cannot be measured, for the user
        self.history = cuda_history.MemoryHistory()
        self.budget = budget  # for the snapshots that correct the counters
        self._patches = Patches()
        self.graphs = GraphPools()
        for owner, name in torch_private.empty_cache_calls():
            self._patches.wrap(owner, name, self._wrap_users_flush)
        self._sources: dict[int, CudaSource] = {}
        self._readable: bool | None = None  # unknown until CUDA is initialized
        self.counter = CudaCounter.start()  # without it, torch's peaks are shared with the user
        for index in self._in_use():
            self.stats(index, reset_peak=True)  # peaks from before the profiler are not this run's

    def new_sources(self, in_use: Iterable[str] = ()) -> "list[CudaSource]":
        """Returns sources for the devices that the allocator has begun to use.

        It needs no `in_use`.
        """
        fresh = {index: CudaSource(index, self) for index in self._in_use()}
        self._sources.update(fresh)
        return list(fresh.values())

    def stats(self, index: int, reset_peak: bool = False) -> Stats:
        """Returns torch's statistics, or none where they may not be read just now."""
        # cudaMallocAsync's counters are the driver's, and a call to it may spoil a graph capture.
        must_wait = (self.graphs.is_capturing and not self.native) or on_heartbeat_thread()
        if must_wait:
            return {}
        if self.counter is not None:
            if (stats := self.counter.stats(index, reset_peak)) is not None:
                return stats
            self._share_peaks()
        if not self.sees_peaks:
            return torch.cuda.memory_stats_as_nested_dict(index)
        return PEAKS.read_and_reset_peak(index) if reset_peak else PEAKS.read(index)

    def snapshot(self, with_events: bool = False, for_peak: bool = False) -> dict[str, Any] | None:
        """Returns the allocator's snapshot, or None if it has none or it would cost too much."""
        if not self.native or on_heartbeat_thread() or self._is_too_large(for_peak):
            return None
        return torch_private.cuda_snapshot(with_events)

    @property
    def leaves_out_trials(self) -> bool:
        return self.counter is not None and self.counter.leaves_out_trials

    @property
    def is_snapshot_too_large(self) -> bool:
        return self._is_too_large(for_peak=False)

    def _is_too_large(self, for_peak: bool) -> bool:
        sources = self._sources.values()
        blocks = sum(source.peek().blocks for source in sources)
        if self.history.is_users:
            return blocks > MOST_BLOCKS_WITH_STACKS
        with_stacks = sum(source.blocks_with_stacks for source in sources)
        if for_peak:
            depth = sum(1 for _ in traceback.walk_stack(sys._getframe()))
            with_stacks = with_stacks * min(depth, DEPTH_AT_A_PEAK) // DEPTH_AT_A_PEAK
        return blocks > MOST_BLOCKS or with_stacks > MOST_BLOCKS_WITH_STACKS

    def pinned_blocks(self) -> Blocks:
        snapshot = self.snapshot() if self._sources else None
        return cuda_history.traced_blocks((snapshot or {}).get("host_segments", ()))

    def step_ended(self) -> None:
        if (
            self.graphs.surveys_due
            and not self.graphs.is_capturing
            and self.budget.allows(Stakes.LEAK)
        ):
            with self.budget.charged():
                self.graphs.survey((self.snapshot() or {}).get("segments", []))

    def close(self) -> None:
        self.history.stop()
        self.graphs.close()
        self._patches.undo()
        self._stop_counter()
        self.sees_peaks, self._sources = False, {}

    def _stop_counter(self) -> None:
        counter, self.counter = self.counter, None
        if counter is not None:
            counter.close()

    def _wrap_users_flush(self, real: Callable[[], None]) -> Callable[[], None]:
        @torch_private.never_compiled
        def empty_cache() -> None:
            watched = [(i, s.trials, self.stats(i)) for i, s in self._sources.items() if s.trials]
            real()
            for index, trials, before in watched:
                trials.user_flushed(before, self.stats(index))
            if self.counter is not None:  # which is told of blocks, but not of segments
                for index in list(self._sources):
                    self.stats(index)

        return empty_cache

    def _in_use(self) -> list[int]:
        """Returns the newly used devices.

        Unused devices are only read: under cudaMallocAsync, a reset would create a context.
        """
        if self._readable is None and torch.cuda.is_initialized() and not on_heartbeat_thread():
            self._readable = self._open()
        return [
            index
            for index in range(torch.cuda.device_count() if self._readable else 0)
            if index not in self._sources and stat(self.stats(index), "reserved_bytes", "peak") > 0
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
            self._stop_counter()
            return False
        if self.native and self.counter is not None:
            self.sees_peaks = True
        else:
            self._share_peaks()
        return True

    def _share_peaks(self) -> None:
        self._stop_counter()
        self.sees_peaks = PEAKS.open(torch_private.peak_calls("cuda"))
        if self.sees_peaks:
            self._patches.on_undo(PEAKS.close)
        else:
            self.shortfall = (
                "With this version of torch, GPU peaks cannot be read without changing your own, "
                "so they are unknown."
            )


class CudaSource:
    """One GPU. Its readings leave out cuDNN's trials, and count the pools of CUDA graphs."""

    def __init__(self, index: int, devices: CudaDevices) -> None:
        properties = torch.cuda.get_device_properties(index)
        self.index = index
        self.name = f"cuda:{index}"
        self.model: str | None = properties.name
        self.capacity: int | None = int(properties.total_memory * _memory_fraction(index))
        self.uuid = str(properties.uuid) if hasattr(properties, "uuid") else None
        self.is_unified = bool(getattr(properties, "is_integrated", False))
        self.devices = devices
        self.has_trace = devices.native and devices.sees_peaks
        self.blocks_with_stacks = 0  # an estimate, from how their number rose while tracing
        self.trials: Trials | None = None  # while cudnn.benchmark is on
        self._counters = Counters()
        self._is_tracing = self._keeps_trace = False
        self._read_raw = None if devices.counter is None else devices.counter.raw_reader(index)
        self.read()

    @property
    def graph_pools(self) -> int:
        return self.devices.graphs.reserved[self.index]

    @property
    def largest_trial(self) -> int:
        """How far cuDNN's trials rose above a peak."""
        counter = self.devices.counter
        return 0 if counter is None else counter.largest_trial(self.index)

    @property
    def unallocated_in_pools(self) -> int:
        return self.devices.graphs.unallocated.get(self.index, 0)

    @property
    def segment_changes(self) -> int:
        """Rises whenever the allocator takes memory from the driver or gives some back."""
        reserved = self._counters.reserved
        return reserved["allocated"] + reserved["freed"] + reserved["current"]

    @property
    def last(self) -> Reading:
        """The last reading that was made from torch's statistics."""
        return self._counters.last

    def read(self) -> Reading:
        return self.with_graph_pools(self.read_torchs_own())

    def read_torchs_own(self) -> Reading:
        stats = self.devices.stats(self.index)
        return self._take(stats, resets_peak=False) if stats else self.last

    def peek(self) -> Reading:
        counter = self.devices.counter
        return self.last if counter is None else Reading._make(counter.peek(self.index))

    def read_and_reset_peak(self) -> Reading:
        devices = self.devices
        stats, trials = devices.stats(self.index, reset_peak=True), self.trials
        if not stats:
            return self.with_graph_pools(self.last)
        had_trials = trials is not None and trials.happened(stats)
        # A trial that does not fit is retried smaller, which is no sign of fragmentation.
        now = self._take(stats, resets_peak=True, skips_retries=had_trials)
        if had_trials and not devices.leaves_out_trials:
            now = now._replace(peak_allocated=UNKNOWN, peak_reserved=UNKNOWN)
        self.trials = Trials(stats) if cudnn_benchmarks() and devices.native else None
        return self.with_graph_pools(now)

    def raw_reader(self) -> Callable[[], Raw] | None:
        """Returns what reads the C counter alone, unless its figures need correcting."""
        devices = self.devices
        is_plain = not (
            devices.counter is None
            or self._is_tracing
            or self._keeps_trace
            or devices.graphs.surveys_due
            or (self.trials and not devices.leaves_out_trials)
            or cudnn_benchmarks() != (self.trials is not None)  # switched since the last reading
        )
        return self._read_raw if is_plain else None

    def trace(self, on: bool) -> None:
        if self.devices.native:
            self._is_tracing = on
            self.devices.history.keep_stacks(on)

    def traced_blocks(self, sample: Iterable[int] = ()) -> Blocks | None:
        if not self.devices.native:
            return None
        segments = self._segments()
        if segments is None:
            return cuda_history.traced_blocks_at(sample) or None
        blocks = cuda_history.traced_blocks(segments)
        self.blocks_with_stacks = len(blocks)
        return blocks

    def keep_trace(self, on: bool, whole_step: bool) -> None:
        if self.has_trace:
            self._keeps_trace = on
            self.devices.history.keep_trace(on, whole_step)

    def trace_since(self, moment: int) -> Trace | None:
        """Returns the blocks since `moment`.

        The user's own history may hold millions of events, so only ours is read.
        """
        if not self.has_trace or self.devices.graphs.is_capturing:
            return None
        has_events, now = self.devices.history.has_events, self.read().allocations
        snapshot = self.devices.snapshot(with_events=has_events, for_peak=True)
        if snapshot is None:
            return None
        if not has_events:
            snapshot["device_traces"] = []
        return trace_from(snapshot, self.index, now, moment)

    def workspaces(self, is_tensors: Callable[[int], bool]) -> dict[int, int]:
        """Returns the sizes of cuBLAS's workspaces, by address."""
        return find_workspaces(self.index, self._segments() or [], is_tensors)

    def close(self) -> None:
        """Does nothing, since CudaDevices owns what was installed."""

    def _segments(self) -> list[dict[str, Any]] | None:
        snapshot = self.devices.snapshot()
        if snapshot is None:
            return None
        return [s for s in snapshot["segments"] if s["device"] == self.index]

    def _take(self, stats: Stats, resets_peak: bool, skips_retries: bool = False) -> Reading:
        before = self._counters.last.blocks
        now = self._counters.reading(stats, resets_peak, self.devices.sees_peaks, skips_retries)
        rise = now.blocks - before if self._is_tracing or self._keeps_trace else 0
        if rise or self.blocks_with_stacks > now.blocks:
            self.blocks_with_stacks = max(min(self.blocks_with_stacks + rise, now.blocks), 0)
        return now

    def with_graph_pools(self, now: Reading) -> Reading:
        pools = self.devices.graphs.unallocated.get(self.index)
        if not pools:
            return now
        peak = now.peak_allocated
        return now._replace(
            allocated=min(now.allocated + pools, now.reserved),
            peak_allocated=peak if peak == UNKNOWN else min(peak + pools, now.peak_reserved),
        )


def _memory_fraction(index: int) -> float:
    try:
        with torch.cuda.device(index):  # some versions' getter changes the current device
            # With no cap set, cudaMallocAsync answers with a huge number.
            return min(torch.cuda.get_per_process_memory_fraction(index), 1.0)
    except (AttributeError, RuntimeError):  # an older torch, or another allocator
        return 1.0
