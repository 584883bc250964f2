"""Only the program's own threads may wait for the allocator, and only one counts garbage."""

import gc
import json
import threading

import pytest
import torch
from cuda_training import EACH_ALLOCATOR, MIB, Job, block, devices_of, python_allocator
from heartbeats import wait_for_heartbeat

import memprof
from memprof.recording.schema import DriverSample
from memprof.runtime import profiler

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture(autouse=True)
def quick_heartbeat(monkeypatch):
    monkeypatch.setattr("memprof.capture.core.monitor.BEAT_SECONDS", 0.05)
    monkeypatch.setattr("memprof.capture.core.monitor.DRIVER_SECONDS", 0)


def collect_on_another_thread():
    thread = threading.Thread(target=gc.collect)
    thread.start()
    thread.join()


@pytest.mark.skipif(not hasattr(torch.cuda, "MemPool"), reason="needs a later torch")
def test_an_allocator_that_calls_python_with_its_lock_held_goes_on(null_gpu, tmp_path):
    def while_locked():
        wait_for_heartbeat()
        collect_on_another_thread()
        gc.collect()

    null_gpu()
    with memprof.profile(tmp_path) as prof:
        job = Job()
        pool = torch.cuda.MemPool(python_allocator(while_locked))
        with torch.cuda.use_mem_pool(pool):
            kept = [block(12 * MIB)]  # in set-up
        job.train(2)
        with torch.cuda.use_mem_pool(pool):
            kept.append(block(12 * MIB))
        job.train(1)

    assert prof.run.to_dict()["steps"] == 3
    assert devices_of(prof)["cuda:0"]["peak_allocated"] > 24 * MIB


@EACH_ALLOCATOR
@pytest.mark.parametrize("stopped_by_heartbeat", [False, True])
def test_no_other_thread_calls_the_allocator(null_gpu, tmp_path, backend, stopped_by_heartbeat):
    null_gpu()
    callers = set()

    def noting(real):
        return lambda *args: callers.add(threading.current_thread().name) or real(*args)

    calls = ("memoryStats", "resetPeakMemoryStats", "memorySnapshot", "record_memory_history")
    for name in (f"_cuda_{call}" for call in calls):
        setattr(torch._C, name, noting(getattr(torch._C, name)))
    torch.backends.cudnn.benchmark = True  # which keeps history on
    active, stopped = profiler.acquire(tmp_path), threading.Event()
    job = Job()
    wait_for_heartbeat()
    job.train(4)
    wait_for_heartbeat()
    collect_on_another_thread()
    if stopped_by_heartbeat:  # as when train() raises under a callback that was added late
        active.monitor.on_beat = lambda: (active.release(), stopped.set())
        assert stopped.wait(600)
        gc.collect()
    else:
        active.release()

    assert {name for name in callers if not name.startswith("Dummy")} == {"MainThread"}
    report = memprof.load(tmp_path).to_dict()
    assert (report["status"], report["steps"], report["notices"]) == ("finished", 4, [])
    assert backend != "native" or not torch._C._cuda_isHistoryEnabled()


def test_the_heartbeat_shows_a_model_that_is_being_loaded(card, tmp_path):
    before = torch.cuda.memory_allocated()
    with memprof.profile(tmp_path):
        model = torch.nn.Linear(1024, 1024, bias=False).cuda()
        wait_for_heartbeat()
        heartbeat = json.loads(profiler._active.path.read_text().splitlines()[1])

    assert (heartbeat["phase"], heartbeat["allocated"]) == ("setup", before + model.weight.nbytes)


def test_the_drivers_figure_is_never_paired_with_an_older_reserve(null_gpu, tmp_path):
    cuda, kept = null_gpu(), []
    with memprof.profile(tmp_path) as prof:
        job = Job()
        for _ in range(3):
            job.train(1)
            wait_for_heartbeat()
            job.train(1)
            wait_for_heartbeat()
            kept.append(block(100 * MIB))  # which the heartbeat sees only through NVML
            wait_for_heartbeat()

    samples = prof.run._analysis.recordings[0].all(DriverSample)
    assert len(samples) >= 3
    assert {sample.own - sample.reserved for sample in samples} == {cuda.context}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.null_gpu)])
def test_what_is_freed_while_another_thread_collects_is_no_garbage(tmp_path, device):
    activations = []

    class Garbage:
        def __del__(self):
            activations.clear()  # as backward does, on a thread that needs no GIL

    job = Job(device, width=16)
    gc.disable()
    try:
        with memprof.profile(tmp_path) as prof:
            for _ in range(12):
                job.step()
                activations.append(block(50 * MIB, device))
                cycle = [Garbage()]
                cycle.append(cycle)
                del cycle
                thread = threading.Thread(target=gc.collect, args=(0,))
                thread.start()
                thread.join()
                assert not activations
    finally:
        gc.enable()

    assert prof.run.findings == []
