"""Real ranks on CPU over gloo, with no socket beyond loopback.

A test calls `run_ranks`. The script that it starts can `import ranks`, and calls `join()` or, for
a Trainer, `trainer_options(engine)`.
"""

import contextlib
import functools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
_PRIVATE_NETWORK = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def environment(**extra):
    return {
        **os.environ,
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")])),
        "CUDA_VISIBLE_DEVICES": "",
        "DS_ACCELERATOR": "cpu",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        **extra,
    }


def run_ranks(arguments, cwd, world_size=2, env=None, timeout=600):
    """Run `python *arguments` once for each rank. Returns a CompletedProcess for each."""
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        started = []
        for rank in range(world_size):
            variables = environment(
                RANK=str(rank),
                LOCAL_RANK=str(rank),
                WORLD_SIZE=str(world_size),
                LOCAL_WORLD_SIZE=str(world_size),
                MASTER_ADDR="127.0.0.1",
                MASTER_PORT="0",
                RANKS_STORE=(scratch / "store").as_uri(),
                **(env or {}),
            )
            logs = [stack.enter_context((scratch / f"{rank}.{n}").open("w+")) for n in "oe"]
            command = [sys.executable, *map(str, arguments)]
            process = subprocess.Popen(
                command, cwd=cwd, env=variables, stdout=logs[0], stderr=logs[1]
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            started.append((process, logs))
        return [
            subprocess.CompletedProcess(
                process.args, process.wait(timeout), *(Path(log.name).read_text() for log in logs)
            )
            for process, logs in started
        ]


@functools.cache
def has_private_network():
    if not (shutil.which("unshare") and shutil.which("ip")):
        return False
    return subprocess.run([*_PRIVATE_NETWORK, "true"], capture_output=True).returncode == 0


def run_launcher(command, cwd, env=None, timeout=600):
    """Run torchrun or its like, whose store listens on every interface, where only lo exists."""
    if not has_private_network():
        import pytest

        pytest.skip("needs a private network namespace (unshare -rn, ip)")
    with subprocess.Popen(
        [*_PRIVATE_NETWORK, *map(str, command)],
        cwd=cwd,
        env=environment(**(env or {})),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=timeout)
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    return subprocess.CompletedProcess(command, process.returncode, *output)


def join():
    """Join the other ranks. Returns this one's number."""
    import torch.distributed as dist

    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = os.environ.get("RANKS_STORE", "env://")
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=world_size)
    return rank


def trainer_options(engine, **zero):
    """Join, and return TrainingArguments for ddp, fsdp2, zero1, zero2 or zero3.

    `zero` goes into DeepSpeed's `zero_optimization`.
    """
    options = {"use_cpu": True, "ddp_backend": "gloo", "report_to": []}
    join()
    if engine == "fsdp2":
        _allow_fsdp_on_cpu()
        options.update(fsdp=True, fsdp_config={"version": 2})
    elif engine.startswith("zero"):
        import deepspeed

        # Its shared-memory collectives would be compiled on first use.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
        options["deepspeed"] = {
            "train_micro_batch_size_per_gpu": "auto",
            "gradient_accumulation_steps": "auto",
            "bf16": {"enabled": "auto"},
            "zero_optimization": {"stage": int(engine[4]), "reduce_bucket_size": 100_000, **zero},
        }
    return options


def _allow_fsdp_on_cpu():
    """accelerate quietly falls back to DDP where there is no GPU."""
    from accelerate import DistributedType
    from accelerate.state import AcceleratorState

    original = AcceleratorState.__init__

    def __init__(self, *args, **kwargs):
        original(self, *args, **kwargs)
        if kwargs.get("fsdp_plugin") is not None:
            self.fsdp_plugin = kwargs["fsdp_plugin"]
            self.distributed_type = DistributedType.FSDP

    AcceleratorState.__init__ = __init__
