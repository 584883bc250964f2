"""How long plans take, and how much RAM a 70B plan needs. Exits with 1 if a target is missed.

CPU time is summed over the command and its workers, so it holds on a busy machine too.
"""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from memprof.common.units import GIB, format_size

LLAMA_7B = Path(__file__).resolve().parent.parent / "tests" / "cases" / "models" / "llama-7b"
TO_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}
A100 = "--gpu A100-80GB"
ZERO_3 = "--gpu 24GB --gpus 4 --strategy zero3 --precision bf16-true --batch-size 4 --checkpointing"
SEARCHES = {
    "7B under ZeRO-2": ("llama-7b", "--gpu V100-32GB --gpus 8 --strategy zero2 --checkpointing"),
    "13B under ZeRO-3": ("llava-13b", ZERO_3),
    "13B offloaded to a small host": ("llava-13b", f"{ZERO_3} --offload --host-memory 193GB"),
}
VERDICT_SECONDS, WAYS_OUT_SECONDS, RAM = 20, 60, 2 * GIB


class Plan:
    """One `memprof plan` that does not fit."""

    def __init__(self, model: Path, options: str = A100) -> None:
        self.cpu = 0.0
        self.ram = 0
        command = [sys.executable, "-m", "memprof", "plan", str(model), *options.split()]
        started = time.monotonic()
        with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            module_memory = threading.Thread(target=self._sample, args=(process,))
            module_memory.start()
            assert re.search(b"Does not fit|but not the host", process.stdout.readline())
            self.verdict = time.monotonic() - started, self.cpu
            assert b"ways out" in process.stdout.read()
            self.ways_out = time.monotonic() - started, self.cpu
        module_memory.join()

    def _sample(self, process: psutil.Process) -> None:
        while process.is_running():
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                self.cpu = max(self.cpu, sum(sum(p.cpu_times()[:4]) for p in family))
                # PSS divides the pages that forks share; without it, RSS is an upper bound.
                sizes = [p.memory_full_info() for p in family]
                self.ram = max(self.ram, sum(getattr(size, "pss", size.rss) for size in sizes))
            time.sleep(0.5)


def main() -> int:
    small = Plan(LLAMA_7B)
    for name, (wall, cpu) in (("verdict", small.verdict), ("ways out", small.ways_out)):
        print(f"7B {name}: {wall:.1f} s, {cpu:.1f} s of CPU", flush=True)
    plans = [small]
    for name, (model, options) in SEARCHES.items():
        plans.append(Plan(LLAMA_7B.with_name(model), options))
        wall, cpu = plans[-1].ways_out
        print(f"{name}, with ways out: {wall:.0f} s, {cpu:.0f} s of CPU", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        config = json.loads((LLAMA_7B / "config.json").read_text()) | TO_70B
        Path(folder, "config.json").write_text(json.dumps(config))
        large = Plan(Path(folder))
    wall, cpu = large.ways_out
    print(f"70B, with ways out: {format_size(large.ram)} of RAM, {wall:.0f} s, {cpu:.0f} s of CPU")
    slowest = max(min(plan.ways_out) for plan in plans)
    in_time = min(small.verdict) < VERDICT_SECONDS and slowest < WAYS_OUT_SECONDS
    return 0 if in_time and large.ram < RAM else 1


if __name__ == "__main__":
    sys.exit(main())
