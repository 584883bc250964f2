"""Collects tensors under many names."""

import collections

import torch
import torch.nn.functional as F
from torch import nn


def main():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 50))
    optimizer = torch.optim.Adam(model.parameters())
    stats = collections.defaultdict(list)
    for step in range(1, 121):
        features = torch.randn(32, 64)
        logits = model(features)
        loss = F.cross_entropy(logits, torch.randint(50, (len(logits),)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        for name, weight in model.named_parameters():
            stats[name].append(weight.grad.abs())


main()
