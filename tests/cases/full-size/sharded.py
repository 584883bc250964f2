"""Rank 0 of four, on a card that is too small for Adam's state. STRATEGY says how it is divided.

The model has 768 MiB of fp32 weights. MEASURES lists what else the run does to save memory.
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.testing._internal.distributed.fake_pg import FakeStore

strategy, measures = os.environ["STRATEGY"], os.environ.get("MEASURES", "")
os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="4")
dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
device = "cuda" if strategy == "ddp" else "cpu" if strategy.startswith("zero") else "meta"
model = nn.Sequential(*(nn.Linear(4096, 4096, bias=False, device=device) for _ in range(12)))
batch = torch.ones(1, 4096, device="cuda").expand(int(os.environ.get("ROWS", 2)), -1)
options = {"fused": True} if "fused" in measures else {}

if strategy.startswith("zero"):
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": 2,
        "zero_optimization": {
            "stage": int(strategy[4]),
            "reduce_bucket_size": 2**24,
            "allgather_bucket_size": 2**24,
            "stage3_prefetch_bucket_size": 0,
            "stage3_max_reuse_distance": 0,
        },
    }
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    # The gradients' values are not real, so DeepSpeed would skip the update.
    engine.optimizer.check_grad_overflow = False
    deepspeed.runtime.zero.stage_1_and_2.is_invalid_grad_norm = lambda _: False
    engine.backward(engine(batch).sum())
    engine.step()
else:
    if strategy == "ddp":
        model = nn.parallel.DistributedDataParallel(model, init_sync=False)
        model.register_comm_hook(None, noop_hook)  # the fake group's all-reduce returns nothing
    elif strategy == "fsdp2":
        from torch.distributed.fsdp import fully_shard

        for part in (*model, model):
            fully_shard(part)
        model.to_empty(device="cuda")
    else:
        from torch.distributed.fsdp import FullyShardedDataParallel, wrap

        model = FullyShardedDataParallel(
            model,
            auto_wrap_policy=wrap.ModuleWrapPolicy([nn.Linear]),
            device_id=0,
            use_orig_params=strategy == "fsdp1-original",
        )
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    model(batch).sum().backward()
    optimizer.step()
