"""Makes the final report in a subprocess, so that a process short of memory loads no matplotlib."""

import os
import subprocess
import sys
from pathlib import Path

import memprof
from memprof.common.messages import is_terminal, say

TIMEOUT_SECONDS = 300


def make_report(recording: Path, print_it: bool) -> str | None:
    """Write report.html for the recording's run. Returns why that failed, if it did."""
    command = [sys.executable, "-m", "memprof.report.finish", str(recording)]
    if print_it:
        command.append("--print")
    package_parent = str(Path(memprof.__path__[0]).parent)
    environment = {**os.environ, "PYTHONIOENCODING": "utf-8:backslashreplace"}
    if "-packages" not in package_parent:  # a checkout that was never installed
        paths = [package_parent, *filter(None, [os.environ.get("PYTHONPATH")])]
        environment["PYTHONPATH"] = os.pathsep.join(paths)
    if is_terminal() and "NO_COLOR" not in environment:
        environment["FORCE_COLOR"] = "1"
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env=environment,
            cwd=recording.parent,  # where no file of the user's can shadow a module
            timeout=TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    if done.stdout:
        say(done.stdout.rstrip())
    if done.returncode:
        return done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
    return None
