"""Train a sequence encoder and keep each batch's first state for a plot."""

import torch
import torch.nn.functional as F
from torch import nn

encoder = nn.GRU(16, 48, batch_first=True)
head = nn.Linear(48, 3)
optimizer = torch.optim.Adam([*encoder.parameters(), *head.parameters()])
firsts = {}
for step in range(100):
    states, _ = encoder(torch.randn(8, 20, 16))
    loss = F.cross_entropy(head(states[:, -1]), torch.randint(3, (8,)))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    firsts[f"step_{step}"] = states.detach()[0, 0]
