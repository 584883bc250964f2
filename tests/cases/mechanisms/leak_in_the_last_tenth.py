"""A leak starts near the end of a run with batches of varying size."""

import random

import torch
import torch.nn.functional as F
from torch import nn


def main():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 50))
    optimizer = torch.optim.Adam(model.parameters())
    random.seed(0)
    late = []
    for step in range(1, 301):
        features = torch.randn(random.randint(8, 64), 64)
        logits = model(features)
        loss = F.cross_entropy(logits, torch.randint(50, (len(logits),)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step > 270:
            late.append(torch.randn(32, 64))


main()
