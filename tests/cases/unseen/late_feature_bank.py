"""Train an embedding, and after a warm-up collect features for hard-negative mining."""

import torch
import torch.nn.functional as F
from torch import nn


class Miner:
    def __init__(self):
        self.bank = torch.empty(0, 64)

    def add(self, features):
        self.bank = torch.cat([self.bank, features.detach()])


def main():
    model = nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 64))
    optimizer = torch.optim.Adam(model.parameters())
    miner = Miner()
    for step in range(240):
        features = model(torch.randn(32, 32))
        optimizer.zero_grad()
        features.square().mean().backward()
        optimizer.step()
        if step >= 150:
            miner.add(features)


main()
