import ctypes

import torch
from torch import nn

libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
model = nn.Linear(16, 16).eval()
with torch.no_grad():
    for _ in range(120):
        ctypes.memset(libc.malloc(2**20), 1, 2**20)
        model(torch.randn(4, 16))
