"""A custom autograd function stores its own output on its context."""

import torch
import torch.nn.functional as F
from torch import nn


class Squash(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        ctx.result = value.tanh()
        return ctx.result

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (1 - ctx.result.detach() ** 2)


def main():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 50))
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(1, 201):
        features = torch.randn(32, 64)
        logits = Squash.apply(model(features))
        loss = F.cross_entropy(logits, torch.randint(50, (len(logits),)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


main()
