"""`itertools.cycle` saves every batch of a stream that never ends."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn


def stream():
    while True:
        yield torch.randn(32, 64)


def main():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 50))
    optimizer = torch.optim.Adam(model.parameters())
    batches = itertools.cycle(stream())
    for step in range(1, 121):
        features = next(batches)
        logits = model(features)
        loss = F.cross_entropy(logits, torch.randint(50, (len(logits),)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


main()
