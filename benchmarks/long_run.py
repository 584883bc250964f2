"""What memprof costs in host memory and disk over a long run, and how quickly it starts.

python benchmarks/long_run.py [STEPS]
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from memprof.sources.host import Host

MIB = 2**20


def train(steps: int, folder: str) -> None:
    """Prints RSS after a tenth of the steps and after all of them. No folder means unprofiled."""
    import torch

    import memprof

    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    inputs, sizes = torch.randn(4, 8), []
    with memprof.profile(folder) if folder else contextlib.nullcontext():
        for step in range(1, steps + 1):
            model(inputs).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step in (steps // 10, steps):
                sizes.append(Host().private_rss())  # the kernel may drop mapped libraries
    print(json.dumps(sizes))


def rss_of(steps: int, folder: str) -> list[int]:
    command = [sys.executable, __file__, str(steps), folder]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def seconds_for(*arguments: str) -> float:
    timings = []
    for _ in range(5):
        started = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        timings.append(time.perf_counter() - started)
    return min(timings)


def main(steps: int) -> None:
    print(f"import memprof   {seconds_for('-c', 'import memprof'):.2f} s")
    print(f"memprof --help   {seconds_for('-m', 'memprof', '--help'):.2f} s")
    with tempfile.TemporaryDirectory() as folder:
        profiled, plain = rss_of(steps, folder), rss_of(10_000, "")[-1]
        size = next(Path(folder).glob("*.memprof")).stat().st_size
    for count, rss in zip((steps // 10, steps), profiled, strict=True):
        print(f"host memory      {(rss - plain) / MIB:.1f} MiB at {count:,} steps")
    print(f"recording        {size / steps:.0f} bytes a step")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        train(int(sys.argv[1]), sys.argv[2])
    else:
        main(int(sys.argv[1]) if len(sys.argv) == 2 else 1_000_000)
