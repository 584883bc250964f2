"""The training cases get the same verdicts through the CUDA source as on the CPU."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import pytest
from cases.scoring import misses
from standin import shim
from standin.cases import libraries_of

import memprof

TESTS = Path(__file__).parent.parent
CASES = TESTS / "cases" / "training"
TRUTH = json.loads((CASES / "truth.json").read_text())

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(shim.compiler() is None, reason="the CUDA stand-in needs a C++ compiler"),
]


@pytest.fixture(scope="module")
def run_case(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cases")
    command = [sys.executable, TESTS / "standin" / "cases.py", folder]

    def run(name):
        print(CASES / name, file=server.stdin, flush=True)
        answer = next(line for line in server.stdout if line.startswith("status "))
        log = (folder / f"{name}.log").read_text()
        assert answer == "status 0\n", log
        assert "internal error" not in log
        return memprof.load(folder / name).to_dict()

    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True) as server:
        yield run


# Plain scripts go first: the libraries' large heap changes when the cyclic collector runs.
@pytest.mark.parametrize("name", sorted(TRUTH, key=lambda name: libraries_of(CASES / name)))
def test_case(run_case, name):
    for library in libraries_of(CASES / name):
        if importlib.util.find_spec(library.partition(".")[0]) is None:
            pytest.skip(f"needs {library}")

    report = run_case(name)

    assert [device["device"] for device in report["devices"]] == ["cuda:0"]
    assert misses(name, TRUTH[name], report["findings"]) == []
