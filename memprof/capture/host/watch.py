"""Decides when host memory is worth a search, and writes what the search finds."""

import sys
from typing import Any

import torch

from memprof.capture.core.event_log import EventLog
from memprof.capture.core.meter import Meter
from memprof.capture.holders import roots, unnamed
from memprof.capture.holders.heap_scan import collector_paused
from memprof.capture.host.containers import GrowingContainers
from memprof.capture.host.objects import ObjectWalk
from memprof.capture.host.workers import WorkerWatch
from memprof.common.budget import Budget
from memprof.common.units import KIB, MIB
from memprof.recording.schema import HostScan
from memprof.sources import torch_private
from memprof.sources.host import Host, malloc_totals

FIRST_ROW = 2
NEW_HIGH = 8 * MIB
LONGEST_GAP = 64  # steps between two looks at RSS
QUIET_STEPS = 1024
MOST_WAITS = 8  # steps, for one that has no heap scan
UNEXPLAINED = 32 * MIB  # over three scans or more, before libraries are searched
LIBRARY_SCANS = 2  # a baseline, and one to compare with it
MOST_LIBRARY_SEARCHES = 2


class HostWatch:
    """Searches Python's objects when RSS reaches a new high, and while a container grows."""

    def __init__(self, event_log: EventLog, meter: Meter, host: Host) -> None:
        self._event_log = event_log
        self._meter = meter
        self._host = host
        self._budget = Budget()
        self._workers = WorkerWatch(event_log)
        self.forget_steps()

    def forget_steps(self) -> None:
        self.next_row = FIRST_ROW
        self._containers = GrowingContainers()
        self._workers.forget_steps()
        self._high: int | None = None
        self._is_growing = False
        self._waits = 0
        self._scan_row = self._episode_row = 0
        self._unexplained = self._unexplained_scans = self._most_free = 0
        self._library_scans = self._library_searches = 0

    def loader_started(self, loader: Any, batches: Any) -> None:
        self._workers.loader_started(loader, batches)
        self.next_row = min(self.next_row, self._event_log.rows + 4)

    def step_ended(self, rss: int, has_paused: bool) -> bool:
        """True if workers have grown. After a heap scan, `has_paused`, a search waits a step."""
        row = self._event_log.rows
        self.next_row = row + min(max(row // 8, 2), LONGEST_GAP)
        if not self._budget.is_left:
            return False
        with self._budget.charged():
            have_grown = self._workers.step_ended()
        self._watch_own_memory(row, rss, has_paused)
        return have_grown

    def _watch_own_memory(self, row: int, rss: int, has_paused: bool) -> None:
        tensors = self._cpu_tensors()
        level = rss - tensors
        if self._high is None:
            self._high = level
        has_risen = level > self._high + NEW_HIGH
        if has_risen and row - self._scan_row > QUIET_STEPS and not self._is_growing:
            self._episode_row = row
        is_time = row - self._scan_row >= (row - self._episode_row) // 5
        if (
            not ((has_risen or self._is_growing) and is_time)
            or torch_private.profiler_sees_python()
        ):
            return
        self._waits = self._waits + 1 if has_paused and self._waits < MOST_WAITS else 0
        if self._waits:
            self.next_row = row + 1
            return
        with self._budget.charged(), collector_paused():
            free = self._scan(rss, tensors)
        growth = self._containers.growth
        self._is_growing = growth > 16 * KIB * (row - self._scan_row) or self._library_scans > 0
        self._is_growing |= growth > MIB
        # No object holds what the C allocator merely keeps, so libraries are not searched for it.
        kept = max(free - self._most_free, 0)
        self._note_unexplained(max(level - self._high - kept, 0), growth)
        self._high, self._scan_row = max(self._high, level), row
        self._most_free += kept

    def _scan(self, rss: int, tensors: int) -> int:
        """Returns the bytes that lie free in the C allocator."""
        used, free = malloc_totals() or (None, None)
        blocks, mapped = sys.getallocatedblocks(), self._host.mapped()
        modules = self._containers.scopes if self._library_searches else set()
        if self._library_scans:
            self._library_scans -= 1
            small, *large = roots.library_batches()
            is_first = self._library_searches == 1
            modules = modules | ({unnamed.SCOPE, *small} if is_first else set().union(*large))
        walk = ObjectWalk()
        walk.follow_program(modules)
        holders = self._containers.update(walk)
        buffers = round(sum(found.buffer_bytes for found in walk.found.values()))
        self._event_log.event(
            HostScan(holders, rss, tensors, buffers, blocks, mapped, used, free, _is_profiling())
        )
        return free or 0

    def _note_unexplained(self, rise: int, explained: int) -> None:
        if 3 * explained >= rise:
            if rise > NEW_HIGH:
                self._unexplained = self._unexplained_scans = 0
            return
        self._unexplained += rise
        self._unexplained_scans += 1
        is_lasting = self._unexplained > UNEXPLAINED and self._unexplained_scans > 3
        may_search = self._library_searches < MOST_LIBRARY_SEARCHES and not self._library_scans
        if is_lasting and may_search and not _is_profiling():
            self._library_scans, self._is_growing = LIBRARY_SCANS, True
            self._library_searches += 1
            self._unexplained = self._unexplained_scans = 0

    def _cpu_tensors(self) -> int:
        on_cpu = (at for at, source in self._meter.watched.items() if source.name == "cpu")
        return sum(max(self._meter.at_step_end(at).requested, 0) for at in on_cpu)


def _is_profiling() -> bool:
    """Whether `torch.profiler` is recording. The name is private, so it may be gone."""
    is_on = getattr(torch.autograd, "_profiler_enabled", None)
    return bool(is_on and is_on())
