"""Patches through which memprof sees a checkpoint being saved.

For a plain function, the patch is on the inner function that it calls. The public one then stays
the same object: it still pickles, and a name imported before profiling began is seen too.
"""

import functools
import io
import sys
from collections.abc import Callable
from typing import Any

from torch.compiler import is_compiling

from memprof.capture import hooks
from memprof.capture.recorder import Recorder
from memprof.common.imports import when_imported
from memprof.common.patching import Patches
from memprof.sources.torch_private import LEGACY_SAVE, SAVE_FUNCTIONS, never_compiled

Function = Callable[..., Any]

# By module. A name that the installed version lacks is skipped, and its saves stay in `other`.
_SAVERS = {
    **SAVE_FUNCTIONS,
    "safetensors.torch": ("serialize_file", "serialize"),
    "accelerate.accelerator": ("Accelerator.save_state", "Accelerator.save_model"),
    "transformers.trainer_callback": ("CallbackHandler.on_save",),
}


class SavePatches:
    """Patches each library that saves, when the program imports it."""

    def __init__(
        self, recorder: Recorder, patches: Patches, on_error: Callable[[BaseException], None]
    ) -> None:
        self._machine = recorder.machine
        self._run = recorder.boundary.run
        self._patches = patches
        self._on_error = on_error

    def install(self) -> None:
        for module, paths in _SAVERS.items():
            patch = functools.partial(self._run, self._patch, paths)
            self._patches.on_undo(when_imported(module, patch))

    def _patch(self, paths: tuple[str, ...], module: Any) -> None:
        for path in paths:
            holder, _, name = path.rpartition(".")
            owner = getattr(module, holder, None) if holder else module
            if hasattr(owner, name):
                self._patches.wrap(owner, name, functools.partial(self._in_save, name))

    def _in_save(self, name: str, original: Function) -> Function:
        @functools.wraps(original)
        @never_compiled
        def save(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or not self._run(self._begins, name, args):
                return original(*args, **kwargs)
            try:
                return original(*args, **kwargs)
            except Exception as error:
                self._run(self._on_error, error)
                raise
            finally:
                self._run(self._machine.resume)

        return save

    def _begins(self, name: str, args: tuple[Any, ...]) -> bool:
        # This is how a tensor pickles itself, as for `broadcast_object_list` or a cache key.
        if name == LEGACY_SAVE and any(type(arg) is io.BytesIO for arg in args):
            return False
        return not _is_in_model_call() and self._machine.interrupt("save")


def _is_in_model_call() -> bool:
    """The wrappers in `hooks` are on the stack throughout a model call or a backward."""
    frame = sys._getframe().f_back
    while frame is not None and frame.f_globals is not vars(hooks):
        frame = frame.f_back
    return frame is not None
