"""Memory that only a GPU run has, or that it hides: each kind gets its name, line and phase."""

import ctypes
import pickle

import numpy as np
import pytest
import torch
from cuda_training import MIB, Job, block, devices_of, problems_of

import memprof
from memprof.common.budget import Budget
from memprof.sources import cuda
from memprof.sources.host import Host

pytestmark = pytest.mark.usefixtures("no_report")


def profiled(folder, job, after_step, steps=60):
    with memprof.profile(folder) as prof:
        for step in range(steps):
            job.step()
            after_step(step)
    return prof


def copied():
    return block(MIB).cpu()


def pinned():
    return torch.empty(MIB, dtype=torch.uint8, pin_memory=True)


def shared():
    return torch.ones(MIB, dtype=torch.uint8).share_memory_()


def from_numpy():
    return torch.from_numpy(np.ones(MIB, dtype=np.uint8))


@pytest.mark.parametrize("make", [copied, pinned, shared, from_numpy])
def test_host_tensors_that_pile_up_are_a_host_leak_with_a_holder(card, tmp_path, make):
    ctypes.CDLL(None).malloc_trim(0)  # or NumPy would reuse what other tests freed
    kept = []
    prof = profiled(tmp_path, Job(), lambda step: kept.append(make()))

    (leak,) = problems_of(prof)
    assert (leak.kind, leak.device, leak.holder) == ("host_leak", "cpu", "kept[*]")
    assert (leak.bytes_per_step, list(devices_of(prof))) == (MIB, ["cuda:0"])
    if make is copied or (make is pinned and "host_segments" in torch.cuda.memory._snapshot()):
        assert leak.sites[0].function == make.__name__


def test_host_tensors_kept_now_and_then_have_their_period(card, tmp_path):
    kept = []
    prof = profiled(tmp_path, Job(), lambda step: step % 10 or kept.append(copied()), steps=120)

    assert [(f.kind, f.period) for f in problems_of(prof)] == [("host_leak", 10)]


@pytest.mark.parametrize("make", [copied, pinned])
def test_host_tensors_that_are_few_or_dropped_each_epoch_are_no_problem(card, tmp_path, make):
    losses, outputs = [], []

    def keep(step):
        losses.append(block(2048).cpu())
        outputs.append(make())
        if step % 25 == 24:
            outputs.clear()

    assert problems_of(profiled(tmp_path, Job(), keep, steps=110)) == []


@pytest.mark.parametrize("make", [pinned, shared])
def test_pinned_and_shared_memory_count_as_the_processs_own(card, make):
    host = Host()
    before = host.private_rss(), host.shared_rss()
    kept = [make() for _ in range(200)]

    assert host.private_rss() - before[0] > 0.5 * len(kept) * MIB
    assert host.shared_rss() - before[1] > 0.5 * len(kept) * MIB


@pytest.mark.parametrize("copies", [True, False])
def test_a_leak_in_a_backward_hook_is_in_backward(card, tmp_path, copies):
    job, kept = Job(), []

    def keep(module, inputs, outputs):
        kept.append(outputs[0].clone() if copies else outputs[0])

    job.model[1].register_full_backward_hook(keep)
    (leak,) = problems_of(profiled(tmp_path, job, lambda step: None))

    assert (leak.kind, leak.phase) == ("leak", "backward")
    assert ("kept.append" if copies else ".backward()") in leak.sites[0].code


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)])
@pytest.mark.parametrize("can_ask", [True, False])
def test_cublas_workspaces_are_named_and_a_tensor_of_their_size_is_not(
    null_gpu, tmp_path, monkeypatch, capability, can_ask
):
    null_gpu(capability=capability)
    size = 32 * MIB if capability == (9, 0) else 8320 * 1024
    if not can_ask:
        monkeypatch.setattr("memprof.sources.torch_private.cublas_workspace_sizes", tuple)
    job, _lookalike = Job(), block(size)
    job.optimizer = torch.optim.SGD(job.model.parameters())
    prof = profiled(tmp_path, job, lambda step: None, steps=4)

    device = devices_of(prof)["cuda:0"]
    # Forward's and backward's. Some versions of torch give cuBLASLt one of its own.
    assert device["workspaces"] - 2 * size in (0, MIB)
    assert device["composition"]["other"] >= 2 * size
    assert "cuBLAS keeps" in str(prof.run)


def test_a_new_stream_for_each_step_piles_up_workspaces(card, tmp_path):
    job = Job()
    with memprof.profile(tmp_path) as prof:
        for _ in range(26):
            with torch.cuda.stream(torch.cuda.Stream()):
                job.step()
            torch.cuda.synchronize()

    (leak,) = problems_of(prof)
    assert (leak.holder, leak.cause) == ("cuBLAS workspaces", "workspace")
    assert "reuse them" in leak.fix


def test_a_block_that_waits_for_another_stream_is_not_live(card):
    devices = cuda.CudaDevices(Budget())
    (source,) = devices.new_sources()
    before = source.read().requested
    block(64 * MIB).record_stream(torch.cuda.Stream())
    waiting = torch.cuda.memory_stats()["requested_bytes.all.current"] - before
    after = source.read().requested
    devices.close()

    assert (waiting, after) == (64 * MIB, before)


def test_many_traced_blocks_are_sampled_and_never_snapshotted(card, tmp_path, monkeypatch):
    if not hasattr(torch.cuda.memory, "_allocation_traceback"):
        pytest.skip("this torch gives stacks only in a snapshot")
    monkeypatch.setattr(cuda, "MOST_BLOCKS_WITH_STACKS", 500)
    monkeypatch.setattr(cuda, "DEPTH_AT_A_PEAK", 1)
    real, with_stacks, kept = torch._C._cuda_memorySnapshot, [0], []

    def snapshot(*args):
        taken = real(*args)
        blocks = (block for segment in taken["segments"] for block in segment["blocks"])
        with_stacks.append(sum(bool(block["frames"]) for block in blocks))
        return taken

    monkeypatch.setattr(torch._C, "_cuda_memorySnapshot", snapshot)
    with pytest.raises(torch.cuda.OutOfMemoryError), memprof.profile(tmp_path) as prof:
        job = Job()
        for _ in range(30):
            job.step()
            kept.extend(block(512) for _ in range(400))
        block(1 << 46)

    (leak,) = [finding for finding in prof.run.findings if finding.kind == "leak"]
    assert (leak.holder, leak.sites[0].function) == ("kept[*]", "block")
    assert max(with_stacks) <= 500
    assert prof.run.to_dict()["notices"] == ["No snapshot was saved: the GPU held too many blocks."]


@pytest.mark.parametrize("history", ["none", "ours", "users", "users without stacks"])
def test_the_snapshots_oom_entry_has_the_failing_line(card, tmp_path, history):
    if history.startswith("users"):
        context = None if "without" in history else "all"
        torch.cuda.memory._record_memory_history(context=context, stacks="python", max_entries=999)
    job = Job()
    with pytest.raises(torch.cuda.OutOfMemoryError), memprof.profile(tmp_path):
        job.train(4)
        # memprof traces a batch that is much larger than the others.
        job.model(job.batch(1).expand(2**36, -1)) if history == "ours" else block(1 << 46)

    (file,) = tmp_path.glob("*.pickle")
    trace = pickle.loads(file.read_bytes())["device_traces"][0]
    (entry,) = [entry for entry in trace if entry["action"] == "oom"]
    assert entry["frames"][0]["name"] == ("forward" if history == "ours" else "block")
    assert (len(trace) > 1) == history.startswith("users")


def test_cupys_error_is_the_devices(card, tmp_path):
    class OutOfMemoryError(MemoryError):
        """As cupy.cuda.memory defines it."""

    with pytest.raises(MemoryError), memprof.profile(tmp_path) as prof:
        Job().train(1)
        raise OutOfMemoryError(
            "Out of memory allocating 800,000,000,000 bytes (allocated so far: 1,024 bytes)."
        )

    (oom,) = problems_of(prof)
    assert (oom.device, oom.cause, oom.bytes) == ("cuda:0", "capacity", 800_000_000_000)
    assert "inside CuPy" in oom.summary
