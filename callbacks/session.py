"""What the Trainer and Lightning callbacks share: one framework's use of the profiler."""

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from memprof import profiler
from memprof.capture.guard import Guard
from memprof.messages import warn
from memprof.patching import Patches
from memprof.units import MIB

if TYPE_CHECKING:
    from memprof.capture.recorder import Recorder

METRIC_PREFIX = "memprof/"


def checked_folder(output_dir: Any) -> str | os.PathLike[str] | None:
    if output_dir is not None and not isinstance(output_dir, (str, os.PathLike)):
        raise TypeError(f"output_dir must be a path, not {type(output_dir).__name__}")
    return output_dir


class Session:
    """Profiles between `begin` and `end`, which may nest. No method raises."""

    def __init__(self) -> None:
        self.profiler: profiler.Profiler | None = None
        self.patches = Patches()  # undone at the outermost `end`
        self.trackers = Guard("logging to experiment trackers", warn)
        self._depth = 0
        self._owns_steps = False

    def __reduce__(self) -> tuple[type["Session"], tuple[()]]:
        """A callback is pickled or deep-copied along with its trainer; its session stays here."""
        return Session, ()

    @property
    def is_open(self) -> bool:
        return self._depth > 0

    def begin(self, folder: str | os.PathLike[str], trains: bool) -> None:
        """Evaluating after training, or before it, carries on in the same recording."""
        self._depth += 1
        if self._depth == 1:
            earlier = self.profiler
            if earlier is not None and (earlier.failed or (trains and earlier.journal.rows)):
                earlier = None
            self.profiler = profiler.acquire(folder, earlier)

    def end(self, error: BaseException | None = None) -> None:
        if self._depth == 1 and self.profiler is not None:
            self.patches.undo()
            self.tell(self._disown_steps)
            self._depth = 0
            self.profiler.release(error)
        elif self._depth:
            self._depth -= 1

    def tell(self, action: Any) -> Any:
        return self.profiler.tell(action) if self.profiler is not None and self.is_open else None

    def add_settings(self, describe: Any) -> None:
        if (active := self.profiler) is not None and self.is_open:
            active.guard.run(lambda: active.add_settings(describe()))

    def training_begins(self, step: int) -> None:
        """`step` is the framework's count so far, which is above 0 on a resumed run."""

        def begin(recorder: "Recorder") -> None:
            if not self._owns_steps:
                self._owns_steps = True
                recorder.machine.step_owners += 1
            recorder.framework_counts_from(step)

        self.tell(begin)

    def step_begins(self) -> None:
        self.tell(lambda recorder: recorder.machine.step_begins(by_framework=True))

    def step_ends(self, step: int) -> None:
        self.tell(lambda recorder: recorder.machine.step_ends(step))

    def enter(self, phase: str, entry: str = "evaluate") -> None:
        self.tell(lambda recorder: recorder.machine.enter(phase, entry))

    def leave(self, phase: str) -> None:
        self.tell(lambda recorder: recorder.machine.leave(phase))

    @contextlib.contextmanager
    def phase(self, name: str, entry: str = "evaluate") -> Iterator[None]:
        self.enter(name, entry)
        try:
            yield
        except BaseException as error:
            self.raised(error, name)
            raise
        self.leave(name)

    def raised(self, error: BaseException, phase: str | None) -> None:
        """An exception is leaving `phase`, which is noted as where it happened, and then left."""
        if self.profiler is not None and self.is_open:
            self.profiler.error_passed(error)
        if phase is not None:
            self.leave(phase)

    def metrics(self) -> dict[str, float]:
        """Each phase's peak since the last call, named for experiment trackers."""
        peaks = self.tell(lambda recorder: recorder.take_peaks()) or {}
        return {f"{METRIC_PREFIX}{name}_peak_mib": round(v / MIB, 3) for name, v in peaks.items()}

    def _disown_steps(self, recorder: "Recorder") -> None:
        if self._owns_steps:
            self._owns_steps = False
            recorder.machine.step_owners -= 1
