"""Predictions against real Trainer runs, as memprof itself measures them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from old_libraries import skip_unless_trainer_can_use_deepspeed
from predictions import llama, predict, write_config

pytest.importorskip("transformers")
pytest.importorskip("peft")
pytestmark = pytest.mark.slow

JOB = Path(__file__).with_name("measured_job.py")
PHASES = ("forward", "backward", "optimizer_init", "optimizer_step", "eval")
GPT2 = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}
SMALL = {
    "llama": llama(),
    "gpt2": GPT2 | {"n_embd": 256, "n_layer": 4, "n_head": 4, "vocab_size": 4000},
}
SMALL_SIZES = {"batch_size": 4, "eval_batch_size": 8, "seq_len": 128}
ONE_PROCESS = {
    "llama": {"model": "llama"},
    "gpt2": {"model": "gpt2", "optimizer": "adamw_torch", "attention": "eager"},
    "checkpointing": {"model": "llama", "checkpointing": True, "grad_accum": 2},
    "lora": {"model": "llama", "lora": 8},
    "mixed": {"model": "llama", "precision": "bf16-mixed"},
    "half": {"model": "llama", "precision": "bf16-true"},
}
TWO_RANKS = {name: {"model": "llama", "gpus": 2, "strategy": name} for name in ("fsdp", "zero3")}
REAL_SIZE = {"gpt2": GPT2, "llama": llama(2048, 18, 32000)}
ON_A_GPU = {
    f"{model}-{name}": {"model": model, **options}
    for model in REAL_SIZE
    for name, options in {
        "fp32": {},
        "mixed": {"precision": "bf16-mixed"},
        "half": {"precision": "bf16-true"},
        "checkpointing": {"precision": "bf16-mixed", "checkpointing": True},
        "lora": {"precision": "bf16-true", "lora": 16},
    }.items()
}


def complete(cases, configs, folder, **sizes):
    return {
        name: {
            "optimizer": "adamw_torch_fused",  # Trainer's default depends on its version
            **sizes,
            **case,
            "model": str(write_config(folder / case["model"], **configs[case["model"]])),
        }
        for name, case in cases.items()
    }


def measure(cases, folder, variables=None):
    if any("strategy" in case for case in cases.values()):
        import ranks

        finished = ranks.run_ranks([JOB, json.dumps(cases)], folder)[0]
    else:
        command = [sys.executable, JOB, json.dumps(cases)]
        env = {**os.environ, **(variables or {})}
        finished = subprocess.run(command, cwd=folder, capture_output=True, text=True, env=env)
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout.splitlines()[-1])


def peaks(figures, key="peak_allocated"):
    return {phase: figures["phases"][phase][key] for phase in PHASES}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")

    cases = complete(ONE_PROCESS | TWO_RANKS, SMALL, folder, **SMALL_SIZES)
    return folder, cases, predict(cases, as_cuda=False)


@pytest.fixture(scope="module")
def measured(small):
    folder, cases, _ = small
    cases = {name: cases[name] for name in ONE_PROCESS}
    return measure(cases, folder, {"CUDA_VISIBLE_DEVICES": ""})


@pytest.mark.parametrize("name", ONE_PROCESS)
def test_phase_peaks_are_within_5_percent_of_a_real_run(small, measured, name):
    assert peaks(small[2][name]) == pytest.approx(peaks(measured[name]), rel=0.05)


@pytest.mark.parametrize("name", TWO_RANKS)
def test_phase_peaks_are_within_5_percent_of_two_real_ranks(small, name):
    folder, cases, predicted = small
    expected = peaks(predicted[name])
    if name == "zero3":
        skip_unless_trainer_can_use_deepspeed()
    real = measure({name: cases[name]}, folder)[name]
    assert expected == pytest.approx(peaks(real), rel=0.05)


@pytest.fixture(scope="module")
def on_a_gpu(cuda_variables, tmp_path_factory):
    """Measured and predicted, by name."""
    import torch

    gpu, folder = "A100-80GB", tmp_path_factory.mktemp("gpu")
    if not cuda_variables:
        card = torch.cuda.get_device_properties(0)
        if card.major < 8 or card.total_memory < 30 * 2**30:
            pytest.skip("needs bf16 and 32 GB")
        gpu = "H100" if card.major >= 9 else gpu
    cases = complete(ON_A_GPU, REAL_SIZE, folder, batch_size=2, eval_batch_size=2, seq_len=1024)
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    one_card = {"CUDA_VISIBLE_DEVICES": first, "MEMPROF_NULL_GPUS": "1"}
    real = measure(cases, folder, {**cuda_variables, **one_card})
    return real, predict({name: {**case, "gpu": gpu} for name, case in cases.items()})


@pytest.mark.parametrize("name", ON_A_GPU)
def test_peaks_are_within_5_percent_of_a_gpu(on_a_gpu, name):
    real, predicted = (side[name] for side in on_a_gpu)
    assert peaks(predicted) == pytest.approx(peaks(real), rel=0.05)
    assert predicted["peak_reserved"] == pytest.approx(real["peak_reserved"], rel=0.10)
