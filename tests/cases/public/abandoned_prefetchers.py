import itertools
import queue
import threading

import torch
from torch import nn


def prefetch(ready):
    while True:
        ready.put(torch.randn(512, 256))


def batches():
    ready = queue.Queue(maxsize=4)
    threading.Thread(target=prefetch, args=(ready,), daemon=True).start()
    while True:
        yield ready.get()


model = nn.Linear(256, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(12):
    for batch in itertools.islice(batches(), 10):
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
