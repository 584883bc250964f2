"""`memprof run SCRIPT`: the profiler around a whole program, and the processes that it starts."""

import atexit
import contextlib
import os
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

from memprof.capture.core import launch_info
from memprof.common.messages import say
from memprof.common.run_script import Program, show_uncaught
from memprof.launch import member
from memprof.launch.environment import Command
from memprof.recording.runs import recordings_of
from memprof.recording.schema import Notice
from memprof.runtime import profiler


@dataclass
class RunOutcome:
    status: int
    recordings: list[Path]  # one for each run; none if memprof is off


def run_profiled(program: Program, folder: str | None) -> RunOutcome:
    program.prepare()
    active = _start(folder)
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
        _finish(active, failure, status)
    if isinstance(failure, KeyboardInterrupt):
        _die_of_interrupt()
    return RunOutcome(status, [active.path] if active else [])


def leave_outer_command(command: Command) -> None:
    """A `memprof run` inside another keeps its own folder, report and gate."""
    if member.current is not None:
        member.current.command.leave_note(
            f"A `memprof run` inside this one made a run of its own, in {command.folder}."
        )
        member.current.leave()


def _start(folder: str | None) -> profiler.Profiler | None:
    name = Command.new_id()
    launch_info.command, launch_info.is_main = name, True
    profiler.before_start = None
    active = profiler.acquire(folder)
    if active is not None:
        command = Command(name, active.path.parent)
        leave_outer_command(command)
        member.Member(command, active).announce()
    return active


def _finish(active: profiler.Profiler, failure: BaseException | None, status: int) -> None:
    command = Command(active.event_log.header.command or "", active.path.parent)
    if status == 0 and _has_child_processes():
        # Exit handlers are where multiprocessing waits for its processes and Ray stops its own.
        active.leave_exit_to_caller()
        atexit._run_exitfuncs()
    active.makes_report = is_alone = len(recordings_of(command.id, command.folder)) < 2
    for note in command.take_notes() if is_alone else ():
        active.boundary.run(active.event_log.event, Notice(note))
    active.finish(failure)
    if member.current is not None:
        member.current.leave()
    launch_info.command = None
    if not is_alone:
        from memprof.launch.ending import conclude

        conclude(command, active.path, has_succeeded=status == 0)


def _has_child_processes() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return "ray" in sys.modules or bool(multiprocessing and multiprocessing.active_children())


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
    say(str(failure.code))
    return 1


def _die_of_interrupt() -> None:
    """Python ends by the signal after an uncaught Ctrl-C, so that the shell stops too."""
    sys.excepthook = lambda *_: None  # already shown
    raise KeyboardInterrupt
