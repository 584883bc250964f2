"""Runs scripts on the stand-in, importing the libraries once and forking for each script.

`python tests/standin/cases.py FOLDER` takes a script's path on each line of its input, leaves
FOLDER/NAME/ and FOLDER/NAME.log, and answers `status N`.
"""

import contextlib
import gc
import importlib
import os
import sys
from pathlib import Path

WORKSPACE = "8320KiB"  # cuBLAS's, before Hopper
LIBRARIES = {"transformers": "transformers.trainer", "peft": "peft", "lightning": "lightning"}


def run_in_child(script, folder):
    from memprof.profiler import Profiler
    from standin import run

    Profiler._write_report = lambda self: None
    with open(folder / f"{script.name}.log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.chdir(folder)
    sys.exit(run.main(["--workspace", WORKSPACE, "-o", str(folder / script.name), str(script)]))


def main(folder):
    from old_libraries import accept_eval_strategy

    from standin import shim

    shim.load()
    importlib.import_module("torch._dynamo")  # every optimizer does
    for line in sys.stdin:
        script = Path(line.rstrip("\n")).absolute()
        for module in libraries_of(script):
            with contextlib.suppress(ImportError):
                importlib.import_module(module)
        accept_eval_strategy()
        gc.collect()
        if not (child := os.fork()):
            run_in_child(script, folder)
        print("status", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


def libraries_of(script):
    source = script.read_text()
    return [
        module
        for name, module in LIBRARIES.items()
        if f"import {name}" in source or f"from {name}" in source
    ]


if __name__ == "__main__":
    sys.path[0] = os.path.dirname(sys.path[0])
    main(Path(sys.argv[1]).absolute())
