"""A thousand long epochs under fp16, with a leak, a validation and a checkpoint in each."""

import os

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

if "RANK" in os.environ:
    torch.distributed.init_process_group("nccl")
    torch.distributed.barrier(torch.distributed.new_group(backend="gloo"))
model = nn.Sequential(nn.Linear(64, 4096), nn.GELU(), nn.Linear(4096, 4096)).cuda()
if "RANK" in os.environ:
    model = nn.parallel.DistributedDataParallel(model)
optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler()
rows = TensorDataset(torch.randn(256, 64).repeat(100, 1))
history = []
for _ in range(1000):
    model.train()
    for (x,) in DataLoader(rows, 256, num_workers=1, pin_memory=True):
        with torch.autocast("cuda", torch.float16):
            output = model(x.cuda())
        scaler.scale(output.float().square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        history.append(output.detach())
    model.eval()
    with torch.no_grad():
        scores = [model(x.cuda()).mean().item() for (x,) in DataLoader(rows, 4096)]
    torch.save(model.state_dict(), "last.tmp")
    os.replace("last.tmp", "last.pt")
