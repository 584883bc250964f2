"""Other allocators, graph capture, and a torch that has dropped a private name."""

import pytest
import torch
from cuda_training import (
    ASYNC,
    EACH_ALLOCATOR,
    MIB,
    Job,
    block,
    devices_of,
    python_allocator,
    warnings_in,
)

import memprof
from memprof.capture.core import tensors

pytestmark = pytest.mark.usefixtures("no_report")

LEAK = 64 * 1024


def leaking_run(folder, steps=40):
    kept = []
    with memprof.profile(folder) as prof:
        job = Job(width=16)
        for _ in range(steps):
            job.step()
            kept.append(block(LEAK))
    return prof


def assert_leak_found(prof):
    (leak,) = [finding for finding in prof.run.to_dict()["findings"] if finding["kind"] == "leak"]
    assert leak["bytes_per_step"] == pytest.approx(LEAK, rel=0.1)
    assert "kept" in leak["holder"]


@ASYNC
def test_cuda_malloc_async_gives_peaks_and_leaks(null_gpu, tmp_path, capsys):
    null_gpu()
    prof = leaking_run(tmp_path)

    device = devices_of(prof)["cuda:0"]
    assert device["peak_allocated"] == torch.cuda.max_memory_allocated()
    assert device["peak_reserved"] == torch.cuda.max_memory_reserved()
    assert_leak_found(prof)
    assert not [line for line in warnings_in(capsys) if "internal error" in line]


def test_expandable_segments_give_peaks_and_leaks(null_gpu, tmp_path):
    null_gpu()
    torch.cuda.memory._set_allocator_settings("expandable_segments:True")
    prof = leaking_run(tmp_path)

    assert all(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
    assert devices_of(prof)["cuda:0"]["peak_reserved"] == torch.cuda.max_memory_reserved()
    assert_leak_found(prof)


def test_an_allocator_without_statistics_gets_one_warning(null_gpu, tmp_path, capsys):
    null_gpu()
    torch._C._cuda_changeCurrentAllocator(python_allocator())
    prof = leaking_run(tmp_path, steps=5)

    assert prof.run.to_dict()["steps"] == 5
    (warning,) = warnings_in(capsys)
    assert "gives no statistics" in warning
    assert [device["peak_allocated"] for device in devices_of(prof).values()] == [None]


@EACH_ALLOCATOR
def test_a_step_can_be_captured_in_a_graph(null_gpu, tmp_path, capsys, backend):
    null_gpu()
    calls = dict(vars(torch.cuda.CUDAGraph))
    job, graph = Job(capturable=True), torch.cuda.CUDAGraph()
    with memprof.profile(tmp_path) as prof:
        job.train(2)
        with torch.cuda.graph(graph):
            job.step()
            block(100 * MIB)
        job.train(2)

    assert prof.run.to_dict()["steps"] == 5
    assert devices_of(prof)["cuda:0"]["peak_allocated"] > 100 * MIB
    assert not warnings_in(capsys)
    assert dict(vars(torch.cuda.CUDAGraph)) == calls
    assert torch.cuda.get_allocator_backend() == backend


@pytest.mark.parametrize(
    "name",
    [
        "_cuda_isHistoryEnabled",
        "_cuda_record_memory_history",
        "_cuda_memorySnapshot",
        "_cuda_getMemoryFraction",
        "_cuda_attach_out_of_memory_observer",
        "_cuda_hasPrimaryContext",
        "_cuda_getCublasWorkspaceSize",
    ],
)
def test_peaks_and_leaks_survive_the_loss_of_a_private_name(null_gpu, tmp_path, capsys, name):
    null_gpu()
    torch.cuda.init()
    vars(torch._C).pop(name, None)  # an old torch never had some
    prof = leaking_run(tmp_path)

    assert devices_of(prof)["cuda:0"]["peak_allocated"] == torch.cuda.max_memory_allocated()
    assert_leak_found(prof)
    assert not [line for line in warnings_in(capsys) if "internal error" in line]


def test_with_the_peak_calls_renamed_peaks_are_unknown_and_the_users_untouched(
    null_gpu, tmp_path, capsys, monkeypatch
):
    null_gpu()
    stats = torch._C._cuda_memoryStats
    del torch._C._cuda_memoryStats, torch._C._cuda_resetPeakMemoryStats
    for owner in (torch.cuda, torch.cuda.memory):
        monkeypatch.setattr(owner, "memory_stats_as_nested_dict", lambda device: stats(device or 0))
    block(100 * MIB)

    prof = leaking_run(tmp_path)

    assert devices_of(prof)["cuda:0"]["peak_allocated"] is None
    assert torch.cuda.max_memory_allocated() == 100 * MIB
    assert len([line for line in warnings_in(capsys) if "peaks" in line]) == 1
    assert_leak_found(prof)


@pytest.mark.parametrize("name", ["xla:0", "hpu:1"])
def test_an_unsupported_device_gets_one_warning(tmp_path, capsys, monkeypatch, name):
    monkeypatch.setattr(tensors, "device_name", lambda tensor: name)
    with memprof.profile(tmp_path) as prof:
        Job("cpu", width=16).train(3)
        Job("cpu", width=16).train(2)

    (warning,) = warnings_in(capsys)
    assert name[:3] in warning
    assert "not supported" in warning
    assert prof.run.to_dict()["steps"] == 5
    assert [device["peak_allocated"] for device in devices_of(prof).values()] == [None]
