"""`cudnn.benchmark` tries huge workspaces for each new shape. They are no need of the program's."""

import random

import pytest
import torch
from cuda_training import MIB, block, devices_of, problems_of
from torch import nn

import memprof
from memprof.api.run import read_run
from memprof.sources.cuda_counter import CudaCounter

pytestmark = pytest.mark.usefixtures("no_report")


def run(folder, benchmark=True, sizes=None, on_step=lambda step: None):
    """40 steps and an evaluation. `sizes` are the batches, by step, that are not of 16."""
    torch.backends.cudnn.benchmark = benchmark
    torch.cuda.empty_cache()
    model = nn.Sequential(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.Conv2d(16, 8, 3)).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    with memprof.profile(folder) as prof:
        for step in range(1, 41):
            size = (sizes or {}).get(step, 16)
            loss = model(torch.ones(size, 8, 128, 128, device="cuda")).square().mean()
            on_step(step)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            model.eval()(torch.ones(14, 8, 128, 128, device="cuda"))
    return prof


def phase_peaks(prof):
    return {name: p["peak_allocated"] for name, p in devices_of(prof)["cuda:0"]["phases"].items()}


def test_a_last_short_batch_and_an_evaluation_are_no_spikes(card, tmp_path):
    assert problems_of(run(tmp_path, sizes={20: 11})) == []
    assert not torch._C._cuda_isHistoryEnabled()


@pytest.mark.parametrize("settings", ["", "expandable_segments:True"])
def test_the_peaks_are_those_without_it(null_gpu, tmp_path, settings):
    null_gpu()
    torch.cuda.memory._set_allocator_settings(settings)
    tuned = run(tmp_path / "tuned", sizes={20: 11})
    torchs_own = torch.cuda.max_memory_allocated()
    plain = run(tmp_path / "plain", benchmark=False, sizes={20: 11})

    assert phase_peaks(tuned) == pytest.approx(phase_peaks(plain), abs=3 * MIB)
    assert torchs_own > 10 * devices_of(tuned)["cuda:0"]["peak_reserved"]
    assert "left out of the peaks" in " ".join(str(tuned.run).split())


def test_a_large_batch_is_still_a_spike(card, tmp_path):
    (spike,) = problems_of(run(tmp_path, sizes={20: 100}))

    assert (spike.kind, spike.cause, spike.step) == ("batch_spike", "large_batch", 20)
    assert card.is_real or spike.bytes < 1000 * MIB


@pytest.mark.parametrize("empties_cache", [False, True])
def test_the_users_own_temporary_counts_beside_a_trial(null_gpu, tmp_path, empties_cache):
    def on_step(step):
        if step == 20:
            block(700 * MIB)
            torch.cuda.empty_cache() if empties_cache else None

    null_gpu()
    (spike,) = problems_of(run(tmp_path, sizes={20: 11}, on_step=on_step))

    assert (spike.kind, spike.step) == ("batch_spike", 20)
    assert spike.bytes == pytest.approx(700 * MIB, rel=0.1)


def test_under_the_users_own_history_the_peaks_are_the_same(card, tmp_path):
    alone = run(tmp_path / "alone", sizes={20: 11})
    torch.cuda.memory._record_memory_history(max_entries=100, stacks="python")
    prof = run(tmp_path / "beside", sizes={20: 10})

    assert problems_of(prof) == []
    assert phase_peaks(prof)["backward"] == pytest.approx(phase_peaks(alone)["backward"], rel=0.1)
    assert torch._C._cuda_isHistoryEnabled()


def test_without_the_c_counter_those_peaks_are_unknown_and_no_alarm(card, tmp_path, monkeypatch):
    monkeypatch.setattr(CudaCounter, "start", lambda: None)
    prof = run(tmp_path, sizes={20: 9})

    assert problems_of(prof) == []
    assert phase_peaks(prof)["backward"] < 1000 * MIB


def test_a_trial_in_a_steady_step_is_left_out_with_no_history(null_gpu, tmp_path):
    null_gpu()
    had_history = []
    prof = run(
        tmp_path,
        sizes={37: 11},
        on_step=lambda step: had_history.append(torch._C._cuda_isHistoryEnabled()),
    )

    assert not had_history[36] and problems_of(prof) == []
    assert 10 * devices_of(prof)["cuda:0"]["peak_reserved"] < torch.cuda.max_memory_allocated()


def test_trials_that_do_not_fit_are_no_fragmentation(null_gpu, tmp_path):
    null_gpu()
    torch.cuda.set_per_process_memory_fraction(0.01)
    prof = run(tmp_path, sizes={10: 15, 20: 14, 30: 13, 35: 12})

    assert torch.cuda.memory_stats()["num_alloc_retries"] > 4
    assert prof.run.findings == []


@pytest.mark.parametrize("settings", ["", "expandable_segments:True"])
@pytest.mark.parametrize("seed", range(4))
def test_every_steps_peak_is_as_without_it_at_any_size(null_gpu, tmp_path, seed, settings):
    def peaks(benchmark):
        choose = random.Random(seed)
        width, side = choose.choice([2, 8, 32]), choose.choice([8, 16, 32, 128])
        torch.backends.cudnn.benchmark = benchmark
        torch.cuda.empty_cache()
        layers = [nn.Conv2d(width, width, choose.choice([1, 3]), bias=n == 1) for n in range(3)]
        model = nn.Sequential(*layers).cuda()
        optimizer = torch.optim.SGD(model.parameters())
        with memprof.profile(tmp_path / str(benchmark)) as prof:
            for _ in range(60):
                size = choose.randrange(1, 16) if choose.random() < 0.2 else 16
                model(torch.ones(size, width, side, side, device="cuda")).mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        assert problems_of(prof) == []
        (recording,) = read_run(tmp_path / str(benchmark)).recordings
        return list(recording.devices[0].per_step("peak_allocated"))

    null_gpu()
    torch.cuda.memory._set_allocator_settings(settings)
    assert peaks(True) == pytest.approx(peaks(False), rel=0.1)
