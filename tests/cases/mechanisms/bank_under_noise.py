"""A tensor grown by `cat`, under batches of very different sizes."""

import random

import torch
import torch.nn.functional as F
from torch import nn


def main():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 50))
    optimizer = torch.optim.Adam(model.parameters())
    random.seed(0)
    means = torch.empty(0, 512)
    for step in range(1, 201):
        features = torch.randn(random.randint(8, 900), 64)
        logits = model(features)
        loss = F.cross_entropy(logits, torch.randint(50, (len(logits),)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        means = torch.cat([means, features.mean(0).repeat(1, 8)])


main()
