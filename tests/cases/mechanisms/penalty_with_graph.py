"""Keeps gradients that were made with `create_graph=True`."""

import torch
import torch.nn.functional as F
from torch import nn


def main():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 50))
    optimizer = torch.optim.Adam(model.parameters())
    norms = []
    for step in range(1, 121):
        features = torch.randn(32, 64)
        logits = model(features)
        loss = F.cross_entropy(logits, torch.randint(50, (32,)))
        (gradient,) = torch.autograd.grad(loss, model[0].weight, create_graph=True)
        norms.append(gradient.norm())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


main()
