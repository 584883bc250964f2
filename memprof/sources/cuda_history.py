"""torch's memory history, for stacks and for allocator events, without displacing the user's."""

import gc
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch

from memprof.common.heartbeat_thread import on_heartbeat_thread
from memprof.common.patching import Patches
from memprof.sources import torch_private
from memprof.sources.source import Blocks, Stack

MOST_EVENTS = 32_768  # about three for each allocation
MOST_EVENTS_OF_A_STEP = 8 * MOST_EVENTS
# A user's history has C++ frames too, by default. Without debug information their line is 0.
_NOT_PYTHON = ("??", ".cpp", ".cc", ".c", ".h", ".hpp", ".cu", ".cuh", ".S")
_OFF = (False, 0)


class MemoryHistory:
    """torch's memory history: one setting for the process, ours only while the user has none."""

    def __init__(self) -> None:
        self._wanted = self._ours = _OFF  # whether it is on, and how many events
        self._stacks = False
        self._trace = 0  # events, with stacks
        self._switching = False
        self._patches = Patches()

    @property
    def has_events(self) -> bool:
        return self._ours[1] > 0

    @property
    def is_users(self) -> bool:
        return self._ours == _OFF and self._unpatched(torch_private.cuda_history_is_on)

    def keep_stacks(self, on: bool) -> None:
        self._stacks = on
        self._update()

    def keep_trace(self, on: bool, whole_step: bool) -> None:
        """Starts or stops keeping both stacks and events."""
        self._trace = on * (MOST_EVENTS_OF_A_STEP if whole_step else MOST_EVENTS)
        self._update()

    def stop(self) -> None:
        if on_heartbeat_thread() and self._ours != _OFF:  # the switch takes the allocator's lock
            gc.callbacks.append(self._stop_on_main_thread)
        else:
            self._stacks, self._trace = False, 0
            self._update()

    def _stop_on_main_thread(self, stage: str, info: dict[str, int]) -> None:
        if threading.get_ident() == threading.main_thread().ident:
            gc.callbacks.remove(self._stop_on_main_thread)
            self.stop()

    def _update(self) -> None:
        wanted = (self._stacks or self._trace > 0, self._trace)
        if wanted == self._wanted:
            return
        if self._wanted == _OFF:
            for owner, name in torch_private.cuda_history_calls():
                self._patches.wrap(owner, name, self._yield_to_user)
        self._wanted = wanted
        self._switch(wanted)
        if wanted == _OFF:
            self._patches.undo()

    def _switch(self, wanted: tuple[bool, int]) -> None:
        # A forked child has the parent's setting, but must not touch CUDA.
        if wanted == self._ours or not torch.cuda.is_initialized():
            return
        if self._ours != _OFF:
            self._unpatched(torch_private.stop_cuda_history)
            self._ours = _OFF
        may_start = wanted != _OFF and not self.is_users
        if may_start and self._unpatched(torch_private.start_cuda_history, wanted[1]):
            self._ours = wanted

    def _unpatched(self, call: Callable[..., Any], *args: Any) -> Any:
        self._switching = True
        try:
            return call(*args)
        finally:
            self._switching = False

    def _yield_to_user(self, real: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a call so that it finds history as the user left it.

        Ours resumes when theirs ends.
        """

        def history_call(*args: Any, **kwargs: Any) -> Any:
            if self._switching or self._wanted == _OFF:
                return real(*args, **kwargs)
            try:
                self._switch(_OFF)
                return real(*args, **kwargs)
            finally:
                self._switch(self._wanted)

        return history_call


def live_blocks(segments: Iterable[dict[str, Any]]) -> Iterable[dict[str, Any]]:
    return (b for s in segments for b in s["blocks"] if b["state"] == "active_allocated")


def traced_blocks(segments: Iterable[dict[str, Any]]) -> Blocks:
    return {
        block["address"]: (block["requested_size"], stack)
        for block in live_blocks(segments)
        if (stack := python_stack(block.get("frames", ())))
    }


def traced_blocks_at(addresses: Iterable[int]) -> Blocks:
    """Asks block by block. That gives no sizes, so all count alike."""
    stacks = ((at, python_stack(torch_private.cuda_block_frames(at))) for at in addresses)
    return {address: (1, stack) for address, stack in stacks if stack}


def python_stack(frames: Any) -> Stack:
    return tuple(
        (frame["filename"], frame["line"], frame["name"])
        for frame in reversed(frames)
        if frame["line"] and not frame["filename"].endswith(_NOT_PYTHON)
    )
