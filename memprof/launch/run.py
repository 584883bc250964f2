"""`memprof run`: the profiler around a whole program, with the callbacks attached."""

import contextlib
import importlib
import os
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

from memprof.common.imports import when_imported
from memprof.common.run_script import Program, show_uncaught
from memprof.launch.child_ranks import follow_child_ranks
from memprof.runtime import profiler

# The module whose import means that a framework is in use, and memprof's glue for it.
FRAMEWORKS = {
    "transformers.trainer": "memprof.callbacks.trainer",
    "lightning.pytorch.trainer.trainer": "memprof.callbacks.lightning",
    "pytorch_lightning.trainer.trainer": "memprof.callbacks.lightning",
}


@dataclass
class RunOutcome:
    status: int
    recordings: list[Path]  # one for each run; none if nothing was profiled


def run_profiled(program: Program, folder: str | None) -> RunOutcome:
    program.prepare()
    active = start(folder)
    process, failure = os.getpid(), None
    try:
        program.execute()
    except BaseException as error:
        if os.getpid() != process:  # a fork of the program, on its way out
            raise
        failure = error
    if os.getpid() != process:
        return RunOutcome(0, [])
    if active is not None and failure is not None:
        active.error_passed(failure)
    status = _exit_status(failure)
    if status == 0:  # after a failure, threads that hang must not hold up the diagnosis
        _wait_for_threads()
    if active is not None:
        active.finish(failure)
    if isinstance(failure, KeyboardInterrupt):
        _die_of_interrupt()
    return RunOutcome(status, active.reported_runs() if active else [])


def start(folder: str | None) -> profiler.Profiler | None:
    """Profile this process, its trainers and the ranks that it starts."""
    active = profiler.acquire(folder)
    if active is not None:
        attach_to_frameworks(active)
        follow_child_ranks(active, start)
    return active


def attach_to_frameworks(active: profiler.Profiler) -> None:
    for framework, glue in FRAMEWORKS.items():

        def attach(module: object, glue: str = glue) -> None:
            active.boundary.run(
                lambda: importlib.import_module(glue).attach_to_all(module, active.patches)
            )

        active.patches.on_undo(when_imported(framework, attach))


def _wait_for_threads() -> None:
    """Training may be on a thread that outlives the script. This is Python's own wait at exit."""
    with contextlib.suppress(KeyboardInterrupt):  # Python, too, exits as if it had finished
        getattr(threading, "_shutdown", lambda: None)()


def _exit_status(failure: BaseException | None) -> int:
    if failure is None:
        return 0
    if not isinstance(failure, SystemExit):
        show_uncaught(failure)
        return 1
    if failure.code is None or isinstance(failure.code, int):
        return failure.code or 0
    print(failure.code, file=sys.stderr)
    return 1


def _die_of_interrupt() -> None:
    """Python ends by the signal after an uncaught Ctrl-C, so that the shell stops too."""
    sys.excepthook = lambda *_: None  # already shown
    raise KeyboardInterrupt
