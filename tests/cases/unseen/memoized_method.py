"""Train a classifier whose class weights come from a memoized helper."""

import functools

import torch
import torch.nn.functional as F
from torch import nn


@functools.cache
def smoothed(targets):
    return F.one_hot(targets, 100).float() * 0.9 + 0.001


def main():
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 100))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(120):
        targets = torch.randint(100, (64,))
        loss = F.cross_entropy(model(torch.randn(64, 32)), smoothed(targets))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


main()
