"""One DDP step on twenty square layers: the set-up of PyTorch's ZeroRedundancyOptimizer recipe."""

import torch
from torch import nn

torch.distributed.init_process_group("gloo")
model = nn.Sequential(*(nn.Linear(2000, 2000).cuda() for _ in range(20)))
model = nn.parallel.DistributedDataParallel(model, device_ids=[0])
optimizer = torch.optim.Adam(model.parameters(), foreach=False)
inputs, targets = torch.randn(2, 20, 2000).cuda()
nn.functional.mse_loss(model(inputs), targets).backward()
optimizer.step()
