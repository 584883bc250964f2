"""Tells memprof's own source files from the program's, so that stacks can leave them out."""

import functools
import os
import sys

import memprof

# The demo's scripts are installed with memprof, but play the user's part.
EXAMPLES = os.path.join(memprof.__path__[0], "examples") + os.sep


@functools.cache
def is_own(file: str) -> bool:
    folders = [*memprof.__path__, *getattr(sys.modules.get("memprof.callbacks"), "__path__", [])]
    return file.startswith(tuple(f + os.sep for f in folders)) and not file.startswith(EXAMPLES)
