"""Stacks for CUDA blocks, from torch's memory history, without displacing the user's own."""

from collections.abc import Callable
from typing import Any

import torch

from memprof import torch_private
from memprof.patching import Patches
from memprof.sources.source import Stack

# A user's history has C++ frames too, by default. Without debug information their line is 0.
_NOT_PYTHON = ("??", ".cpp", ".cc", ".c", ".h", ".hpp", ".cu", ".cuh", ".S")


class History:
    """torch's memory history: one setting for the process, ours only while the user has none."""

    def __init__(self) -> None:
        self._wanted = False
        self._ours = False
        self._switching = False
        self._patches = Patches()

    def start(self) -> None:
        if not self._wanted:
            self._wanted = True
            for owner, name in torch_private.cuda_history_calls():
                self._patches.wrap(owner, name, self._yield_to_user)
            self._switch(True)

    def stop(self) -> None:
        self._wanted = False
        self._switch(False)
        self._patches.undo()

    def _switch(self, on: bool) -> None:
        # A forked child has the parent's setting, but must not touch CUDA.
        if on == self._ours or not torch.cuda.is_initialized():
            return
        if on and torch_private.cuda_history_is_on():
            return
        self._switching = True
        try:
            self._ours = torch_private.set_cuda_history(on) and on
        finally:
            self._switching = False

    def _yield_to_user(self, real: Callable[..., Any]) -> Callable[..., Any]:
        """The user's calls find history as the user left it, and ours resumes when theirs ends."""

        def history_call(*args: Any, **kwargs: Any) -> Any:
            if self._switching or not self._wanted:
                return real(*args, **kwargs)
            self._wanted = False
            try:
                self._switch(False)
                return real(*args, **kwargs)
            finally:
                self._switch(True)
                self._wanted = True

        return history_call


def traced_blocks(device: int) -> dict[int, tuple[int, Stack]]:
    segments = (s for s in torch_private.cuda_segments() if s["device"] == device)
    return {
        block["address"]: (block["requested_size"], stack)
        for segment in segments
        for block in segment["blocks"]
        if block["state"] == "active_allocated" and (stack := _python_stack(block))
    }


def _python_stack(block: dict[str, Any]) -> Stack:
    return tuple(
        (frame["filename"], frame["line"], frame["name"])
        for frame in reversed(block.get("frames", ()))
        if frame["line"] and not frame["filename"].endswith(_NOT_PYTHON)
    )
