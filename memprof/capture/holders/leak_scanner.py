"""Looks for who holds memory while the program runs: once `main()` returns, the holders are gone.

It only gathers evidence. Verdicts come from the recording, in `memprof.analysis`.
"""

import contextlib
import functools
import gc
import time
from collections.abc import Iterable, Iterator

from memprof.capture.core.alerts import Alerts
from memprof.capture.core.event_log import Journal
from memprof.capture.core.meter import PEAK, Meter
from memprof.capture.core.model_state import count_state
from memprof.capture.core.models import Models
from memprof.capture.core.stacks import current_stack, ranked_sites
from memprof.capture.holders.cycles import find_cycle
from memprof.capture.holders.heap_scan import Census, take_census
from memprof.capture.holders.overhead import OverheadLog
from memprof.capture.holders.phase_stacks import Landmarks
from memprof.capture.holders.trend import WINDOW, Trend
from memprof.capture.holders.watchlist import UNREACHED, Watchlist
from memprof.capture.phases.model_calls import Passes
from memprof.common.budget import Budget
from memprof.common.units import KIB, MIB
from memprof.recording.schema import Cycle, Holder, Look, Site
from memprof.sources import torch_private
from memprof.sources.source import Blocks

FIRST_LOOKS = (2, 8)  # a baseline, and a look for what no counter shows, such as graph nodes
SECONDS_PER_TRACED_ALLOCATION = 5e-6
LONGEST_WAIT_SECONDS = 120.0
QUIET_STEPS = 256
TRACED_EVALUATIONS = 2
CHECKED_EVALUATIONS = 4
MOST_DEEP_SEARCHES = 3
MOST_FRESH_STARTS = 8
MOST_EVAL_LOOKS = 4
HOST_GROWTH = 64 * MIB


class _Device:
    def __init__(self, watchlist: Watchlist) -> None:
        self.floor, self.blocks = Trend(), Trend()
        self.watchlist = watchlist
        self.floor_at_look = self.floor_at_step = self.allocations = self.training_peak = 0
        self.floor_before_eval: int | None = None
        self.collections = 0  # that freed tensors
        self.has_cycle = False


class Investigator:
    def __init__(
        self, journal: Journal, meter: Meter, models: Models, overhead: OverheadLog
    ) -> None:
        self.is_tracing = False
        self.budget = Budget()
        self.alerts = Alerts(journal, self.budget)
        self._journal = journal
        self._meter = meter
        self._models = models
        self._overhead = overhead
        self._traced_since_look = False  # without a pause
        self._landmarks = Landmarks()
        self._devices: dict[int, _Device] = {}
        self._library_modules: set[str] = set()
        self._appointments = set(FIRST_LOOKS)
        self._has_traced = self._has_risen = self._has_moved = self._searched_libraries = False
        self._look_row = self._episode_row = self._suspicion_row = self._rss_at_look = 0
        self._look_time, self._fresh_starts = time.monotonic(), 0
        self._evaluations = self._eval_looks = self._deep_searches = self._trace_until = 0

    def census(self) -> tuple[int, int]:
        """Bytes and number of the CPU storages within reach, where nothing counts them exactly."""
        with _collector_paused():
            reached = self._take_census(self._library_modules).reached
        sizes = [size for (device, _), size in reached.items() if device == "cpu"]
        return sum(sizes), len(sizes)

    def phase_changed(self, phase: str) -> None:
        self._landmarks.add(current_stack(), phase)

    def step_ended(self, peaks: dict[int, int], rss: int, freed: dict[int, int]) -> None:
        row, is_urgent = self._journal.rows, False
        for index, source in self._meter.watched.items():
            device, now = self._device(index), self._meter.at_step_end(index)
            if row > 1:
                self._has_risen |= device.floor.add(now.requested, row)
                self._has_risen |= device.blocks.add(now.blocks, row)
            self._has_moved |= now.requested != device.floor_at_look
            is_urgent |= row > 2 and now.requested - device.floor_at_look > (
                (source.capacity or float("inf")) / 50
            )
            if index == self._meter.host_index:
                continue
            peak = peaks.get(index, 0)
            self.alerts.step_ended(peak, device.training_peak, now.retries, rss)
            device.training_peak = max(device.training_peak, peak)
            self._follow_up(device, now.requested, freed[index], row)
            device.floor_at_step = now.requested
        self._has_moved |= rss - self._rss_at_look > HOST_GROWTH
        if (is_urgent or self._is_due(row)) and self.budget.is_left and self._can_look():
            with self.budget.charged(), _collector_paused():
                self._look(row)
            self._rss_at_look = rss
        self._trace(self._wants_tracing(row))
        if self._look_row == row:
            self._traced_since_look = self.is_tracing
        self.alerts.review_if_due()

    def large_batch_begins(self) -> None:
        """It may be a spike, which will not come again: trace it now."""
        if self.budget.is_left:
            self._trace(True)

    def lines_of_activations(self) -> list[Site]:
        """Called as a large batch's backward begins, when its activations are all alive."""
        with self.budget.charged():
            return ranked_sites(b for i in self._meter.sources for b in self._blocks(i).values())

    def evaluation_goes_on(self) -> None:
        is_early = self._evaluations < TRACED_EVALUATIONS
        self._trace((is_early and self.budget.is_left) or self._wants_tracing(self._journal.rows))

    def eval_batch_begins(self, passes: Passes) -> None:
        self.evaluation_goes_on()
        if self.is_tracing and passes.batches == 1:
            self.phase_changed("eval")  # a framework's own announcement may come from a side call
        for index, piled in passes.piled.items():
            least = max(self._device(index).training_peak / 4, 4 * passes.piled_at_look, 64 * KIB)
            is_due = piled > least and passes.batches > 2 and self._eval_looks < MOST_EVAL_LOOKS
            if is_due and self._can_look():
                self._eval_looks += 1
                passes.piled_at_look = piled
                with self.budget.charged(), _collector_paused():
                    census, watchlist = self._take_census(set()), self._device(index).watchlist
                    holder = watchlist.biggest_newcomer(census, self._blocks(index))
                if holder is not None and 2 * holder.bytes > piled:
                    passes.holders[index] = holder

    def evaluation_ended(self, passes: Passes) -> None:
        self._evaluations += 1
        for index, values in passes.stretch.items():
            if index in self._meter.sources:
                device = self._device(index)
                self.alerts.evaluation_ended(values[PEAK], device.training_peak)
                if self._evaluations <= CHECKED_EVALUATIONS and self._journal.rows:
                    device.floor_before_eval = device.floor_at_step

    def _follow_up(self, device: _Device, floor: int, freed: int, row: int) -> None:
        """Book looks after an evaluation that left something, or when the collector frees some."""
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
        """Looks thin out as a suspicion drags on, so that their number grows as its logarithm."""
        if row >= min(self._appointments, default=row + 1):
            return True
        if self._has_risen or any(device.watchlist.grown for device in self._devices.values()):
            if row - self._suspicion_row > QUIET_STEPS:
                self._episode_row = row
            self._suspicion_row = row
            waited = row - self._look_row
            return waited >= max(WINDOW, (row - self._episode_row) // 5) or (
                waited >= WINDOW and time.monotonic() - self._look_time > LONGEST_WAIT_SECONDS
            )
        return self._has_moved and row > FIRST_LOOKS[-1] and row >= 1.5 * self._look_row

    def _can_look(self) -> bool:
        if torch_private.profiler_sees_python():
            return False  # a look would flood the user's trace
        return any(self._meter.latest[index].requested >= 0 for index in self._meter.sources)

    def _look(self, row: int) -> None:
        census = self._take_census(self._library_modules)
        for index, source in self._meter.watched.items():
            device, now = self._device(index), self._meter.at_step_end(index)
            self._overhead.add_workspaces(census, index)
            blocks = functools.cache(functools.partial(self._traced, index))
            holders = device.watchlist.update(census, now, row, blocks, self._traced_since_look)
            self._journal.event(Look(index, holders, census.complete))
            device.floor_at_look = now.requested
            if device.watchlist.has_new_suspect and self._fresh_starts < MOST_FRESH_STARTS:
                self._episode_row, self._fresh_starts = row, self._fresh_starts + 1
            for key in device.watchlist.grown:
                self.alerts.holder_grew(key.path, len(device.watchlist.watched[key].grew_at))
            if self._has_lost_track(device):
                self._deep_searches += 1
                traced = blocks(device.watchlist.sample) or {}
                if path := find_cycle(source.name, census.reached, traced):
                    sites = ranked_sites(device.watchlist.blocks_of(UNREACHED, census, traced))
                    self._journal.event(Cycle(index, Holder(path, "", 0, 0, sites=sites)))
                    device.has_cycle = True
                elif not self._searched_libraries and not device.collections:
                    self._searched_libraries = True
                    self._library_modules = self._take_census(None).library_modules
        self._appointments = {later for later in self._appointments if later > row}
        self._has_risen = self._has_moved = False
        self._look_row, self._look_time = row, time.monotonic()

    def _has_lost_track(self, device: _Device) -> bool:
        """Whether memory that the walk cannot reach keeps appearing."""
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
            self._traced_since_look &= on
            self._has_traced = True

    def _blocks(self, index: int) -> Blocks:
        return self._traced(index) or {}

    def _traced(self, index: int, sample: Iterable[int] = ()) -> Blocks | None:
        return self._meter.traced_blocks(index, sample) if self._has_traced else None

    def _take_census(self, library_modules: set[str] | None) -> Census:
        return take_census(count_state(self._models, self._journal.rows), library_modules)

    def _device(self, index: int) -> _Device:
        if index not in self._devices:
            name, is_host = self._meter.watched[index].name, index == self._meter.host_index
            # The host's counter misses old, pinned and shared tensors, so it has no total.
            self._devices[index] = _Device(Watchlist(name, self._landmarks, has_total=not is_host))
        return self._devices[index]


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """The walk's own objects would set off collections, and free what is being counted."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
