"""The model against allocator snapshots that were recorded on real GPUs."""

import json
import pickle

import pytest

from memprof.allocator import CachingAllocator
from memprof.allocator.snapshots import read_segments, rewind

TRACED = [
    "compiled_training",
    "cross_entropy",
    "decoder_autocast_step",
    "decoder_fp32_step",
    "windows_from_empty",
]


class DataOnly(pickle.Unpickler):
    def find_class(self, module, name):
        raise pickle.UnpicklingError(f"{module}.{name}")


def recorded(shared, name):
    folder = shared / "gpu-truth" / "snapshots"
    with open(folder / f"{name}.pickle", "rb") as file:
        snapshot = DataOnly(file).load()
    (truth,) = json.loads((folder / "truth.json").read_text())[f"{name}.pickle"]["devices"]
    return read_segments(snapshot["segments"]), snapshot["device_traces"][0], truth


def replay(model, final, trace):
    """The address that the model gives each allocation, told only sizes and streams."""
    blocks = model.load(rewind(final, trace, expandable=False))
    addresses = []
    for event in trace:
        if event["action"] == "alloc":
            blocks[event["addr"]] = model.malloc(event["size"], event["stream"])
            addresses.append(blocks[event["addr"]].address)
        elif event["action"] == "free_completed":
            model.free(blocks.pop(event["addr"]))
    return addresses


@pytest.mark.parametrize("name", TRACED)
def test_every_address_and_peak_is_the_gpus(shared, name):
    final, trace, truth = recorded(shared, name)
    from_driver = (event["addr"] for event in trace if event["action"] == "segment_alloc")
    model = CachingAllocator(place=lambda size: next(from_driver))

    addresses = replay(model, final, trace)

    assert addresses == [event["addr"] for event in trace if event["action"] == "alloc"]
    assert model.segments() == final
    assert model.peak_allocated == truth["peak_allocated"]
    assert model.peak_reserved == truth["peak_reserved"]


@pytest.mark.parametrize("name", TRACED)
def test_peaks_hardly_depend_on_the_drivers_addresses(shared, name):
    final, trace, truth = recorded(shared, name)
    model = CachingAllocator()

    replay(model, final, trace)

    assert model.peak_allocated == pytest.approx(truth["peak_allocated"], rel=0.002)
    assert model.peak_reserved == pytest.approx(truth["peak_reserved"], rel=0.01)


@pytest.mark.parametrize("name", [*TRACED, "oldest_format", "private_pools_no_trace"])
def test_a_snapshots_segments_load_as_they_are(shared, name):
    final, _, truth = recorded(shared, name)
    model = CachingAllocator()

    model.load(final)

    assert model.segments() == final
    assert model.reserved == truth["final_reserved"]
    if name != "private_pools_no_trace":  # there, some blocks are freed but not yet reusable
        assert model.allocated == truth["final_allocated"]
