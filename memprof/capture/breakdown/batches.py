"""Follows the inputs of training passes, and records those of steps whose peak stands out."""

import math
from collections.abc import Callable

from memprof.capture.core import tensors
from memprof.capture.core.error_boundary import ErrorBoundary
from memprof.capture.core.event_log import EventLog
from memprof.capture.core.meter import PEAK, Meter
from memprof.capture.core.stacks import calling_sites, current_stack
from memprof.capture.phases.accounts import Totals
from memprof.capture.phases.model_calls import Inputs
from memprof.capture.samples.loaders import LoaderWatch
from memprof.capture.samples.naming import samples_of
from memprof.capture.samples.worst_batch import WorstBatchWatch
from memprof.recording import schema
from memprof.sources.source import Stack

LARGE_BATCH = 1.3  # times the largest so far
NEW_PEAK = 1.02


class BatchWatch:
    """Knows this step's input shapes, and the largest batch so far."""

    def __init__(
        self, event_log: EventLog, meter: Meter, boundary: ErrorBoundary, review: Callable[[], None]
    ) -> None:
        """`boundary` is for all that concerns samples, and `review` asks for live findings."""
        self.loaders = LoaderWatch(boundary)
        self._new_forecast = lambda: WorstBatchWatch(event_log, meter, self.loaders, review)
        self.worst = self._new_forecast()
        self._run = boundary.run
        self._latest_inputs: schema.Shapes = {}
        self._latest_elements = self._largest_burst = 0
        self.inputs: schema.Shapes = {}  # of this step's largest pass
        self.elements = 0  # in all of this step's passes
        self._event_log = event_log
        self._input_elements = self._largest_in_step = self._most_elements = self._peak = 0
        self._largest_inputs: schema.Shapes = {}
        self._stack: Stack = ()

    def pass_began(self, inputs: Inputs, elements: int) -> bool:
        """True if its allocations are worth tracing, as those of a much larger batch are."""
        is_followed = bool(self.loaders.recent) and self._loader_pass_began(inputs, elements)
        if elements > self._largest_in_step:
            self._largest_in_step = elements
            if elements != self._input_elements:
                self._input_elements, self.inputs = elements, tensors.shapes_of(inputs)
        if elements <= self._most_elements and self._stack:
            return is_followed
        is_large = _outgrows(self.inputs, self._largest_inputs)
        self._most_elements, self._largest_inputs = elements, self.inputs
        self._stack = current_stack()
        return is_large or is_followed

    def phase_changed(self, phase: str) -> None:
        self._run(self.worst.phase_changed, phase)

    def samples_at_failure(self, phase: str, shapes: schema.Shapes) -> schema.Samples | None:
        """`shapes` are the failing call's, or those of the step's largest."""
        return self._run(self._samples_at_failure, phase, shapes)

    def write_if_notable(self, totals: Totals) -> None:
        passes = ("forward", "backward", schema.GENERATE)
        model_calls = (totals[phase] for phase in passes if phase in totals)
        peak = max(
            (values[PEAK] for interval in model_calls for values in interval.values()), default=0
        )
        if self._event_log.rows == 1 or peak > self._peak * NEW_PEAK > 0:
            self._peak = peak
            samples = self._run(self._samples, self.inputs, self._largest_burst)
            self._event_log.event(schema.Batch(self.inputs, calling_sites(self._stack), samples))

    def step_ended(self, totals: Totals) -> None:
        self.elements = self._largest_in_step = 0
        if self.worst.is_learning:
            self._run(self.worst.step_ended, totals)

    def forget_steps(self) -> None:
        self._peak = self._most_elements = 0
        self.worst = self._new_forecast()

    def _loader_pass_began(self, inputs: Inputs, elements: int) -> bool:
        loaders, worst = self.loaders, self.worst
        burst = loaders.burst
        loaders.burst += 1
        if elements > self._largest_in_step:
            self._largest_burst = burst
        if elements != self._latest_elements:
            self._latest_elements, self._latest_inputs = elements, tensors.shapes_of(inputs)
        if worst.longest is not None and loaders.recent[-1].burst == burst:
            self._run(self._look_for_longest, burst)
        return worst.is_learning and bool(self._run(self._follow, inputs, burst))

    def _follow(self, inputs: Inputs, burst: int) -> bool:
        return self.worst.pass_began(inputs, self.loaders.given(self._latest_inputs, burst))

    def _look_for_longest(self, burst: int) -> None:
        for batch in reversed(self.loaders.recent.copy()):
            if batch.burst != burst:
                return
            if self.worst.longest in batch.indices:
                self.worst.longest_was_drawn(batch)

    def _samples(self, inputs: schema.Shapes, burst: int) -> schema.Samples | None:
        return samples_of(self.loaders.given(inputs, burst), self.loaders)

    def _samples_at_failure(self, phase: str, shapes: schema.Shapes) -> schema.Samples | None:
        loaders = self.loaders
        if phase == "eval":
            return samples_of(loaders.given(shapes, loaders.burst, is_eval=True), loaders)
        if phase.startswith("optimizer") or phase in ("setup", "log", "save"):
            return None
        if phase not in ("forward", "backward"):  # perhaps while a new batch went to the device
            return samples_of([b for b in loaders.recent if b.burst == loaders.burst], loaders)
        latest = self._samples(self._latest_inputs, loaders.burst - 1)
        return latest or self._samples(self.inputs, self._largest_burst)


def _outgrows(shapes: schema.Shapes, largest: schema.Shapes) -> bool:
    """Compares each input by itself: in a total, an image would hide a longer text."""
    return any(
        math.prod(shape) > LARGE_BATCH * math.prod(largest.get(name, [0]))
        for name, shape in shapes.items()
    )
