"""Cards, options and DeepSpeed configs, as people type them. Nothing here starts a dry run."""

import importlib.util
import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import memprof
from memprof.common.errors import InputError
from memprof.common.units import GIB
from memprof.planning.cards import find_card
from memprof.planning.options import read_request


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("A100-80GB", "A100-80GB"),
        ("a100 40g", "A100-40GB"),
        ("NVIDIA A100-SXM4-80GB", "A100-80GB"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("Tesla V100-SXM2-32GB", "V100-32GB"),
        ("NVIDIA GeForce RTX 4090", "RTX4090"),
        ("4090", "RTX4090"),
        ("a10g", "A10G"),
    ],
)
def test_card_names(typed, name):
    assert find_card(typed).name == name


@pytest.mark.parametrize("typed", ["24GB", "24 GiB", "24g", 24 * GIB])
def test_card_sizes(typed):
    assert find_card(typed).capacity == 24 * GIB


@given(st.text("AHVgbi0124 -._", max_size=12))
def test_any_text_is_a_card_or_bad_input(text):
    try:
        assert find_card(text).capacity > 0
    except InputError as error:
        assert "\n" not in str(error)


@pytest.mark.parametrize(
    ("options", "next_step"),
    [
        ({"gpu": None}, "--gpu"),
        ({"gpu": "A100"}, "A100-40GB or A100-80GB"),
        ({"gpu": "H1000"}, "H100"),
        ({"gpu": "24"}, "24GB"),
        ({"precision": "bf16"}, "bf16-mixed"),
        ({"gpu": "V100-32GB", "precision": "bf16-true"}, "fp16-true"),
        ({"gpu": "T4", "attention": "flash"}, "--attention sdpa"),
        ({"quantize": "4bit"}, "--lora"),
        ({"offload": True, "gpus": 2}, "--strategy"),
        ({"optimizer": "magic"}, "adamw_torch"),
        ({"batch_size": 0}, "from 1"),
        ({"host_memory": "lots"}, "24GB"),
        ({"deepspeed": "absent.json"}, "cannot read"),
        ({"script": "train.py"}, "either"),
        ({"model": None, "script": "absent.py"}, "no such file"),
        ({"model": None, "script": __file__, "batch_size": 2}, "--batch-size cannot"),
    ],
)
def test_bad_options_name_the_next_step(options, next_step):
    with pytest.raises(InputError, match=next_step):
        memprof.plan(**{"model": "unread", "gpu": "24GB", **options})


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "peft" else name)
    with pytest.raises(InputError, match="pip install peft"):
        memprof.plan("unread", gpu="24GB", lora=8)


def test_a_deepspeed_config_decides_what_it_does_not_leave_to_auto(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name)
    path = tmp_path / "ds.json"
    zero = {"stage": 3, "offload_param": {"device": "cpu"}}
    config = {"train_batch_size": 64, "bf16": {"enabled": "auto"}, "zero_optimization": zero}
    path.write_text(json.dumps(config))
    options = {"deepspeed": path, "gpus": 4, "batch_size": 2, "precision": "bf16-mixed"}
    s = read_request("unread", [], "24GB", None, False, options).settings
    assert (s.strategy, s.offload, s.grad_accum, s.precision) == ("zero3", True, 8, "bf16-mixed")
    with pytest.raises(InputError, match="--strategy contradicts"):
        read_request("unread", [], "24GB", None, False, options | {"strategy": "fsdp"})


def test_the_callers_process_never_imports_torch():
    modules = "memprof.api.plan, memprof.planning.runner, memprof.report.plan_terminal"
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
