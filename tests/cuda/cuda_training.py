"""A small training job, and ways to read what was recorded of it."""

import ctypes

import pytest
import torch
from torch import nn

MIB = 1 << 20
ASYNC = pytest.mark.null_gpu(allocator="backend:cudaMallocAsync")
EACH_ALLOCATOR = pytest.mark.parametrize(
    "backend",
    [
        pytest.param("native", marks=pytest.mark.null_gpu),
        pytest.param("cudaMallocAsync", marks=ASYNC),
    ],
)
_callbacks = []  # torch keeps only their addresses


class Job:
    """Each phase has a peak of its own, with blocks in both of the allocator's pools."""

    def __init__(self, device="cuda", width=256, **options):
        torch.manual_seed(0)
        self.device, self.width = device, width
        layers = nn.Linear(width, 5 * width), nn.GELU(), nn.Linear(5 * width, width)
        self.model = nn.Sequential(*layers).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), **options)

    def batch(self, rows=96):
        return torch.ones(rows, self.width, device=self.device)

    def step(self):
        self.model(self.batch()).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def train(self, steps):
        for _ in range(steps):
            self.step()


def block(size, device="cuda"):
    return torch.empty(size, dtype=torch.uint8, device=device)


def python_allocator(on_allocation=lambda: None):
    """An allocator that is written in Python, and so needs the GIL, as vLLM's sleep mode does."""
    runtime, pointer, size_t = ctypes.CDLL(None), ctypes.c_void_p, ctypes.c_size_t

    @ctypes.CFUNCTYPE(pointer, size_t, ctypes.c_int, pointer)
    def take(size, device, stream):
        on_allocation()
        runtime.cudaMalloc(ctypes.byref(address := pointer()), size_t(size))
        return address.value

    _callbacks.append(take)
    addresses = (ctypes.cast(call, pointer).value for call in (take, runtime.cudaFree))
    return torch._C._cuda_customAllocator(*addresses)


def devices_of(prof):
    return {device["device"]: device for device in prof.run.to_dict()["devices"]}


def problems_of(prof):
    return [finding for finding in prof.run.findings if finding.severity != "note"]


def warnings_in(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("memprof:")]
