import torch
from torch import nn

layer = nn.Linear(512, 512)


class Attempt:
    def __init__(self):
        self.factor = 1.0
        self.optimizer = torch.optim.Adam(layer.parameters())
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda _: self.factor)

    def run(self):
        self.optimizer.zero_grad()
        layer(torch.randn(32, 512)).mean().backward()
        self.optimizer.step()
        self.schedule.step()


for _ in range(100):
    Attempt().run()
