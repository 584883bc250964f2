"""Builds a tree whose nodes point at their parents, with the collector off."""

import gc

import torch
import torch.nn.functional as F
from torch import nn


class Node:
    def __init__(self, parent):
        self.parent, self.children = parent, []
        self.state = torch.randn(64, 64)
        if parent is not None:
            parent.children.append(self)


def main():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 50))
    optimizer = torch.optim.Adam(model.parameters())
    gc.disable()
    for step in range(1, 121):
        features = torch.randn(32, 64)
        root = Node(None)
        Node(Node(root))
        logits = model(features)
        loss = F.cross_entropy(logits, torch.randint(50, (len(logits),)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


main()
