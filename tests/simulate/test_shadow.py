"""A rehearsal sees its own changes to files, and nobody else ever does."""

import http.server
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from trees import state_of

from memprof.simulate import landlock, null_driver
from memprof.simulate.command import why_cannot_rehearse

CHANGES = Path(__file__).with_name("jobs") / "file_changes.py"


def plant(folder):
    (folder / "ckpt/sub").mkdir(parents=True)
    for name in ("a", "ckpt/w", "ckpt/sub/w"):
        (folder / name).write_text(f"the real {name}")
    (folder / "link").symlink_to("ckpt")


@pytest.fixture
def shadowed(tmp_path):
    """The shadow alone, with no Landlock behind it."""
    if lack := null_driver.why_unavailable():
        pytest.skip(lack)
    home = tmp_path.resolve() / "home"
    for part in ("files", "gone"):
        (home / part).mkdir(parents=True)
    return {**os.environ, **null_driver.loader_variables(home), "MEMPROF_NULL_SHADOW": str(home)}


def test_random_changes_work_as_on_real_files_and_leave_those_alone(tmp_path, shadowed):
    printed = {}
    for name, variables in (("real", None), ("shadowed", shadowed)):
        for seed in range(40):
            plant(tmp_path / name / str(seed))
        before = state_of(tmp_path / name)
        command = [sys.executable, CHANGES, tmp_path / name]
        printed[name] = subprocess.check_output(command, env=variables, text=True).splitlines()
        assert (state_of(tmp_path / name) == before) == (name == "shadowed")
    for real, shadow in zip(printed["real"], printed["shadowed"], strict=True):
        assert shadow == real


@pytest.mark.parametrize(
    "line",
    [
        "ln ckpt/w twin && echo new > twin && grep -q new twin",
        "ln -s $PWD/ckpt/w $MEMPROF_NULL_SHADOW/door && echo new > $MEMPROF_NULL_SHADOW/door",
        "cd /proc/self/cwd && echo new > a",
        "echo new > /proc/self/cwd/a",
        "mv ckpt old && echo new > old/sub/w && ! test -e ckpt",
        "chmod 600 a && touch -d 2001-01-01 a && cp -r ckpt copy && tar cf all.tar copy",
    ],
)
def test_other_ways_to_a_real_file_are_closed(tmp_path, shadowed, line):
    plant(tmp_path / "work")
    before = state_of(tmp_path / "work")
    subprocess.run(line, shell=True, cwd=tmp_path / "work", env=shadowed, check=True)
    assert state_of(tmp_path / "work") == before


@pytest.fixture
def server():
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            requests.append(self.command)
            self.send_response(200)
            self.end_headers()

        do_GET = do_POST = do_PUT = answer

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as mock:
        threading.Thread(target=mock.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{mock.server_port}", requests
        mock.shutdown()


def test_a_script_may_download_but_neither_it_nor_its_tools_upload(rehearse, server, tmp_path):
    pytest.importorskip("huggingface_hub")
    address, requests = server
    plant(tmp_path)
    (tmp_path / "job.py").write_text(f"""
import ctypes, json, subprocess, sys, urllib.request, huggingface_hub
def fails(action, *args):
    try:
        action(*args)
    except OSError:
        return True
urllib.request.urlopen({address!r})
repo = huggingface_hub.create_repo("me/model").repo_id
huggingface_hub.HfApi().upload_folder(repo_id=repo, folder_path="ckpt")
unguarded = [sys.executable, "-I", "-c", "import urllib.request as r; r.urlopen({address!r}, b'')"]
has_landlock = {landlock.version() >= 2}
unlinkat = {{"x86_64": 263, "aarch64": 35}}[{os.uname().machine!r}]
print(json.dumps({{
    "post": fails(urllib.request.urlopen, {address!r}, b"loss=0"),
    "tool": subprocess.run(unguarded).returncode != 0,
    "system call": not has_landlock or ctypes.CDLL(None).syscall(unlinkat, -100, b"a", 0) < 0,
}}))
""")
    before = state_of(tmp_path)
    hub = {"HF_ENDPOINT": address, "HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1"}
    run = rehearse("T4", "job.py", cwd=tmp_path, env=hub)

    assert run.said == {"post": True, "tool": True, "system call": True}
    assert requests == ["GET"]
    assert state_of(tmp_path) == before
    assert "Nothing was sent to the Hub." in run.report["simulated"]["assumptions"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--gpus 2 train.py", "add --simulate"),
        ("--simulate H1000 train.py", "unknown GPU"),
        ("--simulate T4 --steps 0 train.py", "at least 1"),
        ("--simulate T4 --gpus 0 train.py", "from 1 to"),
        ("--simulate T4 -- srun python train.py", "outside the rehearsal"),
    ],
)
def test_bad_input_is_refused_in_one_line(cli, words, cause):
    done = cli("run", *words.split())
    assert done.returncode == 2 and len(done.stderr.splitlines()) == 1
    assert cause in done.stderr or why_cannot_rehearse() in done.stderr


@pytest.mark.parametrize(
    ("release", "cuda", "cause"),
    [("2.13.0+cpu", None, "CUDA 12 or 13"), ("2.8.0+cu128", "12.8", "torch 2.9 or later")],
)
def test_with_a_torch_that_cannot_rehearse_it_points_to_plan(cli, tmp_path, release, cuda, cause):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").touch()
    (tmp_path / "torch/version.py").write_text(f"__version__ = {release!r}\ncuda = {cuda!r}\n")
    (tmp_path / "train.py").touch()
    done = cli("run", "--simulate", "T4", "train.py", cwd=tmp_path)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and "memprof plan" in line
    assert cause in line or sys.platform != "linux"
