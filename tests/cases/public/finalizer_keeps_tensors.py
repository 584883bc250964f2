import weakref

import torch
from torch import nn


class Constants:
    def __init__(self):
        self.by_id = {}

    def track(self, tensor):
        self.by_id[id(tensor)] = tensor
        weakref.finalize(tensor, self.forget, id(tensor))

    def forget(self, key):
        del self.by_id[key]


@torch.no_grad()
def export(model):
    constants = Constants()
    constants.track(model(torch.randn(256, 256)))
    return len(constants.by_id)


model = nn.Linear(256, 256).eval()
print(sum(export(model) for _ in range(60)))
