"""L-BFGS is still filling its history when the run ends."""

import torch
import torch.nn.functional as F
from torch import nn


def main():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 50))
    optimizer = torch.optim.Adam(model.parameters())
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=1)
    batch, labels = torch.randn(32, 64), torch.randint(50, (32,))
    for step in range(1, 61):
        features = batch
        logits = model(features)
        loss = F.cross_entropy(logits, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step(loss.detach)


main()
