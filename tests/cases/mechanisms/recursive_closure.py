"""A recursive inner function closes over itself and the batch."""

import torch
import torch.nn.functional as F
from torch import nn


def augment(batch):
    noise = torch.randn(8, *batch.shape)

    def mix(depth):
        return batch if depth == 0 else mix(depth - 1) + noise[depth]

    return mix(3)


def main():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 50))
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(1, 301):
        features = torch.randn(32, 64)
        features = augment(features)
        logits = model(features)
        loss = F.cross_entropy(logits, torch.randint(50, (len(logits),)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


main()
