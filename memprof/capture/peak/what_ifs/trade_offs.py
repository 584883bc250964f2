"""Changes to checkpointing, the loss and the optimizer, which cost time or precision."""

import math
from collections import defaultdict
from collections.abc import Iterator

from memprof.capture.peak.step_log import Call
from memprof.capture.peak.what_ifs.step import Change, Replaced, Step

LOSS_CHUNKS = 8
# bitsandbytes keeps a byte for each item and a float for each 256, but small tensors in fp32.
EIGHT_BIT_BYTES, LEAST_EIGHT_BIT_ITEMS = 1 + 4 / 256, 4096


def checkpointing(step: Step) -> Iterator[Change]:
    """Of the repeated layers that keep most. Each is run again when backward reaches it."""
    layers: dict[str, list[Call]] = defaultdict(list)
    for call in step.calls:
        if (name := step.naming.module_names.get(call.module, "")).endswith(".*"):
            layers[name].append(call)
    kept = {
        name: [(call, step.kept_by(call)) for call in calls]
        for name, calls in layers.items()
        if len(calls) > 1
    }
    name = max(kept, key=lambda n: sum(b.size for _, bs in kept[n] for b in bs), default="")
    replaced = {}
    for call, blocks in kept.get(name, []):
        starts = [step.runs[n][0] for n in range(call.first_node, call.last_node) if n in step.runs]
        for block in blocks if starts else ():
            if not step.is_held(block):
                first_time = block._replace(died=call.end[step.device])
                replaced[block] = [first_time, block._replace(born=min(starts) + 1)]
    yield Change("checkpointing", step.in_every_micro_batch(replaced), module=name)


def chunked_loss(step: Step) -> Iterator[Change]:
    """The logits, their fp32 copy, the softmax and their gradients all have one number of items."""
    if step.log.logits is None or step.log.logits[0][0] != step.device:
        return
    if step.log.calls_with_logits > 2:  # more than a policy and its reference: chunks already
        return
    batch, length, width = step.log.logits[1]
    counts = (batch * length * width, batch * (length - 1) * width)  # labels are shifted by one
    sizes = {count * item_bytes for count in counts for item_bytes in (2, 4)}
    replaced = {
        block: [block._replace(size=math.ceil(block.size / LOSS_CHUNKS))]
        for block in step.blocks
        if block.size in sizes
        and (block.born <= step.start or step.phases.at(block.born) in ("forward", "backward"))
        and step.naming.label(block).category not in ("parameters", "gradients", "optimizer_state")
    }
    # A chunk is gone before the next is made, so none stays for backward or after it.
    for block, parts in replaced.items():
        if block.died > step.phases.end_of(max(block.born, step.backward + 1)):
            parts.clear()
    yield Change("chunked_loss", step.in_every_micro_batch(replaced) | replaced)


def fused_optimizer(step: Step) -> Iterator[Change]:
    if name := step.evidence.unfused_optimizer:
        yield Change("fused_optimizer", {b: [] for b in step.optimizer_temporaries()}, module=name)


def eight_bit_optimizer(step: Step) -> Iterator[Change]:
    """Its update is fused too."""
    if not step.is_on_gpu:
        return
    replaced: Replaced = {}
    for place, items in step.evidence.adam_moments.items():
        if block := step.block_at(place):
            each = EIGHT_BIT_BYTES if items >= LEAST_EIGHT_BIT_ITEMS else 4
            replaced[block] = [block._replace(size=math.ceil(items * each))]
    if replaced:
        temporaries: Replaced = {block: [] for block in step.optimizer_temporaries()}
        sites = step.sites_of(list(replaced))
        yield Change(
            "8bit_optimizer", replaced | temporaries, module=step.evidence.adam, sites=sites
        )
