"""What a leak costs to find: profiled over unprofiled CPU time, and the longest single pause.

    python benchmarks/leak_cost.py [--steps N] [--leak tensors|arrays|hidden]

Two processes share one core and take turns, one step each. Both have a million Python objects.
A `hidden` leak is in a logging handler, which only the deeper search reaches.
"""

import argparse
import contextlib
import dataclasses
import logging.handlers
import multiprocessing
import os
import statistics
import tempfile
import time
from multiprocessing.connection import Connection

STEP_SECONDS = 0.2


@dataclasses.dataclass
class Example:
    tokens: list[int]
    mask: list[int]


def worker(pipe: Connection, leak: str, is_profiled: bool) -> None:
    import numpy as np
    import torch

    import memprof

    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    dataset = [Example([1, 2, 3], [1, 1, 1]) for _ in range(340_000)]
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(12)))
    optimizer, kept = torch.optim.AdamW(model.parameters()), []
    logging.getLogger("job").addHandler(logging.handlers.MemoryHandler(10**9))
    with (
        tempfile.TemporaryDirectory() as folder,
        memprof.profile(folder) if is_profiled else contextlib.nullcontext(),
    ):
        while rows := pipe.recv():
            output = model(torch.randn(rows, 256) + dataset[rows].tokens[0])
            output.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if leak == "hidden":
                logging.getLogger("job").warning("%s", output.detach()[:256].clone())
            else:
                kept.append(np.ones(2**16) if leak == "arrays" else output.detach()[:256] + 0)
            pipe.send(time.process_time())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--leak", choices=("tensors", "arrays", "hidden"), default="tensors")
    options = parser.parse_args()
    pipes, processes = [], []
    for is_profiled in (False, True):
        ours, theirs = multiprocessing.Pipe()
        pipes.append(ours)
        processes.append(
            multiprocessing.Process(target=worker, args=(theirs, options.leak, is_profiled))
        )
        processes[-1].start()

    def clock(pipe: Connection, rows: int) -> float:
        pipe.send(rows)
        return pipe.recv()

    _, start, end = (clock(pipes[0], 2048) for _ in range(3))
    rows = round(2048 * STEP_SECONDS / (end - start))
    clocks = [[clock(pipe, rows) for pipe in pipes] for _ in range(options.steps + 1)]
    for pipe, process in zip(pipes, processes, strict=True):
        pipe.send(0)
        process.join()
    plain, profiled = (
        [after - before for before, after in zip(column, column[1:], strict=False)]
        for column in zip(*clocks, strict=True)
    )
    usual = statistics.median(plain)
    print(f"{options.steps} steps of {usual * 1000:.0f} ms: {sum(profiled) / sum(plain):.3f}x")
    print(f"extra time: {sum(profiled) - sum(plain):.2f} s")
    print(f"longest pause: {max(profiled) - usual:.2f} s")


if __name__ == "__main__":
    main()
