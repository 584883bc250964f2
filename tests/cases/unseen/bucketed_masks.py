"""Train an attention layer with one cached causal mask for each of thirty lengths."""

import random

import torch
import torch.nn.functional as F
from torch import nn

MASKS = {}


def mask_for(length):
    if length not in MASKS:
        MASKS[length] = torch.full((length, length), float("-inf")).triu(1)
    return MASKS[length]


def main():
    random.seed(3)
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    optimizer = torch.optim.Adam(layer.parameters())
    for _ in range(110):
        states = torch.randn(2, 40 + 2 * random.randrange(30), 16)
        optimizer.zero_grad()
        F.mse_loss(layer(states, mask_for(states.size(1))), states).backward()
        optimizer.step()


main()
