"""A loop that leaks, and quick to start: `leaky_job.py [healthy | oom | join]`."""

import sys

import torch


def train(fault="leak"):
    model, kept = torch.nn.Linear(64, 64), []
    for step in range(30):
        rows = 2**42 if (fault, step) == ("oom", 5) else 4
        model(torch.ones(1, 64).expand(rows, 64)).sum().backward()
        with torch.no_grad():  # an optimizer would import the compiler
            model.weight -= 0.001 * model.weight.grad
        if fault == "leak":
            kept.append(torch.ones(16384))


if __name__ == "__main__":
    if sys.argv[-1] == "join":
        import ranks

        train("leak" if ranks.join() else "healthy")
    else:
        train(*sys.argv[1:])
