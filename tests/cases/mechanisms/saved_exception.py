"""A local variable keeps an exception, whose traceback keeps the function."""

import torch
import torch.nn.functional as F
from torch import nn


def normalize(batch):
    scratch = batch.repeat(16, 1)
    problem = None
    try:
        raise ArithmeticError("not normalized")
    except ArithmeticError as error:
        problem = error
    return batch / scratch.std() if problem else batch


def main():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 50))
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(1, 301):
        features = torch.randn(32, 64)
        features = normalize(features)
        logits = model(features)
        loss = F.cross_entropy(logits, torch.randint(50, (len(logits),)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


main()
