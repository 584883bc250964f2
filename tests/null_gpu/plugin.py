"""The fixtures that give a test a card, and the hooks that run it where the null driver is loaded.

The driver must be loaded before torch, and CUDA cannot be reset. So a test marked `null_gpu` is
handed to a second pytest, which has the driver and runs each test in a fork of itself.
"""

import faulthandler
import gc
import importlib
import json
import os
import subprocess
import sys
import types

import pytest
from _pytest.runner import runtestprotocol

from memprof.simulate import null_driver
from null_gpu.cards import NullGpu, card_variables

PIPES = "MEMPROF_TEST_PIPES"  # set in that second pytest
HANG_SECONDS = 900
BOTH = [
    pytest.param("gpu", marks=pytest.mark.gpu),
    pytest.param("null", marks=pytest.mark.null_gpu),
]
_servers = {}


@pytest.fixture
def null_gpu():
    """`cuda = null_gpu(**options)` describes the cards, before the test first uses CUDA."""
    cards = []

    def describe(*args, **options):
        cards.append(NullGpu(*args, **options))
        return cards[-1]

    yield describe
    assert [violation for card in cards for violation in card.violations] == []


@pytest.fixture(params=BOTH)
def card(request):
    """Runs a test on a real GPU and on the null driver."""
    import torch

    from memprof.sources.shared_peaks import PEAKS

    if request.param == "null":
        request.getfixturevalue("null_gpu")()
    # cuBLAS's workspaces come with the first products, which would skew a first comparison.
    torch.nn.Linear(64, 64, device="cuda")(torch.ones(8, 64, device="cuda")).sum().backward()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    yield types.SimpleNamespace(is_real=request.param == "gpu")
    torch.cuda.memory._record_memory_history(None)
    torch.backends.cudnn.benchmark = False
    for index in list(PEAKS._users):
        torch.cuda.reset_peak_memory_stats(index)


@pytest.fixture(scope="session")
def null_driver_variables(tmp_path_factory):
    """The environment that puts a subprocess on the null driver, with two 80 GB cards."""
    if lack := null_driver.why_unavailable():
        pytest.skip(lack)
    loader = null_driver.loader_variables(tmp_path_factory.mktemp("driver"))
    return {**loader, **card_variables(devices=2)}


@pytest.fixture(scope="module", params=[BOTH[0], "null"])
def cuda_variables(request):
    """The environment for a subprocess: on a real GPU, and on the null driver."""
    return {} if request.param == "gpu" else request.getfixturevalue("null_driver_variables")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "null_gpu" in item.fixturenames and not item.get_closest_marker("null_gpu"):
            item.add_marker(pytest.mark.null_gpu)
        if item.get_closest_marker("null_gpu") and (lack := null_driver.why_unavailable()):
            item.add_marker(pytest.mark.skip(reason=lack))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    marker = item.get_closest_marker("null_gpu")
    if marker is None or item.get_closest_marker("skip"):
        return None
    config, place = item.config, {"nodeid": item.nodeid, "location": item.location}
    key = (item.path.parent, marker.kwargs.get("allocator", ""))
    if key not in _servers:
        _servers[key] = _Server(config, *key)
    item.ihook.pytest_runtest_logstart(**place)
    for data in _servers[key].run(item.nodeid):
        report = config.hook.pytest_report_from_serializable(config=config, data=data)
        if report.skipped and isinstance(report.longrepr, list):
            report.longrepr = tuple(report.longrepr)
        item.ihook.pytest_runtest_logreport(report=report)
    item.session._setupstate.teardown_exact(nextitem)
    item.ihook.pytest_runtest_logfinish(**place)
    return True


def pytest_sessionfinish():
    while _servers:
        _servers.popitem()[1].close()


class _Server:
    """The second pytest, for one folder of tests. torch picks its allocator when it is loaded."""

    def __init__(self, config, tests, allocator):
        folder = config._tmp_path_factory.mktemp("null-gpu")
        (their_input, requests), (answers, their_output) = os.pipe(), os.pipe()
        variables = {
            **os.environ,
            **null_driver.loader_variables(folder),
            **card_variables(),
            "PYTORCH_CUDA_ALLOC_CONF": allocator,
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # or a library's import could spoil the forks
            PIPES: f"{their_input},{their_output}",
        }
        options = ["-p", "no:cacheprovider", "-p", "no:xdist", "--basetemp", folder / "tests"]
        self._log = folder / "log"
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    "pytest",
                    tests,
                    *options,
                    "--continue-on-collection-errors",
                ],
                cwd=config.rootpath,
                env=variables,
                pass_fds=(their_input, their_output),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        os.close(their_input)
        os.close(their_output)
        self._requests, self._answers = os.fdopen(requests, "w"), os.fdopen(answers)

    def run(self, nodeid):
        print(nodeid, file=self._requests, flush=True)
        answer = self._answers.readline()
        assert answer, self._log.read_text()
        return json.loads(answer)

    def close(self):
        print(file=self._requests, flush=True)  # forks of this process may hold the pipe open
        self._process.wait()


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    if PIPES not in os.environ:
        return None
    requests, answers = map(int, os.environ.pop(PIPES).split(","))
    items = {item.nodeid: item for item in session.items}
    importlib.import_module("torch._dynamo")  # every optimizer does
    result = session.config._tmp_path_factory.getbasetemp() / "result.json"
    with os.fdopen(requests) as lines, os.fdopen(answers, "w") as output:
        while nodeid := lines.readline().strip():
            print(_run_in_fork(items[nodeid], result), file=output, flush=True)
    return True


def _run_in_fork(item, result):
    """The test's reports, as a line of JSON."""

    def as_json(reports):
        serialize = item.config.hook.pytest_report_to_serializable
        return json.dumps([serialize(config=item.config, report=report) for report in reports])

    result.unlink(missing_ok=True)
    with result.with_name("crash").open("w+") as crash:
        if not (child := os.fork()):
            try:
                faulthandler.enable(crash)
                faulthandler.dump_traceback_later(HANG_SECONDS, exit=True, file=crash)
                result.write_text(as_json(runtestprotocol(item, log=False)))
            finally:
                os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if result.exists():
            return result.read_text()
        crash.seek(0)
        text = f"the test's process ended with status {status}\n{crash.read()}"
    return as_json([pytest.TestReport(item.nodeid, item.location, {}, "failed", text, "call")])
