"""Calls the program's `on_finding` functions, on the thread that trains and between steps."""

import functools
import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from memprof.common.patching import Patches

if TYPE_CHECKING:
    from memprof.analysis.finding import Finding
    from memprof.capture.recorder import Recorder

OnFinding = Callable[["Finding"], object]


def checked_on_finding(on_finding: Any) -> OnFinding | None:
    if on_finding is not None and not callable(on_finding):
        raise TypeError(f"on_finding must be callable, not {type(on_finding).__name__}")
    return on_finding


class Delivery:
    """Findings come up inside an error boundary and a lock, so they wait here for a safe moment.

    That is where a framework or `step()` ends a step, or else just before the next model call.
    """

    def __init__(self) -> None:
        self.frameworks: set[int] = set()  # the ids of those that call `deliver` themselves
        self._listeners: dict[int, list[OnFinding]] = {}
        self._waiting: deque[tuple[OnFinding, Finding]] = deque()
        self._thread = self._waiting_since = 0
        self._is_delivering = self._is_installed = False

    @property
    def is_wanted(self) -> bool:
        return bool(self._listeners)

    def listen(self, owner: object, functions: list[OnFinding | None]) -> None:
        if given := [function for function in functions if function is not None]:
            self._listeners[id(owner)] = given

    def forget(self, owner: object) -> None:
        self.frameworks.discard(id(owner))
        for function in self._listeners.pop(id(owner), ()):
            self._waiting = deque(pair for pair in self._waiting if pair[0] is not function)

    def add(self, finding: "Finding", row: int) -> None:
        if not self._waiting:
            self._waiting_since = row
        self._thread = threading.get_ident()
        for function in (f for functions in self._listeners.values() for f in functions):
            if not any(f == function and waiting is finding for f, waiting in self._waiting):
                self._waiting.append((function, finding))

    def deliver(self) -> None:
        """What a function raises is the program's own, and goes on to it."""
        if not self._waiting or self._is_delivering:
            return
        self._is_delivering = True
        try:
            while self._waiting:
                function, finding = self._waiting.popleft()
                function(finding)
        finally:
            self._is_delivering = False

    def install(self, recorder: "Recorder", patches: Patches) -> None:
        """For loops that do not mark their steps. Programs without a listener pay nothing."""
        import torch
        from torch.optim.optimizer import register_optimizer_step_post_hook

        from memprof.sources import torch_private

        if self._is_installed:
            return
        self._is_installed = True
        machine, delivery, is_compiling = recorder.machine, self, torch.compiler.is_compiling

        def deliver_if_between_steps() -> None:
            is_marked = self.frameworks or machine.step_owners
            is_busy = machine.phase == "backward" or machine.phase.startswith("optimizer")
            if not (is_marked or is_busy) and self._thread == threading.get_ident():
                compile_callback = torch_private.swap_compile_callback(None)
                try:
                    self.deliver()
                finally:
                    torch_private.swap_compile_callback(compile_callback)

        def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(original)
            @torch_private.never_compiled
            def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
                if not is_compiling() and delivery._waiting and _is_model_call(self, recorder):
                    deliver_if_between_steps()
                return original(self, *args, **kwargs)

            return __call__

        @torch_private.never_compiled
        def after_update(*_: Any) -> None:
            # A whole step has gone by with no model call: it is compiled, or uses no module.
            if not is_compiling() and self._waiting and recorder.rows > self._waiting_since:
                deliver_if_between_steps()

        patches.wrap(torch.nn.Module, "__call__", wrap)
        patches.on_undo(register_optimizer_step_post_hook(after_update).remove)


def _is_model_call(module: Any, recorder: "Recorder") -> bool:
    """Not a layer inside one, a loss or a transform."""
    call = sys._getframe(1)
    frame = call.f_back
    while frame is not None and frame.f_code is not call.f_code:
        frame = frame.f_back
    model = recorder.models.find(module) if frame is None else None
    return model is not None and model.has_weights
