"""A loop for torchrun, on NCCL: `launched.py ddp|fsdp1|fsdp2`."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
model = nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(16)))
if sys.argv[1] == "ddp":
    model = nn.parallel.DistributedDataParallel(model.to(rank), device_ids=[rank])
elif sys.argv[1] == "fsdp1":
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    policy = ModuleWrapPolicy({nn.Linear})
    model = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=rank)
else:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cuda", (dist.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
while True:
    loss = model(torch.randn(8, 4096, device=f"cuda:{rank}")).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(loss.detach())
    dist.barrier()
