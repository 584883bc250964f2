"""Adds each interval between two readings of the counters to the phase that it was in."""

import threading
from typing import Any, Protocol

from memprof.capture.core.meter import Interval, Meter, extend
from memprof.capture.core.models import Models
from memprof.capture.phases.model_calls import Inputs, ModelCalls
from memprof.capture.phases.unmarked_steps import UnmarkedSteps
from memprof.common.phase_rules import Mode, phase_of_update
from memprof.recording.schema import BETWEEN_STEPS

Totals = dict[str, Interval]


class Listener(Protocol):
    """What the phase machine reports to. The recorder is the only one."""

    @property
    def rows(self) -> int: ...
    def phase_changed(self, phase: str) -> None: ...
    def step_began(self) -> None: ...
    def pass_began(self, calls: ModelCalls, inputs: Inputs, elements: int) -> None: ...
    def model_calls_ended(self, calls: ModelCalls, phase: str) -> None: ...
    def between_steps(self, totals: Totals) -> None: ...
    def step_ended(self, totals: Totals, number: int | None) -> None: ...
    def call_repeats(self, phase: str) -> None: ...
    def model_replaced(self, module: Any) -> None: ...
    def passes_were_not_steps(self) -> None: ...


class PhaseAccounts:
    """What is open just now, and this step's totals. `PhaseMachine` decides when they change."""

    def __init__(self, meter: Meter, models: Models, listener: Listener) -> None:
        self.phase = "setup"
        self._meter = meter
        self._models = models
        self._listener = listener
        self._totals: Totals = {}
        self._named: list[str] = []
        self._name: str | None = None  # the innermost of those, or else an interruption
        self._model_calls: ModelCalls | None = None
        self._optimizer: Interval | None = None
        self._optimizer_is_new = False
        self._in_backward = self._in_framework_step = self._step_has_begun = False
        self._past_setup = self._updated = False
        self._unmarked = UnmarkedSteps(models)
        self._thread = threading.get_ident()  # the one that last called a model
        self._interruption: str | None = None
        self._interrupted_calls: ModelCalls | None = None

    @property
    def model_calls(self) -> ModelCalls | None:
        return self._model_calls

    @property
    def _training_seen(self) -> bool:
        return self._updated or self._unmarked.backward_seen or self._unmarked.training_is_coming

    def interrupt(self, phase: str) -> bool:
        """True if `resume` must follow. Model calls stay open: an evaluation may go on."""
        is_busy = self._name is not None or self._in_backward or self._optimizer is not None
        if is_busy or threading.get_ident() != self._thread:
            return False
        self._add_to_phase()
        self._interruption, self._interrupted_calls = phase, self._model_calls
        self._rename()
        self._announce()
        return True

    def resume(self) -> None:
        self._add_to_phase()
        if self._model_calls is not self._interrupted_calls:
            self._close_model_calls()
        self._interruption = self._interrupted_calls = None
        self._rename()
        self._announce()

    def _rename(self) -> None:
        self._name = self._named[-1] if self._named else self._interruption

    def _add_to_phase(self, ends_step: bool = False) -> Interval:
        interval = self._meter.read_and_reset_peak(ends_step)
        named = self._name
        if named is not None and named != "eval":
            self._add(named, interval)
        elif self._model_calls is not None:
            extend(self._model_calls.interval, interval)
        elif self._optimizer is not None and not self._in_backward:
            extend(self._optimizer, interval)
        else:
            self._add(self._unnamed_phase(), interval)
        return interval

    def _add(self, phase: str, interval: Interval) -> None:
        if phase in BETWEEN_STEPS:  # written at once, since no step may follow
            self._listener.between_steps({phase: interval})
        elif phase in self._totals:
            extend(self._totals[phase], interval)
        else:
            self._totals[phase] = interval

    def _unnamed_phase(self) -> str:
        if (calls := self._model_calls) is not None:
            if calls.mode == "train":
                return calls.label or "forward"
            return calls.phase(self._training_seen)
        if self._in_backward:
            return "backward"
        if self._optimizer is not None:
            return phase_of_update(self._optimizer_is_new)
        return "other" if self._past_setup else "setup"

    def _announce(self) -> None:
        phase = self._name or self._unnamed_phase()
        if phase != self.phase:
            self.phase = phase
            self._listener.phase_changed(phase)

    def _open_model_calls(self, mode: Mode) -> ModelCalls:
        label = "forward" if self._in_framework_step or self._name else None
        self._thread = threading.get_ident()
        self._model_calls = ModelCalls(mode, dict(self._meter.latest), label)
        self._past_setup = True
        if not self._step_has_begun:
            self._step_has_begun = True
            self._listener.step_began()
        return self._model_calls

    def _close_model_calls(self, phase: str | None = None) -> None:
        calls, self._model_calls = self._model_calls, None
        if calls is not None:
            phase = phase or calls.phase(self._training_seen)
            if calls.interval:
                self._add(phase, calls.interval)
            self._listener.model_calls_ended(calls, phase)

    def _close_optimizer(self, created_state: bool) -> None:
        interval, self._optimizer = self._optimizer, None
        if interval:
            self._add(phase_of_update(created_state), interval)
