"""One side of overhead.py: trains a small GPT-2 under one tool, a step for each line of input."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

Step = Callable[[], None]
MICRO_BATCHES = 4  # of a step under Trainer


class Size(NamedTuple):
    layers: int
    width: int
    batch: int
    length: int
    steps: int


SIZES = {
    "10ms": Size(2, 64, 4, 32, 1200),
    "200ms": Size(4, 256, 4, 128, 80),
    "launch-bound": Size(12, 768, 4, 128, 400),  # a GPU waits for the host
    "trainer": Size(12, 768, 4, 128, 300),  # the same, with accumulation and varied lengths
    "cudnn-tuned": Size(12, 768, 4, 128, 400),  # launch-bound, with `cudnn.benchmark` on
    "gpu-bound": Size(12, 768, 16, 1024, 60),
}
USUAL_SIZES = {
    "cpu": ["10ms", "200ms"],
    "null": ["launch-bound", "trainer"],
    "cuda": ["launch-bound", "trainer", "gpu-bound"],
}


def inside(make_context: Callable[[], Any], step: Step) -> Step:
    def wrapped() -> None:
        with make_context():
            step()

    return wrapped


def plain(step: Step, model: Any, optimizer: Any) -> Iterator[Step]:
    yield step


def memprof(step: Step, model: Any, optimizer: Any) -> Iterator[Step]:
    import memprof

    with memprof.profile():
        yield step


def mem_tracker(step: Step, model: Any, optimizer: Any) -> Iterator[Step]:
    from torch.distributed._tools.mem_tracker import MemTracker

    tracker = MemTracker()
    tracker.track_external(model, optimizer)

    def tracked() -> None:
        step()
        tracker.reset_mod_stats()

    with tracker:
        yield tracked


def trainer_metrics(step: Step, model: Any, optimizer: Any) -> Iterator[Step]:
    """What `skip_memory_metrics=False` runs around `train()`. It goes by its caller's name."""
    from transformers.trainer_utils import TrainerMemoryTracker

    def train() -> Iterator[Step]:
        tracker = TrainerMemoryTracker(skip_memory_metrics=False)
        tracker.start()
        try:
            yield step
        finally:
            tracker.stop_and_update_metrics({})

    yield from train()


def torch_profiler(step: Step, model: Any, optimizer: Any) -> Iterator[Step]:
    """Collecting only: reading the events back costs more."""
    import torch

    with torch.profiler.profile(profile_memory=True):
        yield step
        os._exit(0)  # parsing the trace takes minutes


def stormlog(step: Step, model: Any, optimizer: Any) -> Iterator[Step]:
    if model.device.type == "cpu":
        from stormlog.cpu_profiler import CPUMemoryTracker as Tracker
    else:
        from stormlog.tracker import MemoryTracker as Tracker
    tracker = Tracker()
    tracker.start_tracking()
    yield step
    tracker.stop_tracking()


def traceml(step: Step, model: Any, optimizer: Any) -> Iterator[Step]:
    """Its aggregator is another process, on loopback, whose time is not counted."""
    import traceml_ai

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [os.path.join(os.path.dirname(sys.executable), "traceml"), "serve", "--mode=summary"]
    command += ["--aggregator-bind-host=127.0.0.1", f"--aggregator-port={port}"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as server:
        try:
            traceml_ai.init(
                aggregator_host="127.0.0.1",
                aggregator_port=port,
                connect_timeout_sec=60,
                on_missing_aggregator="raise",
            )
            yield inside(lambda: traceml_ai.trace_step(model), step)
        finally:
            server.kill()


TOOLS = {
    "plain": plain,
    "memprof": memprof,
    "memprof-leak": memprof,
    "MemTracker": mem_tracker,
    "Trainer-metrics": trainer_metrics,
    "torch.profiler": torch_profiler,
    "stormlog": stormlog,
    "traceml": traceml,
}


def under_trainer(tool: str, model: Any, size: Size, step_ended: Callable[[], bool]) -> Step:
    """Returns a function that trains until `step_ended` is false, on batches of varied length."""
    import torch
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Lockstep(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            control.should_training_stop = not step_ended()

    def collate(rows: list[Any]) -> dict[str, Any]:
        tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return {"input_ids": tokens, "labels": tokens}

    lengths = torch.randint(8, size.length + 1, (4000,)).tolist()
    arguments = TrainingArguments(
        "output",
        max_steps=10**6,
        per_device_train_batch_size=size.batch,
        gradient_accumulation_steps=MICRO_BATCHES,
        logging_steps=50,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=model.device.type == "cpu",
    )
    callbacks: list[TrainerCallback] = [Lockstep()]
    if tool.startswith("memprof"):  # the peers' environment does not have it
        from memprof import MemProfCallback

        callbacks.insert(0, MemProfCallback())
    rows = [torch.randint(1000, (length,)) for length in lengths]
    return Trainer(model, arguments, collate, rows, callbacks=callbacks).train


def main(tool: str, size_name: str, where: str, leak: str = "") -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # tools print
    has_gpu = where == "cuda"
    device = "cpu" if where == "cpu" else "cuda"
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    # After the imports, which then start threads as in any job. With none, malloc takes no locks.
    if not has_gpu:
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = size_name == "cudnn-tuned"
    size = SIZES[size_name]
    shape = {"n_layer": size.layers, "n_embd": size.width, "n_head": 4, "vocab_size": 1000}
    model = GPT2LMHeadModel(GPT2Config(use_cache=False, **shape)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.randint(1000, (size.batch, size.length), device=device)
    kept = []

    def step() -> None:
        output = model(tokens, labels=tokens)
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if leak:
            kept.append(output.logits.detach().mean(1))

    wall = started = 0.0

    def wait_for_turn() -> bool:
        nonlocal started
        line, started = sys.stdin.readline(), time.perf_counter()
        return bool(line)

    def step_ended() -> bool:
        nonlocal wall
        if has_gpu:
            torch.cuda.synchronize()
        wall += time.perf_counter() - started
        print(wall if has_gpu else time.process_time(), file=answers, flush=True)
        return wait_for_turn()

    work = under_trainer(tool, model, size, step_ended) if size_name == "trainer" else step
    with contextlib.contextmanager(TOOLS[tool])(work, model, optimizer) as measured:
        goes_on = wait_for_turn()
        while goes_on:
            measured()
            goes_on = work is step and step_ended()


if __name__ == "__main__":
    main(*sys.argv[1:])
