"""Logs written for these tests in the formats of real tools. Their answers are model-labelled."""

import io
from pathlib import Path

from memprof.explain.reader import explain_stream

CASES = Path(__file__).parent.parent / "cases"
LIB = "/env/lib/python3.11/site-packages"
MIB, GIB = 2**20, 2**30


def explain(log, model=None):
    data = log.encode() if isinstance(log, str) else log
    return explain_stream(io.BytesIO(data), "log", model)


def answer(log):
    return {key: value for key, value in explain(log).to_dict().items() if key != "findings"}


def oom(request="1.50 GiB", gpu=0, free="310.00 MiB", allocated="22.50 GiB", unused="200.00 MiB"):
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {request}. GPU {gpu} has a "
        f"total capacity of 23.64 GiB of which {free} is free. Including non-PyTorch memory, this "
        f"process has 23.30 GiB memory in use. Of the allocated memory {allocated} is allocated by "
        f"PyTorch, and {unused} is reserved by PyTorch but unallocated. If reserved but "
        "unallocated memory is large try setting PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
    )


def traceback(frames, error, prefix=""):
    """Each frame is `file:function:code`; a file with a folder lies in site-packages."""
    lines = ["Traceback (most recent call last):"]
    for at, frame in enumerate(frames):
        file, function, code = frame.split(":", 2)
        path = f"{LIB}/{file}" if "/" in file else f"/home/ada/{file}"
        lines += [f'  File "{path}", line {10 + at}, in {function}', f"    {code}"]
    return "".join(f"{prefix}{line}\n" for line in [*lines, *error.split("\n")])


def steps(first, last):
    return "".join(f"step {n} loss {9 / n:.4f}\n" for n in range(first, last))


def torchrun_exit(rank, code):
    return (
        "E0501 10:00:03.100000 77 torch/distributed/elastic/multiprocessing/api.py:869] failed "
        f"(exitcode: {code}) local_rank: {rank} (pid: 81) of binary: /env/bin/python\n"
    ) + traceback(
        ["torch/distributed/launcher/api.py:launch_agent:raise ChildFailedError("],
        "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n====\n"
        f"Root Cause (first observed failure):\n[0]:\n  rank      : {rank} (local_rank: {rank})\n"
        f"  exitcode  : {code} (pid: 81)\n====",
    )


CALL = "torch/nn/modules/module.py:_call_impl:return forward_call(*args, **kwargs)"
LINEAR = "torch/nn/modules/linear.py:forward:return F.linear(input, self.weight, self.bias)"
FORWARD = ["train.py:<module>:out = model(x)", CALL, LINEAR]
BACKWARD = [
    "train.py:<module>:loss.backward()",
    "torch/autograd/graph.py:_engine_run_backward:return Variable._execution_engine.run_backward(",
]
GLOO_LOST = (
    "RuntimeError: [../third_party/gloo/gloo/transport/tcp/pair.cc:534] Connection closed by peer "
    "[127.0.0.1]:4021"
)
