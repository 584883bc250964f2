"""A replay buffer that is still filling when the run ends."""

import torch
import torch.nn.functional as F
from torch import nn


class Replay:
    def __init__(self, capacity):
        self.capacity, self.items = capacity, []

    def add(self, item):
        self.items = self.items[-self.capacity + 1 :] + [item]


def main():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 50))
    optimizer = torch.optim.Adam(model.parameters())
    replay = Replay(1000)
    for step in range(1, 121):
        features = torch.randn(32, 64)
        logits = model(features)
        loss = F.cross_entropy(logits, torch.randint(50, (len(logits),)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        replay.add(features)


main()
