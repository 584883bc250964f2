"""Makes this process rank 0 of a job whose other ranks do not exist. No socket is opened."""

import functools
import os
from typing import Any

import torch

from memprof.planning.cards import GpuSpec
from memprof.planning.dry.fake import torch_private
from memprof.planning.dry.fake.allocation_log import AllocationLog
from memprof.planning.dry.fake.tensors import GPU


def announce_ranks(ranks: int) -> None:
    """What a launcher would set."""
    os.environ.update(RANK="0", LOCAL_RANK="0", MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
    os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))


def join(ranks: int) -> None:
    torch_private.join_fake_group(ranks)
    torch_private.place_fsdp_on(GPU)
    torch.cpu.current_device = lambda: str(GPU)  # where FSDP 1 computes
    kind = torch.nn.parallel.DistributedDataParallel
    construct, register = kind.__init__, kind.register_comm_hook

    @functools.wraps(construct)
    def __init__(self: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("device_ids", None)
        kwargs.pop("output_device", None)
        construct(self, module, None, None, *args[2:], **kwargs)
        register(self, None, _already_reduced)  # the fake group's own futures hold no tensor

    kind.__init__ = __init__
    kind.register_comm_hook = lambda *args, **kwargs: None


def _already_reduced(
    state: Any, bucket: torch.distributed.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    done: Any = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done


def place_deepspeed_on(card: GpuSpec, deepspeed: Any, log: AllocationLog) -> None:
    """Its CPU accelerator needs no streams and no compiler; only the device differs."""
    accelerator = deepspeed.accelerator.get_accelerator()
    accelerator.current_device_name = lambda: str(GPU)
    accelerator.device_name = lambda index=None: "cpu" if index is None else str(GPU)
    accelerator.on_accelerator = lambda tensor: tensor.device == GPU
    accelerator.device_count = lambda: int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # else: numactl
    accelerator.is_fp16_supported = lambda: True
    accelerator.empty_cache = log.empty_cache
    accelerator.total_memory = lambda index=None: card.capacity
    accelerator.available_memory = lambda index=None: card.capacity - log.on_gpu
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def name_deepspeed_buffers(zero: Any, log: AllocationLog) -> None:
    for attribute, role in (
        ("grad_partitions_flat_buffer", "gradients"),
        ("fp32_partitioned_groups_flat", "optimizer_state"),
        ("single_partition_of_fp32_groups", "optimizer_state"),
    ):
        held = getattr(zero, attribute, None)
        log.name(held if isinstance(held, list) else [held], role)
