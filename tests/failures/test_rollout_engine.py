"""A trainer that shares its card with an engine. The engine is a stand-in with vLLM's layout."""

import dataclasses
import subprocess
import sys
import types

import pytest
import torch
from torch import nn

import memprof
from memprof.capture.failures.engine import engine_share
from memprof.common.units import GIB, MIB
from memprof.oom.message import parse_message
from memprof.recording.schema import EngineShare

pytestmark = pytest.mark.usefixtures("no_report")


class GPUModelRunner:
    def __init__(self, device):
        self.model = nn.Linear(2048, 2048, bias=False, device=device)
        pool = torch.empty(64 * MIB, dtype=torch.uint8, device=device)
        self.kv_caches = list(pool.chunk(4))
        self.cache_config = types.SimpleNamespace(gpu_memory_utilization=0.6)


@pytest.fixture
def vllm(monkeypatch):
    module = types.ModuleType("vllm.v1.worker.gpu_model_runner")
    module.GPUModelRunner = GPUModelRunner
    monkeypatch.setitem(sys.modules, module.__name__, module)


def oom_of(prof):
    (finding,) = [finding for finding in prof.run.findings if finding.kind == "oom"]
    return finding, dict(finding._details)


def test_cuda_engines_share_is_shown_and_advised_on(card, vllm, tmp_path):
    runner, model = GPUModelRunner("cuda"), nn.Linear(8, 2048, device="cuda")
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 8 * MIB) / total)
    try:
        with pytest.raises(torch.cuda.OutOfMemoryError), memprof.profile(tmp_path) as prof:
            [model(torch.ones(1536, 8, device="cuda")) for _ in range(100)]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    finding, details = oom_of(prof)
    assert details["engine"].startswith("vLLM holds 80.0 MiB") and runner.kv_caches
    assert details["engine"].endswith("weights 16.0 MiB, key-value cache 64.0 MiB.")
    assert details["job"] == "RL, with a rollout engine on the same GPU (vLLM)"
    assert "Let the engine sleep" in finding.fix and "now 0.6" in finding.fix


def test_an_engine_on_another_device_has_no_share(vllm):
    runner, message = GPUModelRunner("cpu"), parse_message("CUDA out of memory.")
    assert engine_share("cpu", message) == EngineShare("vLLM", 80 * MIB, 64 * MIB, 0.6)
    assert engine_share("cuda:1", message) is None and runner.kv_caches


@pytest.mark.skipif(sys.platform != "linux", reason="sets a process's title")
def test_an_engine_in_its_own_process_is_known_by_its_title():
    with subprocess.Popen(
        ["sglang::scheduler"], executable="cat", stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdin.write(b"\n")
        child.stdin.flush()
        child.stdout.readline()  # it is running
        message = parse_message("CUDA out of memory.")
        message = dataclasses.replace(message, other_processes=((child.pid, 30 * GIB),))
        share = engine_share("cuda:0", message)
    assert share == EngineShare("SGLang", 30 * GIB, is_apart=True)


def test_a_refusal_in_a_live_run_gets_a_logs_advice(tmp_path):
    text = "It is larger than the maximum number of tokens that can be stored in KV cache (3664)."
    with pytest.raises(ValueError, match="KV cache"), memprof.profile(tmp_path) as prof:
        raise ValueError(text)
    finding, _ = oom_of(prof)
    assert finding.cause == "capacity"
    assert finding.fix.startswith("Lower the context length (`--max-model-len`) to 3664 or less.")


def test_a_live_runs_command_line_is_read_as_a_logs_is(tmp_path, monkeypatch):
    class Blowup(nn.Linear):
        def forward(self, x):
            return super().forward(x).mean().expand(2**46).contiguous()

    monkeypatch.setattr(sys, "argv", ["train.py", "--gradient_checkpointing", "--lora_r", "8"])
    with pytest.raises(RuntimeError), memprof.profile(tmp_path) as prof:
        Blowup(2, 2)(torch.ones(2))
    finding, details = oom_of(prof)
    assert details["already on"] == "activation checkpointing, LoRA"
    assert "checkpointing" not in finding.fix
