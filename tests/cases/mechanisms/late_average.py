"""Starts a moving average of the weights half-way."""

import torch
import torch.nn.functional as F
from torch import nn


def main():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 50))
    optimizer = torch.optim.Adam(model.parameters())
    average = None
    for step in range(1, 121):
        features = torch.randn(32, 64)
        logits = model(features)
        loss = F.cross_entropy(logits, torch.randint(50, (len(logits),)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step == 60:
            average = torch.optim.swa_utils.AveragedModel(model)
        if average is not None:
            average.update_parameters(model)


main()
