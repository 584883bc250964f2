"""One line that says what a plan is working on, and leaves nothing behind."""

import contextlib
import shutil
import sys
import time
from collections.abc import Iterator
from typing import Any

from memprof.analysis.finding_text import printable
from memprof.common.imports import ipython_shell

PIPED_INTERVAL = 10  # seconds between lines, where a line cannot be rewritten


class Status:
    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self._started = self._last_line = time.monotonic()
        self._cell: Any = None
        self._on_screen = False

    def update(self, text: str) -> None:
        now = time.monotonic()
        line = f"memprof: {printable(text)} ({now - self._started:.0f} s)"
        if self._quiet:
            return
        if _in_notebook():
            display = sys.modules["IPython.display"].display
            self._cell = self._cell or display({"text/plain": line}, raw=True, display_id=True)
            self._cell.update({"text/plain": line}, raw=True)
        elif sys.stderr.isatty():
            width = shutil.get_terminal_size().columns - 1
            print(f"\r{line[:width]:<{width}}", end="", file=sys.stderr, flush=True)
            self._on_screen = True
        elif now - self._last_line >= PIPED_INTERVAL:
            self._last_line = now
            print(line, file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._cell is not None:
            self._cell.update({"text/plain": ""}, raw=True)
        if self._on_screen:
            self._on_screen = False
            blank = " " * (shutil.get_terminal_size().columns - 1)
            print(f"\r{blank}\r", end="", file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress(quiet: bool) -> Iterator[Status]:
    status = Status(quiet)
    try:
        yield status
    finally:
        status.clear()


def _in_notebook() -> bool:
    return "IPython.display" in sys.modules and hasattr(ipython_shell(), "kernel")
