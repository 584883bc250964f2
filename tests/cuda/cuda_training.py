"""A small training job, and ways to read what was recorded of it."""

import torch
from torch import nn

MIB = 1 << 20


class Job:
    """Each phase has a peak of its own, with blocks in both of the allocator's pools."""

    def __init__(self, device="cpu", width=256):
        torch.manual_seed(0)
        self.device, self.width = device, width
        layers = nn.Linear(width, 5 * width), nn.GELU(), nn.Linear(5 * width, width)
        self.model = nn.Sequential(*layers).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters())

    def batch(self, rows=96):
        return torch.ones(rows, self.width, device=self.device)

    def step(self):
        self.model(self.batch()).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def train(self, steps):
        for _ in range(steps):
            self.step()


def block(size, device="cpu"):
    return torch.empty(size, dtype=torch.uint8, device=device)


def devices_of(prof):
    return {device["device"]: device for device in prof.run.to_dict()["devices"]}


def warnings_in(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("memprof:")]
