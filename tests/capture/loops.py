"""Small real models and loops, and ways to read what was recorded of them."""

import torch
from torch import nn

from memprof.api.run import read_run
from memprof.recording import schema


def mlp(width=64):
    return nn.Sequential(nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width))


def batch(rows=32, width=64):
    return torch.randn(rows, width)


def train(model, optimizer, steps, rows=32):
    for _ in range(steps):
        model(batch(rows)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def recording_in(folder):
    (recording,) = read_run(folder).recordings
    assert [notice.text for notice in recording.all(schema.Notice)] == []
    return recording


def rows_of(recording, phase):
    series = recording.devices[0].phases.get(phase)
    return [] if series is None else sorted(set(series.rows.tolist()))
