"""Sets a new attribute on every step."""

import torch
import torch.nn.functional as F
from torch import nn


def main():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 50))
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(1, 121):
        features = torch.randn(32, 64)
        logits = model(features)
        loss = F.cross_entropy(logits, torch.randint(50, (len(logits),)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        setattr(model, f"batch_{step}", features)


main()
