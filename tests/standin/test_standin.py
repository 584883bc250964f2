"""The stand-in itself: a test on it is only as good as its likeness, and its alarms."""

import copy

import pytest
import torch

MIB = 1 << 20


def test_tensors_are_rounded_blocks_that_stay_cached(standin):
    standin()
    weights = torch.empty(1000)
    twin = copy.deepcopy(weights)
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == (8192, 2 * MIB)
    del weights, twin
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == (0, 2 * MIB)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


def test_a_full_device_tells_its_observers_and_raises_torchs_error(standin):
    cuda = standin(capacity=64 * MIB)
    seen = []
    torch._C._cuda_attach_out_of_memory_observer(lambda *details: seen.append(details))
    kept = torch.empty(40 * MIB, dtype=torch.uint8)

    with pytest.raises(torch.cuda.OutOfMemoryError, match="Tried to allocate 30.00 MiB. GPU 0"):
        torch.empty(29 * MIB, dtype=torch.uint8)

    assert seen == [(0, 30 * MIB, cuda.devices[0].total_memory, 24 * MIB)]
    assert torch.cuda.memory_allocated() == kept.nbytes
    assert torch.cuda.memory_stats()["num_ooms"] == 1


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        ("synchronize()", "synchronized"),
        ("empty_cache()", "emptied the cache"),
        ("mem_get_info(1)", "created a context on cuda:1"),
        ("reset_peak_memory_stats(1)", "created a context on cuda:1"),
    ],
)
def test_what_a_profiler_must_not_do_is_caught(standin, call, complaint):
    cuda = standin(devices=2, backend="cudaMallocAsync")
    torch.empty(1)

    exec(f"torch.cuda.{call}", {"torch": torch, "__name__": "memprof.careless"})

    assert cuda.violations.pop() == complaint
