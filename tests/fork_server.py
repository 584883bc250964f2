"""Runs scripts under `memprof run` in fresh processes, without paying for the imports each time.

The server imports the libraries once and forks for each script. It never initializes CUDA.
"""

import atexit
import gc
import importlib
import json
import os
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

LIBRARIES = {"transformers": "transformers.trainer", "peft": "peft", "lightning": "lightning"}


def libraries_of(script):
    source = Path(script).read_text()
    return [
        module
        for name, module in LIBRARIES.items()
        if f"import {name}" in source or f"from {name}" in source
    ]


class ForkServer(subprocess.Popen):
    """A large heap changes when the cyclic collector runs, so give it plain scripts first."""

    def __init__(self, variables=None):
        # torch then asks NVML whether there is a GPU, which leaves CUDA usable in a fork.
        env = {**os.environ, "PYTORCH_NVML_BASED_CUDA_CHECK": "1", **(variables or {})}
        super().__init__([sys.executable, __file__], stdin=PIPE, stdout=PIPE, text=True, env=env)

    def run(self, script, folder, variables=None, before=""):
        """Records into `folder`, after running the code `before`. Gives the status and output."""
        folder.mkdir(parents=True, exist_ok=True)
        request = [str(script), str(folder), variables or {}, before]
        print(json.dumps(request), file=self.stdin, flush=True)
        answer = next(line for line in self.stdout if line.startswith("status "))
        return int(answer.split()[1]), (folder / "log").read_text()

    def __exit__(self, *details):
        print(file=self.stdin, flush=True)  # forks of this process may hold the pipe open
        super().__exit__(*details)


def run_in_child(script, folder, variables, before):
    from memprof.cli import main
    from memprof.runtime.profiler import Profiler

    Profiler._write_report = lambda self: None
    os.dup2(os.open(Path(folder, "log"), os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
    os.dup2(1, 2)
    os.chdir(folder)
    os.environ.update(variables)
    exec(before, {})
    status = main(["run", "-o", folder, script])
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(status)  # tearing down the libraries takes longer than most scripts


def serve():
    sys.path.append(str(Path(__file__).with_name("distributed")))  # for the scripts
    from old_libraries import accept_eval_strategy

    for module in ("torch._dynamo", "memprof.capture.recorder"):  # every optimizer loads the first
        importlib.import_module(module)
    gc.collect()
    while line := sys.stdin.readline().strip():
        request = json.loads(line)
        loaded = len(sys.modules)
        for module in libraries_of(request[0]):
            importlib.import_module(module)
        if len(sys.modules) > loaded:
            accept_eval_strategy()
            gc.collect()
        if not (child := os.fork()):
            run_in_child(*request)
        print("status", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    serve()
