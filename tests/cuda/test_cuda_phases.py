import copy
import gc
import threading

import pytest
import torch
from cuda_training import MIB, Job, block, devices_of, warnings_in
from standin.cuda import HOST

import memprof

pytestmark = pytest.mark.usefixtures("no_report")


def peaks_by_torch(job):
    """Three steps and an evaluation, with torch's own peak read around each phase."""
    peaks = {}

    def note(phase):
        now = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        peaks[phase] = tuple(map(max, now, peaks.get(phase, now)))
        torch.cuda.reset_peak_memory_stats()

    for step in range(3):
        batch = job.batch()
        torch.cuda.reset_peak_memory_stats()
        loss = job.model(batch).square().mean()
        note("forward")
        loss.backward()
        note("backward")
        job.optimizer.step()
        note("optimizer_step" if step else "optimizer_init")
        job.optimizer.zero_grad()
        del loss
    batch = job.batch(2048)
    torch.cuda.reset_peak_memory_stats()
    with torch.no_grad():
        job.model.eval()(batch)
    note("eval")
    return peaks


def test_phase_peaks_are_torchs_own(card, tmp_path, capsys):
    plain = peaks_by_torch(Job(card.device))
    gc.collect()
    torch.cuda.empty_cache()
    with memprof.profile(tmp_path) as prof:
        profiled = peaks_by_torch(Job(card.device))

    (device,) = devices_of(prof).values()
    assert device["device"] == "cuda:0"
    assert device["capacity"] == torch.cuda.get_device_properties(0).total_memory
    for phase, (allocated, reserved) in profiled.items():
        recorded = device["phases"][phase]
        assert recorded["peak_allocated"] == pytest.approx(allocated, abs=1024), phase
        assert recorded["peak_reserved"] == reserved, phase
        assert allocated == pytest.approx(plain[phase][0], rel=0.01), phase
    assert not warnings_in(capsys)


def test_what_fills_memory_is_counted_on_the_gpu(card, tmp_path):
    with memprof.profile(tmp_path) as prof:
        job = Job(card.device)
        job.train(3)

    weights = sum(weight.nbytes for weight in job.model.parameters())
    composition = devices_of(prof)["cuda:0"]["composition"]
    assert composition["parameters"] == weights
    assert composition["optimizer_state"] == pytest.approx(2 * weights, abs=1024)


def test_backward_is_booked_although_it_runs_on_another_thread(card, tmp_path):
    job, threads = Job(card.device), set()

    def hook(gradient):
        threads.add(threading.get_ident())
        block(200 * MIB, card.device)

    job.model[0].weight.register_hook(hook)
    before = torch.cuda.memory_allocated()
    with memprof.profile(tmp_path) as prof:
        job.train(3)

    phases = devices_of(prof)["cuda:0"]["phases"]
    high = {name for name, phase in phases.items() if phase["peak_allocated"] > before + 200 * MIB}
    assert high == {"backward"}
    assert len(threads) == 1
    assert threading.get_ident() not in threads


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_on_that_thread_is_no_new_pass(card, tmp_path, reentrant):
    from torch.utils.checkpoint import checkpoint

    job = Job(card.device)
    with memprof.profile(tmp_path) as prof:
        for _ in range(4):
            hidden = job.model(job.batch())
            checkpoint(job.model, hidden, use_reentrant=reentrant).sum().backward()
            job.optimizer.step()

    assert prof.run.to_dict()["steps"] == 4
    assert "eval" not in devices_of(prof)["cuda:0"]["phases"]


def test_a_peak_from_before_the_profiler_is_not_the_runs(card, tmp_path):
    block(300 * MIB, card.device)
    with memprof.profile(tmp_path) as prof:
        Job(card.device).train(2)

    assert devices_of(prof)["cuda:0"]["peak_allocated"] < 300 * MIB
    assert torch.cuda.max_memory_allocated() >= 300 * MIB


def test_cuda_is_left_uninitialized_and_loading_counts_as_setup(standin, tmp_path):
    cuda = standin()
    with memprof.profile(tmp_path) as prof:
        assert not cuda.is_initialized()
        block(50 * MIB)
        Job().train(2)

    assert devices_of(prof)["cuda:0"]["phases"]["setup"]["peak_allocated"] == 50 * MIB


@pytest.mark.parametrize("backend", ["native", "cudaMallocAsync"])
def test_only_the_device_in_use_is_recorded_or_touched(standin, tmp_path, backend):
    cuda = standin(devices=4, backend=backend)
    with cuda.device(2):
        job = Job()
        with memprof.profile(tmp_path) as prof:
            job.train(3)

    assert list(devices_of(prof)) == ["cuda:2"]
    assert [device.has_context for device in cuda.devices] == [False, False, True, False]


def test_a_device_that_is_first_used_late_is_found_with_its_peak(standin, tmp_path, monkeypatch):
    monkeypatch.setattr("memprof.capture.recorder.DEVICE_SEARCH_SECONDS", 0)
    cuda = standin(devices=2)
    with memprof.profile(tmp_path) as prof:
        job = Job()
        job.train(5)
        with cuda.device(1):
            block(40 * MIB)
        job.train(3)

    devices = devices_of(prof)
    assert devices["cuda:1"]["peak_allocated"] == 40 * MIB
    assert devices["cuda:0"]["peak_allocated"] < 40 * MIB


def test_a_model_on_the_cpu_is_measured_there_on_a_machine_with_a_gpu(standin, tmp_path):
    cuda = standin()
    with cuda.device(HOST), memprof.profile(tmp_path) as prof:
        Job().train(3)

    assert list(devices_of(prof)) == ["cpu"]
    assert not cuda.is_initialized()


def test_a_cpu_copy_of_the_model_does_not_displace_the_gpu(standin, tmp_path):
    cuda = standin()
    with memprof.profile(tmp_path) as prof:
        job = Job()
        job.train(3)
        with cuda.device(HOST), torch.no_grad():
            copy.deepcopy(job.model)(job.batch())
        job.train(3)

    assert list(devices_of(prof)) == ["cuda:0"]


def test_the_capacity_is_the_share_that_the_process_may_use(standin, tmp_path):
    if not hasattr(torch.cuda, "get_per_process_memory_fraction"):
        pytest.skip("this torch cannot say what share was set")
    cuda = standin()
    with memprof.profile(tmp_path) as prof:
        torch.cuda.set_per_process_memory_fraction(0.25)
        Job().train(2)

    assert devices_of(prof)["cuda:0"]["capacity"] == cuda.devices[0].total_memory // 4
