"""A device that is full while the others are not."""

import pytest
import torch
from old_libraries import is_older
from written_ranks import Rank

import memprof
from memprof.common.units import GIB, MIB


def imbalance_in(run):
    return [finding for finding in run.findings if finding.kind == "imbalance"]


@pytest.mark.parametrize(
    ("fullest", "expected"),
    [
        ({"peak": 12 * GIB}, []),
        ({"peak": 16 * GIB}, [("note", "activations")]),
        ({"peak": 30 * GIB}, [("warning", "activations")]),
        ({"peak": 28 * GIB, "floor": 22 * GIB}, [("warning", "other_tensors")]),
    ],
)
def test_across_ranks(tmp_path, fullest, expected):
    for rank in range(4):
        Rank(tmp_path, rank, 4).train(**(fullest if rank == 2 else {})).end()
    found = imbalance_in(memprof.load(tmp_path))
    assert [(finding.severity, finding.cause) for finding in found] == expected
    assert all((f.ranks, f.bytes) == ([2], fullest["peak"] - 10 * GIB) for f in found)


def test_one_rank_gathers_the_checkpoint(tmp_path):
    Rank(tmp_path, 0).train().between("save", 29 * GIB).end()
    Rank(tmp_path, 1).train().end()
    (finding,) = imbalance_in(memprof.load(tmp_path))
    assert (finding.cause, finding.phase) == ("one_phase", "save")


def test_a_larger_card_may_hold_more(tmp_path):
    Rank(tmp_path, 0, capacity=80 * GIB).train(peak=25 * GIB).end()
    Rank(tmp_path, 1).train().end()
    assert imbalance_in(memprof.load(tmp_path)) == []


def test_a_rank_that_died_early_is_not_compared(tmp_path):
    Rank(tmp_path, 0).between("setup", 4 * GIB).vanish(5)
    Rank(tmp_path, 1).train(1, peak=30 * GIB).vanish(9)
    assert imbalance_in(memprof.load(tmp_path)) == []


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("layers_on_first", [1, 3])
def test_several_devices_in_one_process(null_gpu, tmp_path, layers_on_first):
    null_gpu(capacity=110 * MIB, devices=3)
    places = [0] * layers_on_first + [1, 2]
    layers = torch.nn.ModuleList()
    for place in places:
        layers.append(torch.nn.Linear(2048, 4096, bias=False, device=place))  # 32 MiB

    class Spread(torch.nn.Module):
        def forward(self, x):
            for place, layer in zip(places, self.layers, strict=True):
                x = layer(x.to(place))[:, :2048]
            return x

    model = Spread()
    model.layers = layers
    with memprof.profile(tmp_path) as prof, torch.no_grad():
        for _ in range(3):
            model(torch.ones(2, 2048))
    devices = prof.run.to_dict()["devices"]
    assert [device["device"] for device in devices] == ["cuda:0", "cuda:1", "cuda:2"]
    weights = [device["composition"]["parameters"] / MIB for device in devices]
    assert weights == [32 * layers_on_first, 32, 32]
    found = [(f.severity, f.cause, f.device) for f in imbalance_in(prof.run)]
    # With no UUIDs the context's size is unknown, so the card does not look full.
    severity = "note" if is_older("torch", "2.5") else "warning"
    assert found == [(severity, "placement", "cuda:0")] * (layers_on_first > 1)
