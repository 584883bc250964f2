"""Makes this process rank 0 of a job whose other ranks do not exist. No socket is opened."""

import functools
import os
import sys
from typing import Any

import torch

from memprof.planning.assumptions import COLLECTIVES
from memprof.planning.cards import GpuSpec
from memprof.planning.dry.fake import torch_private
from memprof.planning.dry.fake.allocation_log import AllocationLog
from memprof.planning.dry.fake.tensors import GPU
from memprof.planning.one_rank import reduce_nothing


def join(ranks: int, log: AllocationLog) -> None:
    if ranks > 1:
        log.assume(COLLECTIVES)
    torch_private.join_fake_group(ranks)
    torch_private.place_fsdp_on(GPU)
    torch.cpu.current_device = lambda: str(GPU)  # where FSDP 1 computes
    kind = torch.nn.parallel.DistributedDataParallel
    reduce_nothing(kind)
    construct = kind.__init__

    @functools.wraps(construct)
    def __init__(self: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("device_ids", None)
        kwargs.pop("output_device", None)
        construct(self, module, None, None, *args[2:], **kwargs)

    kind.__init__ = __init__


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
    _spare_deepspeed_its_bookkeeping()


def _spare_deepspeed_its_bookkeeping() -> None:
    """ZeRO-3 marks ranges for a profiler, and lists each module's weights a million times."""
    if nvtx := sys.modules.get("deepspeed.utils.nvtx"):
        vars(nvtx)["enable_nvtx"] = False
    coordinator = sys.modules.get("deepspeed.runtime.zero.partitioned_param_coordinator")
    if list_weights := getattr(coordinator, "iter_params", None):
        known: dict[tuple[Any, ...], list[Any]] = {}

        def iter_params(module: Any, recurse: bool = False) -> list[Any]:
            key = (module, recurse, len(vars(module).get("_external_params", ())))
            if key not in known:
                known[key] = list(list_weights(module, recurse))
            return known[key]

        vars(coordinator)["iter_params"] = iter_params
    if is_leaf := getattr(coordinator, "z3_leaf_module", None):
        vars(coordinator)["z3_leaf_module"] = functools.cache(is_leaf)


def name_deepspeed_buffers(zero: Any, log: AllocationLog) -> None:
    for attribute, role in (
        ("grad_partitions_flat_buffer", "gradients"),
        ("fp32_partitioned_groups_flat", "optimizer_state"),
        ("single_partition_of_fp32_groups", "optimizer_state"),
    ):
        held = getattr(zero, attribute, None)
        log.name(held if isinstance(held, list) else [held], role)
