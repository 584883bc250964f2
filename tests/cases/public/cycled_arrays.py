import itertools

import numpy as np
import torch
from torch import nn


def volumes():
    rng = np.random.default_rng(0)
    for _ in range(100_000):
        yield rng.integers(255, size=(1024, 1024), dtype=np.uint8)


@torch.no_grad()
def main():
    model = nn.Linear(1024, 4).eval()
    stream = itertools.cycle(volumes())
    for _ in range(150):
        model(torch.tensor(next(stream)[:8]) / 255)


main()
