"""Why an allocation failed and what to change: one rule for logs, snapshots and live runs."""

from memprof.oom_message import Figures
from memprof.units import GIB, MIB, format_size

# The most that the driver's context and its libraries ordinarily take.
CONTEXT = 3 * GIB // 2
# The driver refuses requests somewhat before its free figure reaches zero.
DRIVER_SLACK = 256 * MIB
NEARLY_FULL = 0.85

_LESS_STATE = "shard the model (FSDP, ZeRO-3), or train fewer parameters (LoRA)"
_LESS_ACTIVATION = (
    "Lower the batch size (gradient accumulation keeps the effective one) or the sequence "
    "length, or turn on activation checkpointing."
)
_CAPACITY_ADVICE = {
    "setup": "A smaller batch cannot help: none has run yet. Load the weights in 16 bits or "
    'quantized, load checkpoints with map_location="cpu", or shard the model (FSDP, ZeRO-3).',
    "forward": _LESS_ACTIVATION,
    "backward": f"{_LESS_ACTIVATION} If batch size 1 fails too, the gradients do not fit: "
    f"{_LESS_STATE}.",
    "optimizer_init": "A smaller batch cannot help: optimizer state depends only on the trainable "
    "parameters. Use an 8-bit optimizer, offload the state, spread it over more GPUs, "
    f"{_LESS_STATE}.",
    "optimizer_step": "A smaller batch cannot help: activations are freed by now. Pass fused=True "
    "(or foreach=False) to the optimizer to avoid the update's temporary copies, use an 8-bit "
    f"optimizer, {_LESS_STATE}.",
    "eval": "Lower the evaluation batch size (per_device_eval_batch_size in Trainer); the training "
    "batch size has no effect here. Evaluate under torch.no_grad(), and keep no logits on the GPU.",
    "save": "A smaller batch cannot help. Save sharded checkpoints, or gather the full state dict "
    "on the CPU of rank 0 only.",
    "log": "Log Python numbers (.item()) instead of tensors, and compute metrics under "
    "torch.no_grad().",
}
_ANY_PHASE = f"Lower the batch size. If batch size 1 fails too, {_LESS_STATE}."
_HOST_ADVICE = {
    "setup": "Each rank loads its own copy of the model into host RAM. Load it in 16 bits, on one "
    "rank only or straight into shards (FSDP's cpu_ram_efficient_loading, ZeRO-3's zero.Init), "
    "or give the job more RAM.",
    "optimizer_init": "Each rank builds fp32 copies of the parameters in host RAM, and offload "
    "keeps the optimizer's state there. A smaller batch cannot help. Use ZeRO-3 or FSDP in 16 "
    "bits without offload, fewer ranks per node or LoRA, or give the job more RAM.",
    "eval": "Lower the evaluation batch size, and reduce predictions before they pile up in host "
    "RAM (preprocess_logits_for_metrics in Trainer), or give the job more RAM.",
    "save": "Save sharded checkpoints instead of gathering the whole model in host RAM, or give "
    "the job more RAM.",
}
_HOST_ANY_PHASE = (
    "Use smaller batches or fewer DataLoader workers, look for data that piles up in host RAM, "
    "or give the job more RAM."
)


def cause_of(figures: Figures) -> str:
    """capacity, fragmentation, other_process, host_oom or unknown."""
    if figures.backend == "cpu":
        return "host_oom"
    requested, limit = figures.requested, figures.allowed or figures.capacity
    if requested is None or not limit:
        return "unknown"
    if (figures.allocated or 0) + requested > limit:
        return "capacity"
    stranded, foreign = _stranded(figures), _foreign(figures)
    if stranded or foreign:
        return "other_process" if foreign > stranded else "fragmentation"
    if figures.allocated is None:
        return "unknown"
    if figures.backend == "mps" or figures.allocated + requested >= NEARLY_FULL * limit:
        return "capacity"
    if figures.reserved is None or figures.free is None:
        return "capacity" if _is_capped(figures) else "unknown"
    return "capacity" if _is_capped(figures) or _lacks_room(figures) else "unknown"


def reason(cause: str, figures: Figures) -> str:
    """The evidence for a cause, as a sentence."""
    request = format_size(figures.requested)
    if cause == "host_oom":
        return "The host's RAM ran out, not a GPU's memory."
    if cause == "fragmentation":
        return (
            f"{format_size(figures.unused)} is reserved but unused, in pieces that cannot serve "
            f"a request for {request}."
        )
    if cause == "other_process":
        share = f"{format_size(_foreign(figures))} of the device's {format_size(figures.capacity)}"
        if figures.others is None and figures.process is None:
            return f"About {share} is held outside PyTorch, most likely by another process."
        return f"Other processes hold {share}."
    if cause == "capacity":
        return _capacity_reason(figures)
    if figures.requested is not None and figures.free is not None and not _lacks_room(figures):
        return (
            f"{format_size(figures.free)} was free, which covers the request: the driver refused "
            "it, or another process held that memory a moment earlier."
        )
    return "There are too few figures to tell a full device from fragmentation or another process."


def advice(cause: str, phase: str | None, figures: Figures | None = None) -> str:
    figures = figures or Figures()
    if cause == "host_oom":
        return _HOST_ADVICE.get(phase or "", _HOST_ANY_PHASE)
    if cause == "peer_rank_died":
        return "Read the log of the rank that failed first; this error is only its consequence."
    if cause == "other_process":
        return (
            "Find the other process with nvidia-smi (or your vendor's tool) and stop it, or choose "
            "a free device. If it is a rank of this job, set each rank's device before any other "
            'GPU call, and load checkpoints with map_location="cpu".'
        )
    if cause == "fragmentation":
        variable = "PYTORCH_CUDA_ALLOC_CONF" if figures.backend == "cuda" else "PYTORCH_ALLOC_CONF"
        return (
            f"Set {variable}=expandable_segments:True before the program starts. Padding batches "
            "to a few fixed shapes also helps."
        )
    by_phase = _CAPACITY_ADVICE.get(phase or "", _ANY_PHASE)
    if cause != "capacity":
        return f"Check that no other process uses the device. Otherwise it is full. {by_phase}"
    if _is_capped(figures):
        return f"Raise the cap of set_per_process_memory_fraction if you can. {by_phase}"
    return by_phase


def smaller_batch_helps(cause: str, phase: str | None) -> bool | None:
    """Whether a smaller batch can cure the failure at all; None if that is unknown."""
    if phase in ("setup", "optimizer_init", "optimizer_step", "save"):
        return False
    return True if phase in ("forward", "backward", "eval") and cause != "peer_rank_died" else None


def _stranded(figures: Figures) -> int:
    """The unused reserve, if it covers the request and is more than every full device has."""
    unused, limit = figures.unused or 0, figures.allowed or figures.capacity or 0
    return unused if unused >= max(figures.requested or 0, min(0.03 * limit, GIB)) else 0


def _foreign(figures: Figures) -> int:
    """What other processes hold, if it is a large share and the request would fit without it."""
    if figures.capacity is None or _is_capped(figures) or not _lacks_room(figures):
        return 0
    held, share = figures.others or 0, 0.1
    inside = figures.allocated if figures.reserved is None else figures.reserved
    if figures.free is not None and figures.process is not None:
        # Processes in other containers are not listed, yet they take memory.
        unlisted = figures.capacity - figures.free - figures.process
        held = unlisted if unlisted > held + CONTEXT else held
    elif figures.free is not None and inside is not None and not held:
        held = figures.capacity - figures.free - inside - CONTEXT
        # It may be this process's own NCCL buffers, or cache that the message left out.
        share = 0.15 if figures.reserved is not None else 0.5
    fits = held + (figures.free or 0) + (figures.unused or 0) >= (figures.requested or 0)
    return held if fits and held >= share * figures.capacity else 0


def _lacks_room(figures: Figures) -> bool:
    return figures.free is None or figures.free < (figures.requested or 0) + DRIVER_SLACK


def _is_capped(figures: Figures) -> bool:
    held = figures.reserved or figures.allocated or 0
    return figures.allowed is not None and held + (figures.requested or 0) > figures.allowed


def _capacity_reason(figures: Figures) -> str:
    requested, limit = figures.requested or 0, figures.allowed or figures.capacity or 0
    room = f"the {format_size(limit)} " + ("allowed" if figures.allowed else "on the device")
    if requested > limit or figures.allocated is None:
        return f"This one tensor is larger than {room}."
    text = f"Live tensors hold {format_size(figures.allocated)} of {room}"
    outside = (figures.process or 0) - (figures.reserved or figures.allocated)
    if outside > max(CONTEXT, 0.1 * limit):
        text += f", and this process holds {format_size(outside)} more outside PyTorch's allocator"
    if requested >= 0.1 * limit:
        text += f", and this one tensor needs {requested / limit:.0%} of it"
    if not figures.unused or figures.free is None or figures.allowed:
        return f"{text}."
    spare = figures.free + figures.unused - requested
    verdict = "are unlikely to cure it" if spare > 0 else "are no cure"
    outcome = f"leave only {format_size(spare)} to spare" if spare > 0 else "not be enough"
    return (
        f"{text}. Allocator settings {verdict}: recovering the whole unused reserve "
        f"({format_size(figures.unused)}) would {outcome}."
    )
