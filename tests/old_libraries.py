"""Lets scripts written for today's libraries run on the oldest supported ones."""

import functools
import importlib.metadata
import sys

from packaging.version import Version


def is_older(package, version):
    return Version(importlib.metadata.version(package)).release < Version(version).release


def eval_strategy_name():
    return "evaluation_strategy" if is_older("transformers", "4.41") else "eval_strategy"


def accept_eval_strategy():
    if "transformers" not in sys.modules or eval_strategy_name() == "eval_strategy":
        return
    from transformers import TrainingArguments

    original = TrainingArguments.__init__

    @functools.wraps(original)
    def __init__(self, *args, **options):
        if "eval_strategy" in options:
            options["evaluation_strategy"] = options.pop("eval_strategy")
        original(self, *args, **options)

    TrainingArguments.__init__ = __init__


def skip_unless_trainer_can_use_deepspeed():
    import pytest

    if is_older("accelerate", "1.0"):
        pytest.skip("this accelerate does not start DeepSpeed on a CPU")
