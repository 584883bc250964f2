"""Tells the phase machine of CUDA graph replays, which call no module and no optimizer."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from memprof.capture.core.error_boundary import ErrorBoundary
from memprof.capture.phases.machine import PhaseMachine
from memprof.common.patching import Patches
from memprof.sources.torch_private import never_compiled

Call = Callable[..., None]


class GraphReplays:
    """Knows which graphs hold an optimizer's update, from what ran while they were captured."""

    def __init__(
        self, machine: PhaseMachine, boundary: ErrorBoundary, in_pass: Callable[[], bool]
    ) -> None:
        self._machine = machine
        self._boundary = boundary
        self._in_pass = in_pass
        self._with_update: weakref.WeakSet[Any] = weakref.WeakSet()
        self._updates_before = 0

    def install(self, patches: Patches) -> None:
        for name, action in (
            ("capture_begin", self._capture_began),
            ("capture_end", self._capture_ended),
            ("replay", self._replayed),
        ):
            patches.wrap(torch.cuda.CUDAGraph, name, functools.partial(self._followed_by, action))

    def _followed_by(self, action: Callable[[Any], None], original: Call) -> Call:
        @functools.wraps(original)
        @never_compiled
        def method(graph: Any, *args: Any, **kwargs: Any) -> None:
            original(graph, *args, **kwargs)
            self._boundary.run(action, graph)

        return method

    def _capture_began(self, graph: Any) -> None:
        self._with_update.discard(graph)
        self._updates_before = self._machine.updates

    def _capture_ended(self, graph: Any) -> None:
        if self._machine.updates > self._updates_before:
            self._with_update.add(graph)

    def _replayed(self, graph: Any) -> None:
        if not self._in_pass():  # where the model call or backward around it is what counts
            self._machine.graph_replayed(id(graph), updates=graph in self._with_update)
