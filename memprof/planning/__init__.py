"""Predicts a run's GPU memory from a dry run on fake tensors.

Only `dry/` imports torch, and only in a worker process.
"""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from memprof.planning.result import Plan

Path = str | os.PathLike[str]


def plan(
    model: Path | None = None,
    gpu: str | int | None = None,
    *,
    script: Path | Sequence[Path] | None = None,
    gpus: int | None = None,
    batch_size: int | None = None,
    seq_len: int | None = None,
    eval_batch_size: int | None = None,
    grad_accum: int | None = None,
    precision: str | None = None,
    optimizer: str | None = None,
    checkpointing: bool = False,
    lora: int | None = None,
    quantize: str | None = None,
    attention: str | None = None,
    strategy: str | None = None,
    offload: bool = False,
    host_memory: str | int | None = None,
    deepspeed: Path | None = None,
    trust_remote_code: bool = False,
) -> "Plan":
    """Predict whether a training run fits a GPU, and what to change, without a GPU.

    `model` is a hub name, a folder or a config.json; no weights are loaded. `script` is a file,
    or a list of a file and its arguments. The rest are the options of `memprof plan`, with
    Trainer's defaults. Bad input raises ValueError.
    """
    arguments = dict(locals())
    from memprof.planning.options import read_request
    from memprof.planning.result import Plan
    from memprof.planning.runner import solve
    from memprof.planning.settings import SETTING_NAMES
    from memprof.report.plan_progress import progress

    words = [script] if isinstance(script, (str, os.PathLike)) else script or []
    options = {name: arguments[name] for name in SETTING_NAMES}
    request = read_request(model, [*map(str, words)], gpu, host_memory, trust_remote_code, options)
    with progress(quiet=bool(words)) as status:
        return Plan(solve(request, status.update))
