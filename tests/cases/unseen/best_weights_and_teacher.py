"""Distil a teacher, and keep the student's best weights after each validation."""

import copy

import torch
import torch.nn.functional as F
from torch import nn


def network():
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))


def main():
    torch.manual_seed(0)
    teacher, student = network().eval(), network()
    optimizer = torch.optim.SGD(student.parameters(), lr=0.1)
    held_out = [torch.randn(32, 64) for _ in range(6)]
    best, best_weights = float("inf"), None
    for step in range(1, 141):
        features = torch.randn(32, 64)
        with torch.no_grad():
            goal = teacher(features)
        optimizer.zero_grad()
        F.mse_loss(student(features), goal).backward()
        optimizer.step()
        if step % 20 == 0:
            student.eval()
            with torch.no_grad():
                error = sum(F.mse_loss(student(x), teacher(x)).item() for x in held_out)
            if error < best:
                best, best_weights = error, copy.deepcopy(student.state_dict())
            student.train()
    student.load_state_dict(best_weights)


main()
