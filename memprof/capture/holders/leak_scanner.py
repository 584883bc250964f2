"""Finds who holds memory while the program runs: once `main()` returns, the holders are gone.

It only gathers evidence. Verdicts come from the recording, in `memprof.analysis`.
"""

import functools
from collections.abc import Iterable

from memprof.capture.core.alerts import Alerts
from memprof.capture.core.event_log import EventLog
from memprof.capture.core.meter import PEAK, Meter
from memprof.capture.core.model_state import ModelState, count_needed_state
from memprof.capture.core.models import Models
from memprof.capture.core.stacks import current_stack, ranked_sites
from memprof.capture.holders.buildup import BuildupWatch
from memprof.capture.holders.cycles import find_cycle
from memprof.capture.holders.deep_search import DeepSearch
from memprof.capture.holders.heap_scan import HeapScan, collector_paused, scan_heap
from memprof.capture.holders.native import NativeHolders
from memprof.capture.holders.notes import SearchNotes
from memprof.capture.holders.overhead import OverheadLog
from memprof.capture.holders.phase_stacks import PhaseStacks
from memprof.capture.holders.schedule import ScanSchedule
from memprof.capture.holders.trend import WINDOW, Trend
from memprof.capture.holders.watchlist import UNREACHED, Watchlist
from memprof.capture.phases.machine import PhaseMachine
from memprof.capture.phases.model_calls import ModelCalls
from memprof.common.budget import Budget
from memprof.common.units import KIB, MIB
from memprof.recording.schema import Cycle, Holder, ScanEvent, Skipped
from memprof.sources import torch_private
from memprof.sources.source import Blocks

SECONDS_PER_TRACED_ALLOCATION = 5e-6
TRACED_EVALUATIONS = 2
CHECKED_EVALUATIONS = 4
MOST_DEEP_SEARCHES = 4
MOST_EVAL_SCANS = 4
HOST_GROWTH = 64 * MIB
STEEP = 256 * KIB  # a step, and at least a hundredth of the floor


class _WatchedDevice:
    """What the scanner remembers of one device between steps."""

    def __init__(self, watchlist: Watchlist) -> None:
        self.floor, self.blocks = Trend(), Trend()
        self.watchlist = watchlist
        self.floor_at_scan = self.floor_at_step = self.allocations = self.training_peak = 0
        self.floor_before_eval: int | None = None
        self.steep_steps = 0  # in a row
        self.collections = 0  # that freed tensors
        self.has_cycle = False
        self.searched_at = (0, 0)  # the row and the collections, when it last looked further


class LeakScanner:
    """Decides when to scan the heap, and when to record allocation stacks."""

    def __init__(
        self,
        event_log: EventLog,
        meter: Meter,
        models: Models,
        overhead: OverheadLog,
        machine: PhaseMachine,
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
        self.schedule = ScanSchedule()
        self.last_calls: ModelCalls | None = None
        self._machine = machine
        self._notes = SearchNotes()
        self._deep_search = DeepSearch(self._notes)
        self._native = NativeHolders()
        self._buildup = BuildupWatch(event_log, meter)
        self._has_traced = self._has_skipped = False
        self._rss_at_scan = 0
        self._evaluations = self._eval_scans = self._deep_searches = self._trace_until = 0

    def count_cpu_tensors(self) -> tuple[int, int]:
        """Bytes and number of the CPU storages within reach, where nothing counts them exactly."""
        with collector_paused():
            reached = scan_heap(self._state(), self._notes.library_modules).reached
        sizes = [size for (device, _), size in reached.items() if device == "cpu"]
        return sum(sizes), len(sizes)

    def phase_changed(self, phase: str) -> None:
        self._phase_stacks.add(current_stack(), phase)

    def step_ended(self, peaks: dict[int, int], rss: int, freed: dict[int, int]) -> bool:
        """True if it searched the heap."""
        row, schedule = self._event_log.rows, self.schedule
        is_urgent = has_suspects = False
        for index, source in self._meter.watched.items():
            device, now = self._device(index), self._meter.at_step_end(index)
            has_suspects |= bool(device.watchlist.grown)
            if row > 1:
                schedule.has_risen |= device.floor.add(now.requested, row)
                schedule.has_risen |= device.blocks.add(now.blocks, row)
            if now.requested == device.floor_at_scan:
                device.steep_steps = 0
            else:
                schedule.has_moved = True
                self._note_rise(device, now.requested, row)
            is_urgent |= row > 2 and now.requested - device.floor_at_scan > (
                (source.capacity or float("inf")) / 50
            )
            if index == self._meter.host_index:
                device.floor_at_step = now.requested
                continue
            peak = peaks.get(index, 0)
            self.alerts.step_ended(peak, device.training_peak, now.retries, rss)
            device.training_peak = max(device.training_peak, peak)
            if freed or device.floor_before_eval is not None:
                self._follow_up(device, now.requested, freed.get(index, 0), row)
            device.floor_at_step = now.requested
        schedule.has_moved |= rss - self._rss_at_scan > HOST_GROWTH
        is_due = is_urgent or schedule.is_due(row, has_suspects)
        searches = (is_due or self._deep_search.is_pending) and self._may_search()
        if searches:
            self._search(row)
            self._rss_at_scan = rss
        self._trace(self._wants_tracing(row))
        if schedule.last_row == row:
            self._traced_since_scan = self.is_tracing
        self.alerts.review_if_due()
        return searches

    def call_repeats(self, phase: str) -> None:
        """An evaluation or a generation begins, perhaps with no step since the last."""
        if self._buildup.wants_scan(phase):
            scan = None
            if self.budget.is_left and self._can_scan():
                with self.budget.charged(), collector_paused():
                    scan = self._scan_heap()
            self._buildup.write(phase, scan, self._blocks)
        self._trace(self._wants_tracing(self._event_log.rows))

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
                    scan, watchlist = self._scan_heap(), self._device(index).watchlist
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
                self.schedule.add(row + 1, row + 1 + WINDOW)
            device.floor_before_eval = None
        if freed > KIB and row > 2 and not device.has_cycle:
            device.collections += 1
            if device.collections in (2, 8):
                self.schedule.add(row + 1, row + 3)
                self._trace_until = row + 3

    def _note_rise(self, device: _WatchedDevice, floor: int, row: int) -> None:
        if row > 1 and floor - device.floor_at_step > max(STEEP, floor / 100):
            device.steep_steps += 1
            self.schedule.rises_steeply(row, device.steep_steps)
        else:
            device.steep_steps = 0

    def _may_search(self) -> bool:
        """A scan that cannot be made is recorded, so that the report does not say all is well."""
        if self.budget.is_left and self._can_scan():
            self._has_skipped = False
            return True
        is_profiled = torch_private.profiler_sees_python()
        if not self._has_skipped and (is_profiled or not self.budget.is_left):
            self._has_skipped = True
            self._event_log.event(Skipped("profiler" if is_profiled else "budget"))
        return False

    def _can_scan(self) -> bool:
        if torch_private.profiler_sees_python():
            return False  # a scan would flood the user's trace
        return any(self._meter.latest[index].requested >= 0 for index in self._meter.sources)

    def _search(self, row: int) -> None:
        """A deep search takes the place of a scan, which keeps each pause short."""
        search = self._deep_search
        if not search.is_pending:
            with self.budget.charged(), collector_paused():
                self._scan(row)
            return
        with search.budget.charged(), collector_paused():
            search.go_on(self._state())
        if not search.is_pending:
            self.schedule.add(row + 1)

    def _scan(self, row: int) -> None:
        scan = self._scan_heap()
        self._name_key_value_caches(scan)
        is_wider = scan.complete and self._deep_search.take_news()
        for index in self._meter.watched:
            device, now = self._device(index), self._meter.at_step_end(index)
            self._overhead.add_workspaces(scan, index)
            blocks = functools.cache(functools.partial(self._traced, index))
            holders = device.watchlist.update(scan, now, row, blocks, self._traced_since_scan)
            if UNREACHED in device.watchlist.grown:
                unreached = next(holder for holder in holders if not holder.path)
                unreached.traits = self._native.suspects(self._machine.gradients_have_graphs)
            self._event_log.event(ScanEvent(index, holders, scan.complete, is_wider))
            device.floor_at_scan = now.requested
            if device.watchlist.has_new_suspect:
                self.schedule.start_afresh(row)
            for key in device.watchlist.grown:
                self.alerts.holder_grew(key.path, len(device.watchlist.watched[key].grew_at))
            if self._has_lost_track(device, row):
                self._look_further(index, row)
        self.schedule.scanned(row)
        if not scan.complete and self._notes.has_progressed:
            self.schedule.add(row + 1)

    def _name_key_value_caches(self, scan: HeapScan) -> None:
        decodes = self.last_calls is not None and self.last_calls.feeds_one_token
        for holders in scan.holders.values() if decodes else ():
            for held in holders.values():
                if "sequences" in held.traits:
                    held.traits.add("kv_cache")

    def _look_further(self, index: int, row: int) -> None:
        device = self._device(index)
        self._deep_searches += 1
        device.searched_at = (row, device.collections)

        def explains(scan: HeapScan) -> bool:
            self._overhead.add_workspaces(scan, index)
            return device.watchlist.is_mostly_reached(scan, self._meter.at_step_end(index))

        def finds_cycle(scan: HeapScan) -> bool:
            traced = self._traced(index, device.watchlist.sample) or {}
            name = self._meter.watched[index].name
            if path := find_cycle(name, scan.reached, traced, device.collections > 0):
                sites = ranked_sites(device.watchlist.blocks_of(UNREACHED, scan, traced))
                self._event_log.event(Cycle(index, Holder(path, "", 0, 0, sites=sites)))
                device.has_cycle = True
            return device.has_cycle or device.collections >= 2

        self._deep_search.begin(explains, finds_cycle, not self._machine.has_backward_elsewhere)

    def _has_lost_track(self, device: _WatchedDevice, row: int) -> bool:
        """Whether memory that no scan reaches keeps growing, and another search is due."""
        if device.has_cycle or self._deep_searches >= MOST_DEEP_SEARCHES:
            return False
        last_row, collections = device.searched_at
        is_in_vain = device.collections == collections and not self._deep_search.has_succeeded
        if is_in_vain and row < 3 * last_row:
            return False
        if UNREACHED not in device.watchlist.grown:
            return False
        return len(device.watchlist.watched[UNREACHED].grew_at) >= 2 or device.collections >= 2

    def _wants_tracing(self, row: int) -> bool:
        if self._deep_search.is_pending and self.is_tracing:
            return True  # a cycle is looked for among the blocks that have a stack
        wanting = [device for device in self._devices.values() if device.watchlist.wants_lines(row)]
        if not wanting and row >= self._trace_until and not self._buildup.wants_lines:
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

    def _scan_heap(self) -> HeapScan:
        return scan_heap(self._state(), self._notes.library_modules, notes=self._notes)

    def _state(self) -> ModelState:
        return count_needed_state(self._models, self._event_log.rows)

    def _device(self, index: int) -> _WatchedDevice:
        if index not in self._devices:
            name, is_host = self._meter.watched[index].name, index == self._meter.host_index
            # The host's counter misses old, pinned and shared tensors, so it has no total.
            self._devices[index] = _WatchedDevice(
                Watchlist(name, self._phase_stacks, has_total=not is_host)
            )
        return self._devices[index]
