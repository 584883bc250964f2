"""Finds who holds memory while the program runs: once `main()` returns, the holders are gone.

It only gathers evidence. Verdicts come from the recording, in `memprof.analysis`.
"""

import functools
import time
from collections.abc import Iterable

from memprof.capture.core.alerts import Alerts
from memprof.capture.core.event_log import EventLog
from memprof.capture.core.meter import PEAK, Meter
from memprof.capture.core.model_state import count_state
from memprof.capture.core.models import Models
from memprof.capture.core.stacks import current_stack, ranked_sites
from memprof.capture.holders.cycles import find_cycle
from memprof.capture.holders.heap_scan import HeapScan, collector_paused, scan_heap
from memprof.capture.holders.overhead import OverheadLog
from memprof.capture.holders.phase_stacks import PhaseStacks
from memprof.capture.holders.trend import WINDOW, Trend
from memprof.capture.holders.watchlist import UNREACHED, Watchlist
from memprof.capture.phases.model_calls import ModelCalls
from memprof.common.budget import Budget
from memprof.common.units import KIB, MIB
from memprof.recording.schema import Cycle, Holder, ScanEvent
from memprof.sources import torch_private
from memprof.sources.source import Blocks

FIRST_SCANS = (2, 8)  # steps: a baseline, and one for what no counter shows, such as graph nodes
SECONDS_PER_TRACED_ALLOCATION = 5e-6
LONGEST_WAIT_SECONDS = 120.0
QUIET_STEPS = 256
TRACED_EVALUATIONS = 2
CHECKED_EVALUATIONS = 4
MOST_DEEP_SEARCHES = 3
MOST_FRESH_STARTS = 8
MOST_EVAL_SCANS = 4
HOST_GROWTH = 64 * MIB


class _WatchedDevice:
    """What the scanner remembers of one device between steps."""

    def __init__(self, watchlist: Watchlist) -> None:
        self.floor, self.blocks = Trend(), Trend()
        self.watchlist = watchlist
        self.floor_at_scan = self.floor_at_step = self.allocations = self.training_peak = 0
        self.floor_before_eval: int | None = None
        self.collections = 0  # that freed tensors
        self.has_cycle = False


class LeakScanner:
    """Decides when to scan the heap, and when to record allocation stacks."""

    def __init__(
        self, event_log: EventLog, meter: Meter, models: Models, overhead: OverheadLog
    ) -> None:
        self.is_tracing = False
        self.budget = Budget()
        self.alerts = Alerts(event_log, self.budget)
        self._event_log = event_log
        self._meter = meter
        self._models = models
        self._overhead = overhead
        self._traced_since_scan = False  # without a pause
        self._phase_stacks = PhaseStacks()
        self._devices: dict[int, _WatchedDevice] = {}
        self._library_modules: set[str] = set()
        self._appointments = set(FIRST_SCANS)
        self._has_traced = self._has_risen = self._has_moved = self._searched_libraries = False
        self._scan_row = self._episode_row = self._suspicion_row = self._rss_at_scan = 0
        self._scan_time, self._fresh_starts = time.monotonic(), 0
        self._evaluations = self._eval_scans = self._deep_searches = self._trace_until = 0

    def count_cpu_tensors(self) -> tuple[int, int]:
        """Bytes and number of the CPU storages within reach, where nothing counts them exactly."""
        with collector_paused():
            reached = self._scan_heap(self._library_modules).reached
        sizes = [size for (device, _), size in reached.items() if device == "cpu"]
        return sum(sizes), len(sizes)

    def phase_changed(self, phase: str) -> None:
        self._phase_stacks.add(current_stack(), phase)

    def step_ended(self, peaks: dict[int, int], rss: int, freed: dict[int, int]) -> None:
        row, is_urgent = self._event_log.rows, False
        for index, source in self._meter.watched.items():
            device, now = self._device(index), self._meter.at_step_end(index)
            if row > 1:
                self._has_risen |= device.floor.add(now.requested, row)
                self._has_risen |= device.blocks.add(now.blocks, row)
            self._has_moved |= now.requested != device.floor_at_scan
            is_urgent |= row > 2 and now.requested - device.floor_at_scan > (
                (source.capacity or float("inf")) / 50
            )
            if index == self._meter.host_index:
                continue
            peak = peaks.get(index, 0)
            self.alerts.step_ended(peak, device.training_peak, now.retries, rss)
            device.training_peak = max(device.training_peak, peak)
            self._follow_up(device, now.requested, freed[index], row)
            device.floor_at_step = now.requested
        self._has_moved |= rss - self._rss_at_scan > HOST_GROWTH
        if (is_urgent or self._is_due(row)) and self.budget.is_left and self._can_scan():
            with self.budget.charged(), collector_paused():
                self._scan(row)
            self._rss_at_scan = rss
        self._trace(self._wants_tracing(row))
        if self._scan_row == row:
            self._traced_since_scan = self.is_tracing
        self.alerts.review_if_due()

    def evaluation_goes_on(self) -> None:
        is_early = self._evaluations < TRACED_EVALUATIONS
        self._trace((is_early and self.budget.is_left) or self._wants_tracing(self._event_log.rows))

    def eval_batch_begins(self, model_calls: ModelCalls) -> None:
        self.evaluation_goes_on()
        if self.is_tracing and model_calls.batches == 1:
            self.phase_changed("eval")  # the framework may have entered `eval` from another stack
        for index, kept_bytes in model_calls.kept_outputs.items():
            least = max(
                self._device(index).training_peak / 4,
                4 * model_calls.kept_outputs_at_scan,
                64 * KIB,
            )
            is_due = (
                kept_bytes > least
                and model_calls.batches > 2
                and self._eval_scans < MOST_EVAL_SCANS
            )
            if is_due and self._can_scan():
                self._eval_scans += 1
                model_calls.kept_outputs_at_scan = kept_bytes
                with self.budget.charged(), collector_paused():
                    scan, watchlist = self._scan_heap(set()), self._device(index).watchlist
                    holder = watchlist.biggest_newcomer(scan, self._blocks(index))
                if holder is not None and 2 * holder.bytes > kept_bytes:
                    model_calls.holders[index] = holder

    def evaluation_ended(self, model_calls: ModelCalls) -> None:
        self._evaluations += 1
        for index, values in model_calls.interval.items():
            if index in self._meter.sources:
                device = self._device(index)
                self.alerts.evaluation_ended(values[PEAK], device.training_peak)
                if self._evaluations <= CHECKED_EVALUATIONS and self._event_log.rows:
                    device.floor_before_eval = device.floor_at_step

    def _follow_up(self, device: _WatchedDevice, floor: int, freed: int, row: int) -> None:
        """Schedules scans after an evaluation left memory behind, or the collector freed some."""
        if device.floor_before_eval is not None:
            if floor > device.floor_before_eval:
                self._appointments |= {row + 1, row + 1 + WINDOW}
            device.floor_before_eval = None
        if freed > KIB and row > 2 and not device.has_cycle:
            device.collections += 1
            if device.collections in (2, 8):
                self._appointments |= {row + 1, row + 3}
                self._trace_until = row + 3

    def _is_due(self, row: int) -> bool:
        """While memory keeps rising, scans come at ever longer intervals, to bound their cost."""
        if row >= min(self._appointments, default=row + 1):
            return True
        if self._has_risen or any(device.watchlist.grown for device in self._devices.values()):
            if row - self._suspicion_row > QUIET_STEPS:
                self._episode_row = row
            self._suspicion_row = row
            waited = row - self._scan_row
            return waited >= max(WINDOW, (row - self._episode_row) // 5) or (
                waited >= WINDOW and time.monotonic() - self._scan_time > LONGEST_WAIT_SECONDS
            )
        return self._has_moved and row > FIRST_SCANS[-1] and row >= 1.5 * self._scan_row

    def _can_scan(self) -> bool:
        if torch_private.profiler_sees_python():
            return False  # a scan would flood the user's trace
        return any(self._meter.latest[index].requested >= 0 for index in self._meter.sources)

    def _scan(self, row: int) -> None:
        scan = self._scan_heap(self._library_modules)
        for index, source in self._meter.watched.items():
            device, now = self._device(index), self._meter.at_step_end(index)
            self._overhead.add_workspaces(scan, index)
            blocks = functools.cache(functools.partial(self._traced, index))
            holders = device.watchlist.update(scan, now, row, blocks, self._traced_since_scan)
            self._event_log.event(ScanEvent(index, holders, scan.complete))
            device.floor_at_scan = now.requested
            if device.watchlist.has_new_suspect and self._fresh_starts < MOST_FRESH_STARTS:
                self._episode_row, self._fresh_starts = row, self._fresh_starts + 1
            for key in device.watchlist.grown:
                self.alerts.holder_grew(key.path, len(device.watchlist.watched[key].grew_at))
            if self._has_lost_track(device):
                self._deep_searches += 1
                traced = blocks(device.watchlist.sample) or {}
                if path := find_cycle(source.name, scan.reached, traced):
                    sites = ranked_sites(device.watchlist.blocks_of(UNREACHED, scan, traced))
                    self._event_log.event(Cycle(index, Holder(path, "", 0, 0, sites=sites)))
                    device.has_cycle = True
                elif not self._searched_libraries and not device.collections:
                    self._searched_libraries = True
                    self._library_modules = self._scan_heap(None).library_modules
        self._appointments = {later for later in self._appointments if later > row}
        self._has_risen = self._has_moved = False
        self._scan_row, self._scan_time = row, time.monotonic()

    def _has_lost_track(self, device: _WatchedDevice) -> bool:
        """Whether memory that no scan reaches keeps growing."""
        if device.has_cycle or self._deep_searches >= MOST_DEEP_SEARCHES:
            return False
        if UNREACHED not in device.watchlist.grown:
            return False
        return len(device.watchlist.watched[UNREACHED].grew_at) >= 2 or device.collections >= 2

    def _wants_tracing(self, row: int) -> bool:
        wanting = [device for device in self._devices.values() if device.watchlist.wants_lines(row)]
        if not wanting and row >= self._trace_until:
            return False
        if self.budget.is_left:
            return True
        return any(device.floor.expects_rise(row) for device in wanting)

    def _trace(self, on: bool) -> None:
        if on or self.is_tracing:
            for index, source in self._meter.watched.items():
                device, allocations = self._device(index), source.peek().allocations
                if self.is_tracing:
                    traced = max(allocations - device.allocations, 0)
                    self.budget.charge(traced * SECONDS_PER_TRACED_ALLOCATION)
                device.allocations = allocations
            self._meter.trace(on)
            self.is_tracing = on
            self._traced_since_scan &= on
            self._has_traced = True

    def _blocks(self, index: int) -> Blocks:
        return self._traced(index) or {}

    def _traced(self, index: int, sample: Iterable[int] = ()) -> Blocks | None:
        return self._meter.traced_blocks(index, sample) if self._has_traced else None

    def _scan_heap(self, library_modules: set[str] | None) -> HeapScan:
        return scan_heap(count_state(self._models, self._event_log.rows), library_modules)

    def _device(self, index: int) -> _WatchedDevice:
        if index not in self._devices:
            name, is_host = self._meter.watched[index].name, index == self._meter.host_index
            # The host's counter misses old, pinned and shared tensors, so it has no total.
            self._devices[index] = _WatchedDevice(
                Watchlist(name, self._phase_stacks, has_total=not is_host)
            )
        return self._devices[index]
