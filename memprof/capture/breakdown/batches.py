"""Follows the inputs of training passes, and records those of steps whose peak stands out."""

import math

from memprof.capture.core import tensors
from memprof.capture.core.event_log import EventLog
from memprof.capture.core.meter import PEAK
from memprof.capture.core.stacks import calling_sites, current_stack
from memprof.capture.phases.accounts import Totals
from memprof.capture.phases.model_calls import Inputs
from memprof.recording import schema
from memprof.sources.source import Stack

LARGE_BATCH = 1.3  # times the largest so far
NEW_PEAK = 1.02


class BatchWatch:
    """Knows this step's input shapes, and the largest batch so far."""

    def __init__(self, event_log: EventLog) -> None:
        self.inputs: schema.Shapes = {}  # of this step's largest pass
        self.elements = 0  # in all of this step's passes
        self._event_log = event_log
        self._input_elements = self._largest_in_step = self._most_elements = self._peak = 0
        self._largest_inputs: schema.Shapes = {}
        self._stack: Stack = ()

    def pass_began(self, inputs: Inputs, elements: int) -> bool:
        """True if this batch is much larger than any before it."""
        if elements > self._largest_in_step:
            self._largest_in_step = elements
            if elements != self._input_elements:
                self._input_elements, self.inputs = elements, tensors.shapes_of(inputs)
        if elements <= self._most_elements and self._stack:
            return False
        is_large = _outgrows(self.inputs, self._largest_inputs)
        self._most_elements, self._largest_inputs = elements, self.inputs
        self._stack = current_stack()
        return is_large

    def write_if_notable(self, totals: Totals) -> None:
        passes = ("forward", "backward", schema.GENERATE)
        model_calls = (totals[phase] for phase in passes if phase in totals)
        peak = max(
            (values[PEAK] for interval in model_calls for values in interval.values()), default=0
        )
        if self._event_log.rows == 1 or peak > self._peak * NEW_PEAK > 0:
            self._peak = peak
            self._event_log.event(schema.Batch(self.inputs, calling_sites(self._stack)))

    def step_ended(self) -> None:
        self.elements = self._largest_in_step = 0

    def forget_steps(self) -> None:
        self._peak = self._most_elements = 0


def _outgrows(shapes: schema.Shapes, largest: schema.Shapes) -> bool:
    """Compares each input by itself: in a total, an image would hide a longer text."""
    return any(
        math.prod(shape) > LARGE_BATCH * math.prod(largest.get(name, [0]))
        for name, shape in shapes.items()
    )
