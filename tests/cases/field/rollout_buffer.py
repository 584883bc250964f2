from collections import deque

import numpy as np
import torch
from torch import nn

model = nn.Linear(16, 16)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
rollout, replay = [], deque(maxlen=1000)
for step in range(200):
    rollout.append(np.full(2**20, 1, dtype=np.uint8))
    replay.append(np.full(2**19, 1, dtype=np.uint8))
    if len(rollout) == 50:
        rollout.clear()
    model(torch.randn(4, 16)).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
