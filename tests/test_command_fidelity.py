"""A command under `memprof run --` behaves as it does alone."""

import contextlib
import os
import pty
import signal
import subprocess
import sys
from subprocess import PIPE

import psutil
import pytest

from memprof.common.errors import InputError
from memprof.launch.supervisor import executable_for

# Without the report's subprocess, which takes most of the time and is tested elsewhere.
QUIET = (
    "import sys; from memprof import cli; from memprof.launch import command; "
    "command.make_report = lambda *args, **kwargs: None; sys.exit(cli.main())"
)
RUN = [sys.executable, "-c", QUIET, "run", "--"]

COUNTS_SIGNALS = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
print("ready", flush=True)
while (number := signal.sigwait({signal.SIGINT, signal.SIGTERM, signal.SIGXCPU})) != signal.SIGXCPU:
    print(number.name, flush=True)
"""
LOOKS_AROUND = """
import os, signal, sys
print(sys.path, getattr(sys.modules.get("sitecustomize"), "__file__", None), sys.argv, input())
print(signal.pthread_sigmask(signal.SIG_BLOCK, []), signal.getsignal(signal.SIGHUP))
print([name for name in sys.modules if name.startswith("memprof")], os.listdir("/dev/fd"))
"""


def outcome(words, folder, **variables):
    done = subprocess.run(
        words,
        cwd=folder,
        env={**os.environ, **variables},
        input="typed\n",
        capture_output=True,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN),  # as under nohup
    )
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize("script", ["exit 7", "kill -TERM $$", "yes | head -1; echo $0 >&2"])
def test_the_exit_status_and_the_streams(tmp_path, script):
    words = ["sh", "-c", script]
    assert outcome([*RUN, *words], tmp_path) == outcome(words, tmp_path)


@pytest.mark.parametrize("own", [None, "print('mine')", "raise ValueError('mine')"])
def test_python_starts_as_it_would_with_the_users_own_sitecustomize(tmp_path, own):
    (tmp_path / "site").mkdir()
    if own:
        (tmp_path / "site/sitecustomize.py").write_text(own)
    inner = 'PYTHONPATH="${PYTHONPATH%%:*}:site"; export PYTHONPATH; exec "$@"'
    words = [sys.executable, "-c", LOOKS_AROUND, "--", "-o"]
    profiled = outcome([*RUN, "sh", "-c", inner, "sh", *words], tmp_path)
    assert profiled == outcome(words, tmp_path, PYTHONPATH="site")
    assert ("mine" in profiled[1] + profiled[2]) == bool(own)


@contextlib.contextmanager
def counting(folder, **options):
    words = [*RUN, sys.executable, "-c", COUNTS_SIGNALS]
    with subprocess.Popen(
        words, cwd=folder, stdout=PIPE, text=True, start_new_session=True, **options
    ) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            yield process
        finally:
            process.kill()


def the_rest(process):
    """Signals are taken lowest first, so this one comes after any repeat of an earlier one."""
    process.send_signal(signal.SIGXCPU)
    return process.stdout.read(), process.wait()


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_arrives_once(tmp_path, send):
    with counting(tmp_path) as process:
        send(process.pid, signal.SIGTERM)
        assert process.stdout.readline() == "SIGTERM\n"
        assert the_rest(process) == ("", 0)


def test_ctrl_c_on_the_terminal_arrives_once(tmp_path):
    ours, theirs = pty.openpty()

    def take_terminal():
        os.close(os.open(os.ttyname(theirs), os.O_RDWR))

    with counting(tmp_path, stdin=theirs, preexec_fn=take_terminal) as process:
        os.write(ours, b"\x03")
        assert process.stdout.readline() == "SIGINT\n"
        assert the_rest(process) == ("", 0)
    os.close(ours)
    os.close(theirs)


def test_the_command_does_not_outlive_a_killed_memprof(tmp_path):
    with counting(tmp_path) as process:
        assert psutil.Process(process.pid).children()
        process.kill()
        assert process.stdout.read() == ""  # it ends once nobody holds the pipe


def test_what_runs_as_python_and_what_as_a_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("train.py", "plain", "tool", "job.sh"):
        (tmp_path / name).touch(0o755 if name in ("train.py", "tool") else 0o644)
    for name in ("pack", "sh"):
        (tmp_path / name).mkdir()
    (tmp_path / "pack/__main__.py").touch()
    assert [executable_for(name) for name in ("train.py", "plain", "pack")] == [None] * 3
    assert executable_for("tool") == "./tool" and executable_for("sh").endswith("bin/sh")
    for name, cause in (("absent", "no such command"), ("job.sh", "-- bash job.sh")):
        with pytest.raises(InputError, match=cause):
            executable_for(name)


def test_a_script_after_the_dashes_runs_in_this_python(tmp_path):
    (tmp_path / "train.py").write_text("import sys; print(sys.argv)")
    done = outcome([*RUN, "train.py", "-x"], tmp_path, MEMPROF_DISABLE="1")
    assert done == (0, "['train.py', '-x']\n", "")
