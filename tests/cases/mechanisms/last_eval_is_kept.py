"""The outputs of the last evaluation stay on the model."""

import torch
import torch.nn.functional as F
from torch import nn


@torch.no_grad()
def evaluate(model):
    model.eval()
    outputs = [model(torch.randn(32, 64)) for _ in range(16)]
    model.train()
    return torch.cat(outputs)


def main():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 50))
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(1, 121):
        features = torch.randn(32, 64)
        logits = model(features)
        loss = F.cross_entropy(logits, torch.randint(50, (len(logits),)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 30 == 0:
            model.last_outputs = evaluate(model)


main()
