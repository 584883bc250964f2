"""Keeps the five best copies of the weights."""

import copy

import torch
import torch.nn.functional as F
from torch import nn


def main():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 50))
    optimizer = torch.optim.Adam(model.parameters())
    best = []
    for step in range(1, 121):
        features = torch.randn(32, 64)
        logits = model(features)
        loss = F.cross_entropy(logits, torch.randint(50, (len(logits),)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            best.append((loss.item(), copy.deepcopy(model.state_dict())))
            best = sorted(best, key=lambda entry: entry[0])[:5]


main()
