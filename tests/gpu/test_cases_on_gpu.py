"""The training cases, moved onto a real GPU with every line where it was."""

import importlib.util
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from cases.scoring import misses
from standin.cases import libraries_of

import memprof

CASES = Path(__file__).parent.parent / "cases" / "training"
TRUTH = json.loads((CASES / "truth.json").read_text())
ON_GPU = {"use_cpu=True": "use_cpu=False", 'accelerator="cpu"': 'accelerator="gpu"'}
# The cases are a few MiB in all. Workspaces of 64 MiB would turn their spikes into notes.
SMALL_WORKSPACES = {"CUBLAS_WORKSPACE_CONFIG": ":16:8", "CUBLASLT_WORKSPACE_SIZE": "128"}
LAUNCHER = """
import sys, torch
from memprof.cli import main
torch.backends.cudnn.enabled = False  # its workspaces, likewise
if device := sys.argv[1]:
    torch.set_default_device(device)
sys.exit(main(["run", *sys.argv[2:]]))
"""


def lacking(name):
    needed = [module.partition(".")[0] for module in libraries_of(CASES / name)]
    return [library for library in needed if importlib.util.find_spec(library) is None]


def moved(source):
    """The script's text, and its default device: none where a framework moves the tensors."""
    changed = source
    for on_cpu, on_gpu in ON_GPU.items():
        changed = changed.replace(on_cpu, on_gpu)
    return changed, "cuda" if changed == source else ""


def run_case(name, folder):
    source, default_device = moved((CASES / name).read_text())
    (folder / name).write_text(source)
    one_card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    return subprocess.run(
        [sys.executable, "-c", LAUNCHER, default_device, "-o", f"{name}.runs", name],
        cwd=folder,
        env={**os.environ, **SMALL_WORKSPACES, "CUDA_VISIBLE_DEVICES": one_card},
        capture_output=True,
        text=True,
        timeout=600,
    )


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """Most of a case's time is start-up, so several run at once."""
    folder = tmp_path_factory.mktemp("cases")
    chosen = [item for item in request.session.items if getattr(item, "obj", None) is test_case]
    names = [item.callspec.params["name"] for item in chosen]
    with ThreadPoolExecutor(min(6, os.cpu_count())) as pool:
        yield folder, {n: pool.submit(run_case, n, folder) for n in names if not lacking(n)}


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("name", TRUTH)
def test_case(runs, name):
    if libraries := lacking(name):
        pytest.skip(f"needs {', '.join(libraries)}")
    folder, results = runs
    done = results[name].result()
    assert done.returncode == 0, done.stderr
    assert "internal error" not in done.stderr

    report = memprof.load(folder / f"{name}.runs").to_dict()

    assert [device["device"] for device in report["devices"]] == ["cuda:0"]
    # A spike's size was measured with the CPU's kernels, which save other activations.
    assert misses(name, {**TRUTH[name], "spike_bytes": None}, report["findings"]) == []


@pytest.mark.parametrize("name", TRUTH)
def test_no_case_is_left_on_the_cpu(name):
    source, default_device = moved((CASES / name).read_text())
    assert bool(default_device) == ("Trainer(" not in source)
    assert '"cpu"' not in source
