"""Writes an inventory when a device reaches a new peak, and follows sampled steps closely."""

import types
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from memprof.capture.core.error_boundary import ErrorBoundary
from memprof.capture.core.event_log import EventLog
from memprof.capture.core.meter import END, PEAK, Interval, Meter
from memprof.capture.core.model_state import ModelState
from memprof.capture.core.models import Models
from memprof.capture.holders.heap_scan import collector_paused
from memprof.capture.peak.history import HistorySwitch
from memprof.capture.peak.naming import Naming
from memprof.capture.peak.sightings import Lessons, Moments, Sightings
from memprof.capture.peak.step_log import StepLog
from memprof.capture.peak.survey import survey_heap, survey_state
from memprof.capture.peak.timeline import Marks, alive_at, levels
from memprof.capture.peak.traced_step import describe_step
from memprof.capture.peak.what_ifs.evidence import Evidence, gather_evidence
from memprof.common.budget import Budget
from memprof.common.units import KIB
from memprof.recording.schema import Inventory, Tensors
from memprof.sources import torch_private
from memprof.sources.cuda import CudaSource
from memprof.sources.source import ALIVE, Reading

NEW_PEAK = 1.01  # a smaller rise is not listed
LEAP = 1.25  # a larger one is listed at once; one in between waits until the rise pauses
NEW_LEVEL = 1.05  # steps that settle this far above the traced one are traced again
MOST_EXTRA_STEPS = 6
MOST_HEAP_SCANS = 12
UNNAMED_SHARE = 0.1  # of the peak, that makes a heap scan worth its cost
EVAL_SCANS = (3, 4)  # batches: two sightings of a growing tensor show how it grows
TRAINING = "training"  # all the phases of a step


@dataclass
class _Peak:
    phase: str
    bytes: int
    step: int
    start: int
    end: int


class PeakTracer:
    """Peaks repeat or are recent, so the allocator's last few thousand blocks can explain them."""

    def __init__(
        self,
        event_log: EventLog,
        meter: Meter,
        models: Models,
        boundary: ErrorBoundary,
        workspaces: Callable[[int], dict[int, int]],
    ) -> None:
        self.wants_step = False  # whether the next one should be sampled
        self.marks: deque[tuple[str, dict[int, Reading]]] = deque(maxlen=1024)
        self._event_log = event_log
        self._meter = meter
        self._models = models
        self.boundary = boundary
        self._workspaces = workspaces
        # Each has its own, so that a large model's first steps leave time for a later peak.
        self._step_budget, self._budget = Budget(), Budget()
        self.history = HistorySwitch(meter)
        self._sightings, self._lessons = Sightings(), Lessons()
        self._log: StepLog | None = None
        self._evidence = Evidence()
        self._since: dict[int, Reading] = {}
        self._eval_since: dict[int, Reading] | None = None
        self._listed: dict[tuple[int, str], int] = {}  # the highest, by device and kind of phase
        self._waiting: dict[int, _Peak] = {}
        self._traced: dict[int, int] = {}
        self._last_peaks: dict[int, int] = {}
        self._logits_width: int | None = None
        self._extra_steps = self._heap_scans = 0
        self._has_failed = self._reuses_graph = False

    # A sampled step

    def step_began(self) -> None:
        self._drop_log()
        if self._step_budget.is_left and self._moments():
            self.history.follow_step()
            self._sightings.forget()
            self._log = StepLog(self._moments(), self._sightings, self._reuses_graph)
            self._evidence = Evidence()
            with self._step_budget.charged():  # the last step's gradients may be about to go
                self._survey_state()

    def module_began(self, module: Any, outermost: bool) -> None:
        if self._log is not None:
            self._log.module_began(module, outermost, self._moments())

    def module_ended(self, output: Any) -> None:
        if self._log is not None:
            self._log.module_ended(output, self._moments())
            if self._log.logits is not None:
                self._logits_width = self._log.logits[1][-1]

    def backward_begins(self, roots: Any, retains_graph: bool) -> None:
        if self._log is None or torch_private.profiler_sees_python():
            return
        with self._step_budget.charged():
            if not self._log.backwards:
                row, moments = self._event_log.rows, self._moments()
                self._evidence = gather_evidence(self._models, row, self._sightings, moments)
            self._log.backward_begins(roots, retains_graph, self._on_node)

    def backward_ends(self) -> None:
        if self._log is not None:
            self._log.backward_ends()
            if self._log.backwards == 1:
                with self._step_budget.charged():
                    self._survey_state()

    @torch_private.never_compiled
    def _on_node(self, note: Callable[[Any, Moments], None], gradients: Any) -> None:
        self.boundary.run(lambda: note(gradients, self._moments(self._meter.read())))

    # Any step

    def eval_batch_begins(self, batches: int, kept_bytes: int) -> None:
        self.history.batch_began()
        if self._eval_since is None:
            self._eval_since = self._since
        self.marks.append(("eval", self._meter.latest.copy()))  # what outlives a batch is kept
        if kept_bytes > 64 * KIB and batches in EVAL_SCANS and self._may_scan():
            with self._budget.charged():
                self._survey_heap()
                for index in self._meter.sources:
                    if naming := self._naming(index, self._start_of(index)):
                        naming.learn()

    def between_steps(self, phase: str, interval: Interval) -> None:
        if phase == "eval" and self._eval_since is not None:  # it may have logged on the way
            self._since, self._eval_since = self._eval_since, None
        for index, values in interval.items():
            highest = max(self._listed.get((index, kind), 0) for kind in (phase, TRAINING))
            # Set-up is listed only if it needed more than it left, since training has all of that.
            if values[PEAK] > max(highest, values[END] * (phase == "setup")) * NEW_PEAK:
                self._list(index, phase, self._peak(index, phase, values[PEAK]))
        self._since = self._meter.latest.copy()

    def step_ended(
        self, totals: dict[str, Interval], peaks: dict[int, int], names: dict[int, str]
    ) -> None:
        """`names` are the modules', by id, if the step was sampled."""
        self.wants_step, is_rising = False, False
        for index, size in peaks.items():
            listed, waiting = self._listed.get((index, TRAINING), 0), self._waiting.get(index)
            is_new = size > (waiting.bytes if waiting else listed * NEW_PEAK)
            is_rising |= is_new
            if waiting is not None and not is_new:
                self._list(index, TRAINING, self._waiting.pop(index))
            if self._log is not None or is_new:
                peak = self._peak(index, _highest_phase(totals, index), size)
                if self._log is not None or size > listed * LEAP:
                    self._waiting.pop(index, None)
                    self._list(index, TRAINING, peak, self._log, names)
                else:
                    self._waiting[index] = peak
            if size > self._traced.get(index, ALIVE) * NEW_LEVEL:
                self._ask_for_step(size, self._last_peaks.get(index, 0))
        if self.history.is_on or self._meter.has_gpu:
            self.history.step_ended(is_wanted=is_rising)
        if self._log is not None:
            self._drop_log()
        self._since, self._eval_since, self._last_peaks = self._meter.latest.copy(), None, peaks

    def allocation_failed(self, index: int, phase: str, frames: list[types.FrameType]) -> None:
        """Only the first failure and those within the budget: a program may skip thousands."""
        if self._has_failed and not self._may_scan():
            return
        self._has_failed = True
        with self._budget.charged():
            self._survey_heap(frames, self._meter.read())
            if naming := self._naming(index, self._start_of(index), self._log):
                naming.is_cut_short = True
                naming.learn()
                rows = naming.rows(alive_at(naming.trace.blocks, naming.trace.now + 1))
                total, step = sum(row.bytes for row in rows), self._event_log.step
                step += phase not in ("setup", "eval", "log", "save")
                self._event_log.event(Inventory(index, phase, total, _sorted(rows), step, True))

    def function_returned(self, frame: types.FrameType) -> None:
        """Its variables are about to go, and may hold what the peak was made of."""
        self._survey_heap([frame], self._meter.read())

    def run_ended(self, totals: dict[str, Interval], peaks: dict[int, int], failed: bool) -> None:
        for index, peak in self._waiting.items():
            self._list(index, TRAINING, peak)
        self._waiting = {}
        for index, size in peaks.items():
            if size > self._listed.get((index, TRAINING), 0) * NEW_PEAK:
                peak = self._peak(index, _highest_phase(totals, index), size)
                peak.step += failed
                self._list(index, TRAINING, peak, self._log)
        self._drop_log()

    # Inventories

    def _list(
        self,
        index: int,
        kind: str,
        peak: _Peak,
        log: StepLog | None = None,
        names: dict[int, str] | None = None,
    ) -> None:
        # Leaps are few, so they are listed whatever the budget.
        listed = (size for (device, _), size in self._listed.items() if device == index)
        is_leap = peak.bytes > max(listed, default=0) * LEAP
        is_new = peak.bytes * NEW_PEAK > self._listed.get((index, kind), 0)
        self._listed[index, kind] = max(self._listed.get((index, kind), 0), peak.bytes)
        if names and log is not None:
            self._traced[index] = peak.bytes
        if index not in self._meter.sources or not (is_leap or log or self._budget.is_left):
            return
        with (self._step_budget if log else self._budget).charged(), collector_paused():
            naming = self._naming(index, peak.start, log, names)
            if naming is None:
                return
            self._survey_state(self._meter.read())
            naming.learn()
            if is_new and (inventory := self._inventory(index, peak, naming)):
                self._event_log.event(inventory)
            start = log.start.get(naming.device, -1) if log else -1
            if names and naming.trace.first <= start < naming.trace.now:
                naming.start = start
                self._event_log.event_for_report(describe_step(index, naming, self._evidence))

    def _inventory(self, index: int, peak: _Peak, naming: Naming) -> Inventory | None:
        """None if the allocator no longer remembers the peak, or never knew its blocks."""
        source, trace = self._meter.sources[index], naming.trace
        # The moment of the last allocation before a step still has what was freed after it.
        start = max(min(peak.start + 1, peak.end), trace.first)
        if start > peak.end:
            return None
        used = levels(trace.blocks, start, peak.end)
        found = max((level for level in used if level <= peak.bytes), default=0)
        pools = source.unallocated_in_pools if isinstance(source, CudaSource) else 0
        rest = peak.bytes - found - min(pools, peak.bytes - found)
        # With all of the phase in the trace, what is missing can only be the allocator's rounding.
        began = naming.phases.next_of(peak.phase, peak.start)
        began = began if began <= peak.end else peak.start
        is_whole = isinstance(source, CudaSource) and trace.first <= began
        if rest > peak.bytes * (0.2 if is_whole else 0.02):
            return None
        blocks = alive_at(trace.blocks, start + used.index(found)) if found else []
        unnamed = sum(b.size for b in blocks if b.died == ALIVE and naming.lacks_holder(b))
        if unnamed > UNNAMED_SHARE * peak.bytes and self._may_scan():
            self._survey_heap(readings=self._meter.read())
            naming.learn()
        rows = naming.rows(blocks)
        rows.append(Tensors(peak.bytes - found - rest, None, "graph_pools"))
        rows.append(Tensors(rest, None, "rounding" if is_whole else "unknown"))
        return Inventory(index, peak.phase, peak.bytes, _sorted(rows), peak.step)

    def _naming(
        self,
        index: int,
        start: int,
        log: StepLog | None = None,
        names: dict[int, str] | None = None,
    ) -> Naming | None:
        source = self._meter.sources[index]
        trace = source.trace_since(start)
        if trace is None:
            return None
        marks = Marks((now[index].allocations, name) for name, now in self.marks if index in now)
        return Naming(
            source.name,
            trace,
            self._sightings,
            self._lessons,
            marks,
            start,
            self._workspaces(index),
            self._logits_width,
            log,
            names or {},
        )

    def _peak(self, index: int, phase: str, size: int) -> _Peak:
        end = self._meter.latest[index].allocations if index in self._meter.latest else 0
        return _Peak(phase, size, self._event_log.step, self._start_of(index), end)

    def _start_of(self, index: int) -> int:
        return self._since[index].allocations if index in self._since else 0

    def _ask_for_step(self, size: int, size_before: int) -> None:
        has_settled = abs(size - size_before) <= size / 500
        if has_settled and self._extra_steps < MOST_EXTRA_STEPS and self._step_budget.is_left:
            self._extra_steps += 1
            self.wants_step = True

    def _drop_log(self) -> None:
        if self._log is not None:
            self._log.backward_ends()
            self._reuses_graph = self._log.reuses_graph
        self._log = None

    # Looking at the program

    def _moments(self, readings: dict[int, Reading] | None = None) -> Moments:
        readings = readings or self._meter.latest
        sources = self._meter.sources.items()
        return {
            s.name: readings[i].allocations for i, s in sources if s.has_trace and i in readings
        }

    def _may_scan(self) -> bool:
        is_affordable = self._heap_scans < MOST_HEAP_SCANS and self._budget.is_left
        return is_affordable and not torch_private.profiler_sees_python()

    def _survey_state(self, readings: dict[int, Reading] | None = None) -> ModelState:
        moments = self._moments(readings)
        return survey_state(self._models, self._event_log.rows, self._sightings, moments)

    def _survey_heap(
        self,
        finished: list[types.FrameType] | None = None,
        readings: dict[int, Reading] | None = None,
    ) -> None:
        self._heap_scans += 1
        state, moments = self._survey_state(readings), self._moments(readings)
        survey_heap(state, self._sightings, moments, finished=finished)


def _highest_phase(totals: dict[str, Interval], index: int) -> str:
    return max(totals, key=lambda phase: totals[phase].get(index, [-1])[PEAK])


def _sorted(rows: list[Tensors]) -> list[Tensors]:
    return sorted((row for row in rows if row.bytes), key=lambda row: -row.bytes)
