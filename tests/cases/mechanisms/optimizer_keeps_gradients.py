"""An optimizer keeps every gradient in its state."""

import torch
import torch.nn.functional as F
from torch import nn


class Averaging(torch.optim.SGD):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            self.state[weight].setdefault("past", []).append(weight.grad.clone())
        super().step()


def main():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 50))
    optimizer = torch.optim.Adam(model.parameters())
    optimizer = Averaging(model.parameters(), lr=0.1)
    for step in range(1, 121):
        features = torch.randn(32, 64)
        logits = model(features)
        loss = F.cross_entropy(logits, torch.randint(50, (len(logits),)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


main()
