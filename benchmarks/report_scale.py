"""Time, memory and page size of `memprof report` on very long and very wide runs.

    python benchmarks/report_scale.py

The recordings are synthetic: GPU fine-tunes with noisy peaks, growth, a log every 50 steps, an
evaluation every 500 and one spike. Needs a Unix, for each report's own peak RSS.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from memprof.common.units import GIB, KIB, MIB, format_size
from memprof.recording import schema
from memprof.recording.codec import encode_event, encode_header, encode_heartbeat, encode_row

RUNS = [(1, 100_000), (1, 1_000_000), (8, 10_000), (64, 10_000)]  # (ranks, steps)
MOST_SECONDS, MOST_MEMORY, LARGEST_PAGE = 10, GIB, 2 * MIB
STARTED = 1_750_000_000.0


def write_recording(folder: Path, rank: int, ranks: int, steps: int) -> None:
    noise = random.Random(rank)
    header = schema.Header(schema.FORMAT, "node", 1, STARTED, rank=rank, world_size=ranks)
    ended = STARTED + steps / 5
    with (folder / f"rank{rank}{schema.SUFFIX}").open("wb") as file:
        file.write(
            encode_header(header) + encode_heartbeat(schema.Heartbeat(ended, steps, "other"))
        )
        file.write(encode_event(schema.Device(0, f"cuda:{rank % 8}", "A100", 80 * GIB)))
        for step in range(1, steps + 1):
            floor = 20 * GIB + step * KIB
            peak = floor + 10 * GIB + noise.randrange(2 * GIB) + 20 * GIB * (step == steps // 3)
            row = [schema.ROW_STEP, 0, step, step * 200, floor, 900 + step, 5 * GIB, 0, 4096, 0]
            row += entry("forward", peak - GIB, peak - 2 * GIB) + entry("backward", peak, floor)
            row += entry("optimizer_step", floor + GIB, floor) + entry("other", floor, floor)
            file.write(encode_row(row))
            for phase, period, rise in (("log", 50, MIB), ("eval", 500, 8 * GIB)):
                if step % period == 0:
                    between = entry(phase, floor + rise, floor)
                    file.write(encode_row([schema.ROW_BETWEEN, 0, step, *between]))
            if step % 50 == 0:
                now = {"step": step, "time": STARTED + step / 5}
                host = schema.HostSample(5 * GIB, 60 * GIB, 500 * GIB, **now)
                driver = schema.DriverSample(
                    0, 80 * GIB, 57 * GIB, 56 * GIB, floor, 55 * GIB, **now
                )
                file.write(encode_event(host) + encode_event(driver))
        file.write(encode_event(schema.End("finished", step=steps, time=ended)))


def entry(phase: str, peak: int, end: int) -> list[int]:
    return [schema.PHASES.index(phase), peak, end, 55 * GIB, 55 * GIB, 0]


def measure(folder: Path) -> tuple[float, float, int]:
    """Wall seconds, CPU seconds and peak RSS."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "memprof", "report", str(folder)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("memprof report failed")
    rss = usage.ru_maxrss * (1 if sys.platform == "darwin" else KIB)
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, rss


def main() -> int:
    print(f"{'ranks x steps':>16}{'files':>10}{'wall':>9}{'CPU':>9}{'peak RSS':>10}{'page':>10}")
    missed = False
    for ranks, steps in RUNS:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            for rank in range(ranks):
                write_recording(folder, rank, ranks, steps)
            recorded = sum(file.stat().st_size for file in folder.iterdir())
            wall, cpu, rss = measure(folder)
            page = (folder / "report.html").stat().st_size
        over = wall > MOST_SECONDS or rss > MOST_MEMORY or page > LARGEST_PAGE
        missed |= over
        print(
            f"{f'{ranks} x {steps:,}':>16}{format_size(recorded):>10}{wall:>7.1f} s{cpu:>7.1f} s"
            f"{format_size(rss):>10}{format_size(page):>10}{'  over the target' * over}",
            flush=True,
        )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
