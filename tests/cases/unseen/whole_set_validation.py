"""Train a classifier and validate it on the whole held-out set at once."""

import torch
import torch.nn.functional as F
from torch import nn


@torch.no_grad()
def validate(model, images):
    model.eval()
    confidence = model(images).softmax(-1).amax(-1).mean().item()
    model.train()
    return confidence


def main():
    model = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.LazyLinear(5))
    model(torch.zeros(1, 1, 16, 16))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    held_out = torch.randn(512, 1, 16, 16)
    for step in range(1, 61):
        loss = F.cross_entropy(model(torch.randn(16, 1, 16, 16)), torch.randint(5, (16,)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 20 == 0:
            print(validate(model, held_out))


main()
