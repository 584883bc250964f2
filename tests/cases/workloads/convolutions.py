"""A small convolutional network in training. `--benchmark` turns cuDNN's tuning on."""

import sys

import torch
from torch import nn

torch.backends.cudnn.benchmark = "--benchmark" in sys.argv
blocks = [(nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()) for _ in range(12)]
model = nn.Sequential(*(layer for block in blocks for layer in block)).cuda()
optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
for _ in range(4):
    model(torch.ones(32, 64, 112, 112, device="cuda")).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
