"""Makes a new optimizer every ten steps, and keeps the old schedulers."""

import torch
import torch.nn.functional as F
from torch import nn


def main():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 50))
    optimizer = torch.optim.Adam(model.parameters())
    schedulers = []
    for step in range(1, 151):
        features = torch.randn(32, 64)
        if step % 10 == 1:
            optimizer = torch.optim.Adam(model.parameters())
            schedulers.append(torch.optim.lr_scheduler.StepLR(optimizer, 5))
        logits = model(features)
        loss = F.cross_entropy(logits, torch.randint(50, (len(logits),)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


main()
