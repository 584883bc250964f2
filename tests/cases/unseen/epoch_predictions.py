"""Train a classifier and compute each epoch's accuracy from its predictions."""

import torch
import torch.nn.functional as F
from torch import nn


def main():
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 200))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        predictions = []
        for _ in range(70):
            logits = model(torch.randn(64, 32))
            optimizer.zero_grad()
            F.cross_entropy(logits, torch.randint(200, (64,))).backward()
            optimizer.step()
            predictions.append(logits.detach())
        print(torch.cat(predictions).argmax(-1).float().mean().item())


main()
