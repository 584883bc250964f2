"""Turns a CUDA snapshot's live blocks and recent events into each block's lifetime."""

from typing import Any

from memprof.sources.cuda_history import live_blocks, python_stack
from memprof.sources.cudnn_trials import is_trial
from memprof.sources.source import ALIVE, Block, Stack, Trace


def trace_from(snapshot: dict[str, Any], device: int, now: int, since: int) -> Trace:
    """Undoes the events one by one, back to allocation number `since` or the oldest event."""
    stacks: dict[tuple[int, ...], Stack] = {}

    def stack_of(entry: dict[str, Any]) -> Stack:
        frames = entry.get("frames", ())
        key = tuple(map(id, frames))  # torch shares one dictionary among equal frames
        if key not in stacks:
            stacks[key] = python_stack(frames)
        return stacks[key]

    segments = [s for s in snapshot["segments"] if s["device"] == device]
    unborn = {
        b["address"]: Block(b["address"], b["requested_size"], stack_of(b), 0, ALIVE)
        for b in live_blocks(segments)
    }
    traces = snapshot.get("device_traces", [])
    events: list[dict[str, Any]] = traces[device] if device < len(traces) else []
    blocks: list[Block] = []
    moment = now
    for at in range(len(events) - 1, -1, -1):
        event = events[at]
        if event["action"] == "alloc":
            if moment <= since:
                break
            block = unborn.pop(event["addr"], None)
            if block is not None and not is_trial(events[at : at + 4]):
                blocks.append(block._replace(born=moment, stack=block.stack or stack_of(event)))
            moment -= 1
        elif event["action"] == "free_requested":
            unborn[event["addr"]] = Block(event["addr"], event["size"], stack_of(event), 0, moment)
        elif event["action"] == "oom" and moment == now:
            # These were alive when the request failed, and were freed as the error unwound.
            unborn = {a: b._replace(died=max(b.died, now + 1)) for a, b in unborn.items()}
    return Trace([*unborn.values(), *reversed(blocks)], moment, now)
