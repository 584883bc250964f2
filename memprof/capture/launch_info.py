"""Who this process is, from what launchers put in the environment."""

import os
import socket
import sys
import time

import psutil

from memprof.recording.redact import redact_arguments
from memprof.recording.schema import FORMAT, Header

_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def describe_process() -> Header:
    rank, world_size = rank_and_world_size()
    return Header(
        memprof=FORMAT,
        host=socket.gethostname(),
        pid=os.getpid(),
        started=time.time(),
        process_started=psutil.Process().create_time(),
        rank=rank,
        world_size=world_size,
        run_id=_run_id() if world_size > 1 else None,
        argv=redact_arguments(sys.argv[:200]),
        cwd=os.getcwd(),
    )


def rank_and_world_size() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    for names in _RANK_VARIABLES:
        rank, world_size = (os.environ.get(name, "") for name in names)
        if rank.isdigit() and world_size.isdigit():
            return int(rank), int(world_size)
    return 0, 1


def _run_id() -> str | None:
    run_id = os.environ.get("TORCHELASTIC_RUN_ID", "none")
    if run_id != "none":  # torchrun's default, which tells no runs apart
        return f"{run_id}/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
    if "SLURM_STEP_ID" in os.environ:
        return f"slurm-{os.environ.get('SLURM_JOB_ID')}.{os.environ['SLURM_STEP_ID']}"
    return None
