"""`MemProfCallback`, for the Hugging Face Trainer.

Trainer has no event for an exception, or for the start of evaluation, logging or saving. So the
instance is moved to a subclass that wraps those methods. Wrappers stored on the instance would
form a cycle, and keep the model alive after `del trainer`.
"""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from memprof.callbacks.forecast import Forecaster
from memprof.callbacks.session import METRIC_PREFIX, Session
from memprof.callbacks.trainer_settings import settings_of
from transformers import TrainerCallback

from memprof import profiler
from memprof.patching import Patches
from memprof.recording.runs import DEFAULT_FOLDER

Method = Callable[..., Any]


class MemProfCallback(TrainerCallback):
    """Profiles `train()`, `evaluate()` and `predict()`.

    Recordings go to `output_dir`, or to `memprof-runs/` under the Trainer's own `output_dir`.
    """

    def __init__(self, output_dir: str | os.PathLike[str] | None = None) -> None:
        if output_dir is not None and not isinstance(output_dir, (str, os.PathLike)):
            raise TypeError(f"output_dir must be a path, not {type(output_dir).__name__}")
        self._output_dir = output_dir
        self._session = Session()
        self._forecaster = Forecaster()
        self._began_late = False

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if (frame := _trainer_frame()) is not None:
            _adopt(frame.f_locals["self"])

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        frame = _trainer_frame()
        trainer = frame.f_locals["self"] if frame else None
        if trainer is not None and _callback_of(trainer) is not self:
            return  # the first of two does the work
        if not self._session.is_open:
            self._begin_late(args, frame, trainer)
        self._session.training_begins(state.global_step)
        if trainer is not None:
            self._session.add_settings(lambda: settings_of(trainer))
            self._session.tell(lambda _: self._forecaster.training_begins(trainer))

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._session.step_begins()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._session.step_ends(state.global_step)
        self._session.tell(self._forecaster.step_ended)

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        loader = kwargs.get("eval_dataloader")
        self._session.tell(lambda recorder: self._forecaster.batch_ended(recorder, loader))

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Trackers and log_history have had the peaks by now; the console and callers need none.
        logs = kwargs.get("logs") or {}
        for key in [key for key in logs if str(key).startswith(METRIC_PREFIX)]:
            del logs[key]

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._end_late(None)

    def _begin(self, args: Any, trains: bool) -> None:
        folder = self._output_dir or os.path.join(args.output_dir or ".", DEFAULT_FOLDER)
        self._session.begin(folder, trains)

    def _begin_late(self, args: Any, frame: FrameType | None, trainer: Any) -> None:
        """After `add_callback`, `train()` is already running when we first hear of the Trainer."""
        self._began_late = True
        self._begin(args, trains=True)
        if frame is None or self._session.profiler is None:
            return
        _adopt(trainer)
        thread, frame_id, code = threading.get_ident(), id(frame), frame.f_code

        def end_if_training_raised() -> None:
            running = sys._current_frames().get(thread)
            while running is not None and (id(running), running.f_code) != (frame_id, code):
                running = running.f_back
            if running is None:
                self._end_late(getattr(sys, "last_value", None) or RuntimeError())

        self._session.profiler.monitor.on_beat = end_if_training_raised

    def _end_late(self, error: BaseException | None) -> None:
        if self._began_late:
            self._began_late = False
            self._session.end(error)


def attach_to_all(module: Any, patches: Patches) -> None:
    """Give the callback to every Trainer that is built from now on."""

    def wrap(original: Method) -> Method:
        @functools.wraps(original)
        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            if _callback_of(self) is None:
                callbacks = self.callback_handler.callbacks
                printers = (module.ProgressCallback, module.PrinterCallback)
                places = (at for at, c in enumerate(callbacks) if isinstance(c, printers))
                callbacks.insert(next(places, len(callbacks)), MemProfCallback())
                _adopt(self)

        return __init__

    patches.wrap(module.Trainer, "__init__", wrap)


def _trainer_frame() -> FrameType | None:
    """Trainer never passes itself to a callback, but it is `self` in a calling frame."""
    trainer_class = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    frame = sys._getframe(2)
    while frame is not None and trainer_class is not None:
        code = frame.f_code
        if code.co_varnames[:1] == ("self",) and not code.co_filename.endswith("_callback.py"):
            if isinstance(frame.f_locals.get("self"), trainer_class):
                return frame
        frame = frame.f_back  # type: ignore[assignment]
    return None


def _callback_of(trainer: Any) -> MemProfCallback | None:
    callbacks = getattr(getattr(trainer, "callback_handler", None), "callbacks", ())
    return next((c for c in callbacks if isinstance(c, MemProfCallback)), None)


def _adopt(trainer: Any) -> None:
    if not profiler.is_disabled() and "_memprof_base" not in vars(type(trainer)):
        with contextlib.suppress(TypeError):
            trainer.__class__ = _profiled(type(trainer))


@functools.cache
def _profiled(base: type) -> type:
    wrappers = {
        "train": _entry_point(base, "train", phase=None),
        "evaluate": _entry_point(base, "evaluate", phase="eval"),
        "predict": _entry_point(base, "predict", phase="eval"),
        "log": _in_phase(base, "log", "log"),
        "save_model": _in_phase(base, "save_model", "save"),
        "_save_checkpoint": _in_phase(base, "_save_checkpoint", "save"),
    }

    def __reduce_ex__(self: Any, protocol: int) -> tuple[Any, ...]:
        return object.__new__, (base,), vars(self)

    namespace = {name: wrapper for name, wrapper in wrappers.items() if wrapper is not None}
    about = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    extras = {"_memprof_base": base, "__reduce_ex__": __reduce_ex__, "__doc__": base.__doc__}
    return type(base)(base.__name__, (base,), {**namespace, **about, **extras})  # type: ignore[misc]


def _entry_point(base: type, name: str, phase: str | None) -> Method:
    @functools.wraps(getattr(base, name))
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        callback = _callback_of(self)
        if callback is None:
            return getattr(base, name)(self, *args, **kwargs)
        session = callback._session
        is_outermost = not session.is_open
        callback._begin(self.args, trains=phase is None)
        try:
            if is_outermost:
                session.add_settings(lambda: settings_of(self))
            if phase is not None:
                session.enter(phase, entry=name)
                session.tell(lambda _: callback._forecaster.evaluation_begins(self, name))
            result = getattr(base, name)(self, *args, **kwargs)
        except BaseException as error:
            session.raised(error, phase)
            session.end(error)
            raise
        if phase is not None:
            session.leave(phase)
        session.end()
        return result

    return wrapper


def _in_phase(base: type, name: str, phase: str) -> Method | None:
    if not hasattr(base, name):
        return None

    @functools.wraps(getattr(base, name))
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        callback = _callback_of(self)
        if callback is None or not callback._session.is_open:
            return getattr(base, name)(self, *args, **kwargs)
        session = callback._session
        session.enter(phase)
        if name == "log" and args and isinstance(args[0], dict):
            args[0].update(session.metrics())
        try:
            result = getattr(base, name)(self, *args, **kwargs)
        except BaseException as error:
            session.raised(error, phase)
            raise
        session.leave(phase)
        return result

    return wrapper
