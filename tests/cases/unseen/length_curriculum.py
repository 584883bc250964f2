"""Train a recurrent cell on sequences that get longer as training goes on."""

import torch
import torch.nn.functional as F
from torch import nn

cell, head = nn.GRUCell(8, 32), nn.Linear(32, 8)
optimizer = torch.optim.Adam([*cell.parameters(), *head.parameters()])
for step in range(120):
    sequence = torch.randn(4 + step // 4, 16, 8)
    hidden, outputs = torch.zeros(16, 32), []
    for item in sequence:
        hidden = cell(item, hidden)
        outputs.append(head(hidden))
    loss = F.mse_loss(torch.stack(outputs), sequence)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
