"""`memprof run -- COMMAND`: this process only waits, while those below it record themselves."""

import dataclasses
import signal
import time
from pathlib import Path

from memprof.capture.core import launch_info
from memprof.common.messages import warn
from memprof.launch.environment import Command
from memprof.launch.run import RunOutcome, leave_outer_command
from memprof.launch.supervisor import die_of, supervise
from memprof.recording.codec import encode_event
from memprof.recording.redact import redact_arguments
from memprof.recording.runs import recordings_of
from memprof.recording.schema import End, Header, Notice
from memprof.recording.writer import Writer, writable_folder
from memprof.runtime import profiler
from memprof.runtime.report_process import make_report

NO_MODEL = (
    "No Python process of this command ran a PyTorch model. memprof cannot follow one that starts "
    "with -I, -E or -S, with PYTHONPATH replaced (add to it instead: PYTHONPATH=src:$PYTHONPATH), "
    "in a container, or as the child of a service that was already running."
)


def run_command(executable: str, words: list[str], folder: str | None) -> RunOutcome:
    if profiler.is_disabled():
        status = supervise(executable, words, {})
        return RunOutcome(status if status >= 0 else die_of(-status), [])
    command = Command(Command.new_id(), writable_folder(folder, warn))
    leave_outer_command(command)
    header = launch_info.describe_process()
    status = supervise(executable, words, command.variables())
    recordings = recordings_of(command.id, command.folder)
    if recordings:
        from memprof.launch.ending import conclude

        conclude(command, recordings[0], has_succeeded=status == 0)
        if status:
            warn(f"the command ended with {_in_words(status)}.")
    else:
        own = {"argv": redact_arguments(words[:200]), "command": command.id, "run_id": None}
        header = dataclasses.replace(header, rank=0, world_size=1, **own)  # type: ignore[arg-type]
        recordings = [_record_nothing(command, header, status)]
        make_report(recordings[0], print_it=True)
    return RunOutcome(status if status >= 0 else die_of(-status), recordings[:1])


def _record_nothing(command: Command, header: Header, status: int) -> Path:
    """Without it, `memprof report` would show an earlier run as if it were this one."""
    writer = Writer(command.folder, header, warn)
    end = End("finished") if status == 0 else End("error", f"It ended with {_in_words(status)}")
    for event in (*map(Notice, command.take_notes() or [NO_MODEL]), end):
        event.time = time.time()
        writer.append(encode_event(event))
    writer.close()
    return writer.path


def _in_words(status: int) -> str:
    if status > 0:
        return f"exit status {status}"
    return f"signal {-status} ({signal.strsignal(-status)})"
