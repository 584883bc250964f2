"""The memory that CUDA graphs keep for their replays.

A captured graph has a private pool. A replay works in that pool without asking the allocator, so
torch counts the pool as reserved but not as allocated, although nothing else can use it.
"""

import contextlib
import functools
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from memprof.common.patching import Patches
from memprof.sources import torch_private

Call = Callable[..., Any]
_SURVEYS = 2  # the outputs of the capturing step are freed only in the next one


class GraphPools:
    """Follows graph capture, and measures the pools after each step that may have changed them."""

    def __init__(self, patches: Patches) -> None:
        self.is_capturing = False
        # By device: all that the pools hold, and the part of it that torch calls unallocated.
        self.reserved: Counter[int] = Counter()
        self.unallocated: Counter[int] = Counter()
        self._graphs: dict[int, weakref.ref[Any]] = {}
        self._surveys_due = 0
        patches.on_undo(self._graphs.clear)
        patches.wrap(torch.cuda.CUDAGraph, "capture_begin", self._wrap_begin)
        patches.wrap(torch.cuda.CUDAGraph, "capture_end", self._wrap_end)
        patches.wrap(torch.cuda.CUDAGraph, "replay", self._wrap_replay)
        for owner, name in torch_private.cuda_pool_entries():
            patches.wrap(owner, name, self._wrap_warm_up)

    @property
    def survey_is_due(self) -> bool:
        return self._surveys_due > 0 and not self.is_capturing

    def survey(self, segments: list[dict[str, Any]]) -> None:
        self._surveys_due -= 1
        pools = set()
        for reference in list(self._graphs.values()):
            with contextlib.suppress(RuntimeError, AttributeError):  # reset, or just freed
                pools.add(tuple(reference().pool()))  # type: ignore[union-attr]
        reserved: Counter[int] = Counter()
        allocated: Counter[int] = Counter()
        for segment in segments:
            if tuple(segment.get("segment_pool_id", ())) in pools:
                reserved[segment["device"]] += segment["total_size"]
                allocated[segment["device"]] += segment["allocated_size"]
        self.reserved, self.unallocated = reserved, reserved - allocated

    def _pools_change(self) -> None:
        """Until the next survey, what is used in a pool is allocated in the ordinary way."""
        self.unallocated, self._surveys_due = Counter(), _SURVEYS

    def _remember(self, graph: Any) -> None:
        key = id(graph)

        def forget(_: object) -> None:
            self._graphs.pop(key, None)
            self._pools_change()

        self._graphs[key] = weakref.ref(graph, forget)
        self._pools_change()

    def _wrap_begin(self, real: Call) -> Call:
        @functools.wraps(real)
        def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
            real(graph, *args, **kwargs)
            self.is_capturing = True
            self._remember(graph)

        return capture_begin

    def _wrap_end(self, real: Call) -> Call:
        @functools.wraps(real)
        def capture_end(*args: Any, **kwargs: Any) -> None:
            try:
                real(*args, **kwargs)
            finally:
                self.is_capturing = False

        return capture_end

    def _wrap_replay(self, real: Call) -> Call:
        @functools.wraps(real)
        @torch_private.never_compiled
        def replay(graph: Any) -> None:
            if id(graph) not in self._graphs:  # captured before the profiler started
                self._remember(graph)
            real(graph)

        return replay

    def _wrap_warm_up(self, real: Call) -> Call:
        """Graph trees first run each new graph eagerly, inside their pool."""

        def begin_allocating_to_pool(*args: Any) -> Any:
            if self._graphs:
                self._pools_change()
            return real(*args)

        return begin_allocating_to_pool
