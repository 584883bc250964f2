"""Time and peak memory of `memprof explain` on very large logs.

python benchmarks/big_log.py [--gigabytes 1]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

FAILURE = """\
[rank1]: Traceback (most recent call last):
[rank1]:   File "train.py", line 88, in <module>
[rank1]:     loss.backward()
[rank1]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 1 has a total \
capacity of 23.64 GiB of which 310.00 MiB is free. Of the allocated memory 22.50 GiB is allocated \
by PyTorch, and 200.00 MiB is reserved by PyTorch but unallocated.
"""
FILLERS = {
    "progress lines": "2025-01-01 10:00:00 step {0} loss 2.{0} lr 0.0001 tokens/s 41250\n",
    "one endless progress bar": "\r 41%|████▏     | {0}/9000000 [00:41<00:25,  1.81it/s]",
    "a peer's error on every line": "[rank0]: RuntimeError: NCCL: Connection reset by peer {0}\n",
}


def write_log(path: Path, filler: str, size: int) -> None:
    block = "".join(filler.format(step) for step in range(20_000)).encode()
    blocks = max(size // len(block) // 2, 1)
    with path.open("wb") as file:
        file.writelines([block] * blocks + [f"\n{FAILURE}".encode()] + [block] * blocks)


def measure(path: Path) -> tuple[float, int]:
    """CPU seconds and peak resident bytes."""
    command = [sys.executable, "-m", "memprof", "explain", str(path), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        answer = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
    if (answer["phase"], answer["cause"]) != ("backward", "capacity"):
        raise SystemExit(f"missed the failure in the middle of the log: {answer}")
    unit = 1 if sys.platform == "darwin" else 1024
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * unit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1.0)
    size = int(parser.parse_args().gigabytes * 1e9)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "big.log")
        for name, filler in FILLERS.items():
            write_log(path, filler, size)
            seconds, peak = measure(path)
            print(f"{name:30} {size / 1e9:g} GB  {seconds:5.1f} s  {peak / 2**20:4.0f} MiB")


if __name__ == "__main__":
    main()
