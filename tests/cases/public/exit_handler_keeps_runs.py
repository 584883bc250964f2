import atexit

import torch
from torch import nn


class Engine:
    def __init__(self):
        self.model = nn.Sequential(nn.Linear(64, 2048), nn.ReLU(), nn.Linear(2048, 64))
        self.optimizer = torch.optim.Adam(self.model.parameters())
        atexit.register(self.close)

    def fit(self, steps):
        for _ in range(steps):
            self.model(torch.randn(16, 64)).square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()

    def close(self):
        pass


for _ in range(6):
    Engine().fit(15)
