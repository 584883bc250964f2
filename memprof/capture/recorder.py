"""Listens to the phase machine, and decides what goes into the recording."""

import threading
import time
from collections.abc import Callable

from memprof.capture.breakdown.batches import BatchWatch
from memprof.capture.breakdown.composition import Composer
from memprof.capture.breakdown.evaluations import EvaluationLog
from memprof.capture.breakdown.module_memory import Sampler
from memprof.capture.core.error_boundary import Guard
from memprof.capture.core.event_log import Journal
from memprof.capture.core.meter import PEAK, Meter, Stretch, highest_by_device
from memprof.capture.core.models import Models
from memprof.capture.core.monitor import Monitor
from memprof.capture.core.rows import RowWriter
from memprof.capture.holders.garbage import GarbageWatch
from memprof.capture.holders.leak_scanner import Investigator
from memprof.capture.holders.overhead import OverheadLog
from memprof.capture.hooks import Hooks
from memprof.capture.phases.machine import Inputs, PhaseMachine, Totals
from memprof.capture.phases.model_calls import Passes
from memprof.recording import schema
from memprof.sources import torch_private
from memprof.sources.host import Host

SAMPLED_STEPS = 2  # the first has no optimizer state yet
MOST_SAMPLES = 8
DEVICE_SEARCH_SECONDS = 1.0
# Reading RSS is the dearest part of a very short step.
RSS_EVERY_STEP_UNTIL, RSS_SECONDS = 256, 0.1


class Recorder:
    """All of capture that needs torch, from when it is imported until the profiler stops."""

    def __init__(
        self,
        journal: Journal,
        host: Host,
        monitor: Monitor,
        report_error: Callable[[str], None],
        on_error: Callable[[BaseException], None],
    ) -> None:
        self.guard = Guard("profiling", report_error, torch_private.swap_compile_callback)
        self.models = Models()
        self.meter = Meter(journal, host.limit, lambda: self.investigator.census())
        self.machine = PhaseMachine(self.meter, self.models, self)
        self.sampler = Sampler(self.machine, self.meter, self.models)
        self.composer = Composer(journal, self.meter, self.models)
        self._overhead = OverheadLog(journal, self.meter)
        self.investigator = self._new_investigator(journal)
        self.batches = BatchWatch(journal)
        self.looking = Guard("the search for leaks", report_error)
        self._journal = journal
        self._host = host
        self._monitor = monitor
        self._rows = RowWriter(journal, self.meter)
        self._evaluations = EvaluationLog(journal)
        self._garbage = GarbageWatch(self.meter)
        self._hooks = Hooks(self.machine, self.sampler, self.guard, on_error, self._weights_changed)
        self._steps_to_sample, self._samples = SAMPLED_STEPS, 0
        self._searched_at = self._rss_read_at = 0.0
        self._rss = 0
        self._last_peaks: dict[int, int] = {}
        self._batch_is_large = False
        self._peaks_since_asked: dict[str, int] = {}

    @property
    def rows(self) -> int:
        return self._journal.rows

    def start(self) -> None:
        torch_private.never_compiled(Guard.run)
        self._monitor.meter = self.meter
        self._garbage.install()
        self._hooks.install()

    def flush(self, failed: bool) -> None:
        totals = self.machine.finish(failed)
        self._rows.outside_steps(schema.ROW_UNFINISHED if failed else schema.ROW_BETWEEN, totals)
        self._overhead.write_if_changed()

    def stop(self) -> None:
        self.guard.stopped = True
        self._hooks.remove()
        self._garbage.remove()
        self.meter.close()

    def framework_counts_from(self, step: int) -> None:
        self.meter.adopt_everything()  # so that mapped weights count in set-up
        self.machine.training_begins()
        self._journal.step = step

    def record(self, event: schema.Event) -> None:
        self._journal.event(event)

    def notice(self, text: str) -> None:
        self._journal.notice(text)

    def take_peaks(self) -> dict[str, int]:
        """Each phase's highest allocation on any device since the last call, for trackers."""
        peaks, self._peaks_since_asked = self._peaks_since_asked, {}
        return peaks

    def running_evaluations_peak(self) -> int | None:
        passes = self.machine.passes
        if passes is None or not (passes.entry and passes.batches):
            return None
        return max((values[PEAK] for values in passes.stretch.values()), default=0)

    # The phase machine's listener

    def phase_changed(self, phase: str) -> None:
        self._garbage.thread = threading.get_ident()
        self._monitor.show(phase)
        if self.sampler.active and phase.startswith("optimizer"):
            self.composer.sample_before_update()
        if phase == "backward" and self._batch_is_large:
            self._batch_is_large = False
            self.batches.sites = self.looking.run(self.investigator.lines_of_activations) or []
        if phase == "eval":
            self.looking.run(self.investigator.evaluation_goes_on)
        if self.investigator.is_tracing:
            self.looking.run(self.investigator.phase_changed, phase)

    def step_began(self) -> None:
        if self._steps_to_sample and self._samples < MOST_SAMPLES:
            self.sampler.begin(self.rows)

    def pass_began(self, passes: Passes, inputs: Inputs, elements: int) -> None:
        if self.machine.phase == "eval":
            self.looking.run(self.investigator.eval_batch_begins, passes)
            return
        if sum(passes.calls.values()) == 1:
            self.composer.pass_began()
            if self.sampler.in_first_micro_batches:
                self.composer.sample_before_pass()
        if self.batches.pass_began(inputs, elements) and self.rows >= SAMPLED_STEPS:
            self._batch_is_large = True
            self.looking.run(self.investigator.large_batch_begins)

    def passes_ended(self, passes: Passes, phase: str) -> None:
        if phase != "eval":
            self.batches.elements += passes.elements
            return
        self.sampler.forget_eval()
        start = {device: now.allocated for device, now in passes.start.items()}
        self.composer.between_steps(phase, passes.stretch, start)
        if passes.batches:
            for device, values in passes.stretch.items():
                self._evaluations.write(passes, device, values)
            self.looking.run(self.investigator.evaluation_ended, passes)

    def between_steps(self, totals: Totals) -> None:
        self._rows.outside_steps(schema.ROW_BETWEEN, totals)
        self._note_peaks(totals)
        for phase in totals.keys() & {"log", "save"}:
            self.composer.between_steps(phase, totals[phase], {})

    def step_ended(self, totals: Totals, number: int | None) -> None:
        journal = self._journal
        journal.step = journal.step + 1 if number is None else number
        now = time.monotonic()
        if self.rows < RSS_EVERY_STEP_UNTIL or now - self._rss_read_at > RSS_SECONDS:
            self._rss, self._rss_read_at = self._host.private_rss(), now
        rss = self._rss
        self.meter.step_ended()
        freed = {device: self._garbage.take(device) for device in self.meter.sources}
        self._rows.step(totals, rss, freed, self.batches.elements)
        journal.rows += 1
        if self.machine.step_owners:
            self._note_peaks(totals)
        peaks = highest_by_device(totals)
        if peaks != self._last_peaks or self.batches.sites:
            self._last_peaks = peaks
            self.composer.step_ended(totals, self.sampler.gradients_at_peak)
            self.batches.write_if_notable(totals)
        self.batches.step_ended()
        self._end_sample(created_state="optimizer_init" in totals)
        if now - self._searched_at > DEVICE_SEARCH_SECONDS:
            self._searched_at = now
            self.meter.find_gpus()
        self.looking.run(self.investigator.step_ended, peaks, rss, freed)
        self._overhead.write_if_changed()

    def passes_were_not_steps(self) -> None:
        self._journal.event(schema.NotSteps())
        self._journal.step = self._journal.rows = 0
        self.meter.trace(False)
        self.composer = Composer(self._journal, self.meter, self.models)
        self.investigator = self._new_investigator(self._journal)
        self._steps_to_sample, self._samples = SAMPLED_STEPS + 1, 0
        self.batches.forget_steps()
        self._last_peaks = {}

    def _new_investigator(self, journal: Journal) -> Investigator:
        return Investigator(journal, self.meter, self.models, self._overhead)

    def _weights_changed(self) -> None:
        """Reads the GPUs for the heartbeat, which may not do so itself, while a model is loaded."""
        if self.rows:
            return
        if not self.meter.has_gpu or time.monotonic() - self._searched_at > DEVICE_SEARCH_SECONDS:
            self._searched_at = time.monotonic()
            self.meter.find_gpus()
        for index, source in self.meter.sources.items():
            if source.name != "cpu":
                self.meter.declare(index)
                source.read()

    # Events

    def _end_sample(self, created_state: bool) -> None:
        if self.sampler.active:
            self._steps_to_sample -= 1
            self._samples += 1
            for modules in self.sampler.end():
                self._journal.event(modules)
        if created_state:
            self._steps_to_sample = max(self._steps_to_sample, 1)

    def _note_peaks(self, totals: dict[str, Stretch]) -> None:
        peaks = self._peaks_since_asked
        for phase, stretch in totals.items():
            for values in stretch.values():
                if values[PEAK] > peaks.get(phase, 0):
                    peaks[phase] = values[PEAK]
