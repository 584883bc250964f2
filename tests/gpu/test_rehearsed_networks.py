"""Rehearsals guess the workspaces of cuDNN, cuFFT and cuSOLVER. A card says if "Fits" held."""

import runpy
from pathlib import Path

import pytest
import torch

import memprof
from memprof.common.units import GIB, format_size
from memprof.oom.limits import TIGHT

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
SCRIPT = Path(__file__).parent.parent / "cases/workloads/networks.py"


@pytest.mark.parametrize("name", runpy.run_path(str(SCRIPT))["NETWORKS"])
def test_it_runs_in_the_least_room_that_is_not_called_tight(cli, tmp_path, name):
    def device_of(folder, *arguments):
        finished = cli("run", "-o", tmp_path / folder, *arguments)
        assert finished.returncode == 0, finished.stderr
        (device,) = memprof.load(tmp_path / folder).to_dict()["devices"]
        return device

    pytest.importorskip("torchvision")
    pytest.importorskip("transformers")
    card = torch.cuda.get_device_properties(0)
    if card.major < 8 or card.total_memory < 15 * GIB:
        pytest.skip("needs bf16 and 16 GB")

    rehearsed = device_of("rehearsed", "--simulate", card.name, SCRIPT, name)
    real = device_of("real", SCRIPT, name)
    for key in ("peak_allocated", "peak_reserved"):
        size, excess = format_size(real[key]), real[key] / rehearsed[key] - 1
        print(f"{name}: {key} is {size}, {excess:+.1%} against the rehearsal")
    print(f"{name}: the driver shows {real['driver']}")

    room = round(rehearsed["peak_reserved"] / TIGHT)
    assert device_of("capped", SCRIPT, name, room)["peak_reserved"] <= room
