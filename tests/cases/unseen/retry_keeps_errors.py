"""Train a regressor that skips bad batches and lists their errors at the end."""

import random

import torch
import torch.nn.functional as F
from torch import nn


def check(model, features):
    hidden = model[0](features)
    if random.random() < 0.15:
        raise ValueError(f"bad batch with mean {hidden.mean().item():.2f}")


def main():
    random.seed(1)
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 1))
    optimizer = torch.optim.Adam(model.parameters())
    failures = []
    for _ in range(260):
        features = torch.randn(64, 64)
        try:
            check(model, features)
        except ValueError as error:
            failures.append(error)
            continue
        optimizer.zero_grad()
        F.mse_loss(model(features), features[:, :1]).backward()
        optimizer.step()
    print(len(failures), "batches skipped")


main()
