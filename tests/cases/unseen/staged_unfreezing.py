"""Fine-tune a deep network, unfreezing one more layer every twenty steps."""

import torch
import torch.nn.functional as F
from torch import nn


def main():
    layers = [nn.Linear(128, 128) for _ in range(8)]
    model = nn.Sequential(*layers).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(160):
        if step % 20 == 0:
            layers[-1 - step // 20].requires_grad_(True)
        features = torch.randn(16, 128)
        optimizer.zero_grad()
        F.mse_loss(model(features), features).backward()
        optimizer.step()


main()
