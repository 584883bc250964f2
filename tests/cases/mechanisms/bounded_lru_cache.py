"""An LRU cache that is still filling when the run ends."""

import functools

import torch
import torch.nn.functional as F
from torch import nn


@functools.lru_cache(maxsize=512)
def noise_for(step):
    return torch.randn(32, 64)


def main():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 50))
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(1, 121):
        features = torch.randn(32, 64)
        features = features + noise_for(step)
        logits = model(features)
        loss = F.cross_entropy(logits, torch.randint(50, (len(logits),)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


main()
