"""Runs scripts under `memprof run`, importing the libraries once and forking for each.

python run_cases.py FOLDER SCRIPT...   leaves FOLDER/NAME/, with the script's output in `log`
"""

import gc
import importlib
import os
import sys
from pathlib import Path

from memprof.cli import main
from memprof.profiler import Profiler

sys.path.append(str(Path(__file__).parent.parent))
from old_libraries import accept_eval_strategy

Profiler._write_report = lambda self: None
importlib.import_module("torch._dynamo")  # every optimizer does

for script in map(Path, sys.argv[2:]):
    for name, module in {"transformers": "transformers.trainer", "lightning": "lightning"}.items():
        if name in script.read_text():
            importlib.import_module(module)
    accept_eval_strategy()
    folder = Path(sys.argv[1], script.name)
    folder.mkdir()
    gc.collect()
    if not (child := os.fork()):
        os.dup2(os.open(folder / "log", os.O_WRONLY | os.O_CREAT), 1)
        os.dup2(1, 2)
        os.chdir(folder)
        sys.exit(main(["run", "-o", str(folder), str(script)]))
    os.waitpid(child, 0)
