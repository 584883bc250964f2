"""What to change after a failed allocation: one rule for recordings, logs and snapshots.

The result is fields. `memprof.oom.text` turns them into sentences.
"""

from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from memprof.common.units import format_size
from memprof.oom.cause import is_capped
from memprof.oom.message import OomSizes

# What a run may already be doing about memory. Recordings store these names.
SHARDED_WEIGHTS = "sharded_weights"  # FSDP or ZeRO-3, which shard everything else too
SHARDED_OPTIMIZER = "sharded_optimizer"
OFFLOAD = "offload"
LORA = "lora"
OPTIMIZER_8BIT = "8bit_optimizer"
FUSED_OPTIMIZER = "fused_optimizer"
CHECKPOINTING = "checkpointing"
HALF_COMPUTE = "16bit_compute"
HALF_WEIGHTS = "16bit_weights"
QUANTIZED = "quantized"
EXPANDABLE_SEGMENTS = "expandable_segments"
REDUCED_LOGITS = "reduced_logits"

BatchVerdict = Literal["can help", "cannot help", "is unlikely to help", "is not needed"]


class Remedy(NamedTuple):
    """One change, as a clause that starts with its verb."""

    text: str
    measure: str | None = None  # it is not offered to a run that has this
    needs: str | None = None  # nor to one that lacks this


@dataclass(frozen=True, kw_only=True)
class OomFacts:
    """What is known of a failure. A log fills in little of it, and a recording most."""

    cause: str
    phase: str | None = None
    figures: OomSizes = field(default_factory=OomSizes)
    measures: frozenset[str] = frozenset()
    is_rocm: bool = False
    library: str | None = None  # who asked, if not PyTorch's allocator
    trains_on_host: bool = False
    uses_trainer: bool = False
    batch_size: int | None = None
    eval_batch_setting: int | None = None  # Trainer's
    state_bytes: int = 0  # weights, gradients and optimizer state, once they all exist
    keeps_outputs: bool = False  # of earlier evaluation batches, enough to be the cause
    kept_bytes: int | None = None
    gradients_on: bool = False  # in an evaluation
    builds_attention_scores: bool = False

    @property
    def state_cannot_fit(self) -> bool:
        figures = self.figures
        rooms = [figures.limit]
        if figures.reserved is not None and figures.free is not None:
            rooms.append(figures.reserved + figures.free)  # without the context
        return any(room and self.state_bytes > room for room in rooms)


@dataclass(frozen=True)
class Advice:
    remedies: tuple[Remedy, ...]  # alternatives, the best first
    smaller_batch: BatchVerdict | None = None
    because: str | None = None  # why that verdict
    first: str | None = None  # what to check before any of the remedies
    otherwise: tuple[Remedy, ...] = ()  # if batch size 1 fails too
    remark: str | None = None


_SHARD = Remedy("shard the model (FSDP, ZeRO-3)", SHARDED_WEIGHTS)
_MORE_GPUS = Remedy("use more GPUs", needs=SHARDED_OPTIMIZER)
_LORA = Remedy("train fewer parameters (LoRA)", LORA)
_QUANTIZE = Remedy("quantize the frozen weights (QLoRA)", QUANTIZED, needs=LORA)
_8BIT = Remedy("use an 8-bit optimizer", OPTIMIZER_8BIT)
_OFFLOAD = Remedy("offload the optimizer's state", OFFLOAD)
_CHECKPOINT = Remedy("turn on activation checkpointing", CHECKPOINTING)
_MORE_RAM = Remedy("give the job more RAM")
_LESS_MODEL = (_MORE_GPUS, _SHARD, _LORA, _QUANTIZE)
_LESS_STATE = (_MORE_GPUS, _8BIT, _OFFLOAD, _SHARD, _LORA, _QUANTIZE)
_LESS_ACTIVATION = (
    Remedy("lower the batch size (gradient accumulation keeps the effective one)"),
    Remedy("shorten the inputs"),
    _CHECKPOINT,
)

_ON_A_FULL_DEVICE: dict[str | None, tuple[Remedy, ...]] = {
    "setup": (
        Remedy("load the weights in 16 bits", HALF_WEIGHTS),
        Remedy("quantize the weights", QUANTIZED),
        Remedy('load checkpoints with map_location="cpu"'),
        _MORE_GPUS,
        _SHARD,
    ),
    "forward": _LESS_ACTIVATION,
    "backward": _LESS_ACTIVATION,
    "optimizer_init": _LESS_STATE,
    "optimizer_step": (
        Remedy(
            "pass fused=True (or foreach=False) to the optimizer to avoid the update's temporary "
            "copies",
            FUSED_OPTIMIZER,
        ),
        *_LESS_STATE,
    ),
    "save": (
        Remedy("save sharded checkpoints"),
        Remedy("gather the full state dict on the CPU of rank 0 only"),
    ),
    "log": (
        Remedy("log Python numbers (.item()) instead of tensors"),
        Remedy("compute metrics under torch.no_grad()"),
    ),
}
_ON_A_FULL_HOST: dict[str | None, tuple[Remedy, ...]] = {
    "setup": (
        Remedy("load the model in 16 bits", HALF_WEIGHTS),
        Remedy(
            "load it on one rank only or straight into shards (FSDP's cpu_ram_efficient_loading, "
            "ZeRO-3's zero.Init)"
        ),
    ),
    "optimizer_init": (
        Remedy("use ZeRO-3 or FSDP in 16 bits without offload", SHARDED_WEIGHTS),
        Remedy("turn offload off", needs=OFFLOAD),
        Remedy("run fewer ranks on each node"),
        _LORA,
    ),
    "eval": (
        Remedy("lower the evaluation batch size"),
        Remedy(
            "reduce predictions before they pile up in host RAM (preprocess_logits_for_metrics in "
            "Trainer)",
            REDUCED_LOGITS,
        ),
    ),
    "save": (Remedy("save sharded checkpoints instead of gathering the whole model in host RAM"),),
}
_ON_ANY_FULL_HOST = (
    Remedy("use smaller batches or fewer DataLoader workers"),
    Remedy("look for data that piles up in host RAM"),
)
_WHAT_FILLS_THE_HOST = {
    "setup": "Each rank loads its own copy of the model into host RAM.",
    "optimizer_init": "Each rank builds fp32 copies of the parameters in host RAM, and offload "
    "keeps the optimizer's state there.",
}
_WHY_NO_BATCH_HELPS: dict[str | None, str] = {
    "setup": "no batch has run yet",
    "optimizer_init": "optimizer state depends only on the trainable parameters",
    "optimizer_step": "activations are freed before the update",
    "save": "no batch is in memory while saving",
}
_LAST_RESORT = Remedy("use a device with more memory")


def advise(facts: OomFacts) -> Advice:
    """Nothing is advised that the run is known to do already."""
    advice = _by_cause(facts)
    return replace(
        advice,
        remedies=_not_taken(advice.remedies, facts) or (_LAST_RESORT,),
        otherwise=_not_taken(advice.otherwise, facts),
    )


def expandable_segments_setting(backend: str = "cuda", is_rocm: bool = False) -> str:
    """CUDA's old name wins over the new one, so it is the safe one to set."""
    prefix = "HIP_" if is_rocm else "CUDA_" if backend == "cuda" else ""
    return f"PYTORCH_{prefix}ALLOC_CONF=expandable_segments:True"


def _not_taken(remedies: tuple[Remedy, ...], facts: OomFacts) -> tuple[Remedy, ...]:
    taken = {*facts.measures}
    if SHARDED_WEIGHTS in taken:
        taken.add(SHARDED_OPTIMIZER)
    return tuple(r for r in remedies if r.measure not in taken and r.needs in (None, *taken))


def _by_cause(facts: OomFacts) -> Advice:
    if facts.cause in ("fragmentation", "other_process"):
        advice = _for_fragmentation(facts) if facts.cause == "fragmentation" else _FOR_A_NEIGHBOUR
        fit = "these tensors fit on the device"
        return replace(advice, smaller_batch="is not needed", because=fit)
    if facts.cause == "host_oom" and not facts.trains_on_host:
        remedies = (*_ON_A_FULL_HOST.get(facts.phase, _ON_ANY_FULL_HOST), _MORE_RAM)
        because = _WHY_NO_BATCH_HELPS.get(facts.phase)
        first = _WHAT_FILLS_THE_HOST.get(facts.phase or "")
        return Advice(remedies, "cannot help" if because else None, because, first)
    advice = _for_a_full_device(facts)
    if facts.builds_attention_scores:
        advice = replace(advice, remark=_ATTENTION_REMARK)
    if facts.cause == "unknown":
        first = "Check that no other process uses the device. Otherwise it is full."
        return replace(advice, first=first)
    if facts.cause == "capacity" and is_capped(facts.figures) and facts.phase != "eval":
        return replace(advice, first="Raise the cap of set_per_process_memory_fraction if you can.")
    return advice


_ATTENTION_REMARK = (
    "Attention scores grow with the square of the length: use scaled_dot_product_attention "
    '(attn_implementation="sdpa") or flash attention, which never store them.'
)
_FOR_A_NEIGHBOUR = Advice(
    (
        Remedy("find the other process with nvidia-smi (or your vendor's tool) and stop it"),
        Remedy("choose a free device"),
    ),
    remark="If it is a rank of this job, set each rank's device before any other GPU call, and "
    'load checkpoints with map_location="cpu".',
)


def _for_fragmentation(facts: OomFacts) -> Advice:
    if facts.library:
        text = f"call torch.cuda.empty_cache() first: {facts.library} cannot use PyTorch's cache"
        return Advice((Remedy(text),))
    setting = expandable_segments_setting(facts.figures.backend, facts.is_rocm)
    return Advice(
        (
            Remedy(f"set {setting} before the program starts", EXPANDABLE_SEGMENTS),
            Remedy("pad batches to a few fixed shapes"),
        )
    )


def _for_a_full_device(facts: OomFacts) -> Advice:
    phase, size, limit = facts.phase, facts.batch_size, facts.figures.limit
    if phase in _WHY_NO_BATCH_HELPS:
        return Advice(_ON_A_FULL_DEVICE[phase], "cannot help", _WHY_NO_BATCH_HELPS[phase])
    if phase == "log":
        return Advice(_ON_A_FULL_DEVICE[phase])
    if facts.keeps_outputs and not facts.gradients_on:
        return _for_kept_outputs(facts)
    if phase not in ("forward", "backward", "eval"):
        return Advice((Remedy("lower the batch size"),), otherwise=_LESS_MODEL)
    if size and limit and (facts.figures.requested or 0) > size * limit:
        return Advice(
            (Remedy("shorten the inputs"), Remedy("compute that tensor in chunks")),
            "is unlikely to help",
            "one example's share of the request would not fit",
            first="Check the sizes on the failing line: a wrong one, or a broadcast such as "
            "[n, 1] against [n], makes such a tensor. They may also be right.",
        )
    if phase == "eval":
        return _for_evaluation(facts)
    if facts.state_cannot_fit:
        state = format_size(facts.state_bytes)
        because = f"weights, gradients and optimizer state alone need {state}"
        return Advice(_LESS_STATE, "cannot help", because)
    if size == 1:
        lighter = _CHECKPOINT, _LESS_ACTIVATION[1], Remedy("compute in 16 bits", HALF_COMPUTE)
        more_room = _LESS_STATE if CHECKPOINTING in facts.measures else ()
        return Advice((*lighter, *more_room), "cannot help", "it is already 1")
    return Advice(_LESS_ACTIVATION, "can help", otherwise=_LESS_MODEL * (phase == "backward"))


def _for_kept_outputs(facts: OomFacts) -> Advice:
    amount = f"{format_size(facts.kept_bytes)} of " if facts.kept_bytes else ""
    because = f"{amount}earlier batches' outputs {'is' if amount else 'are'} being kept"
    if not facts.uses_trainer:
        remedy = Remedy("reduce each batch's output to what the metric needs before keeping it")
        return Advice((remedy,), "cannot help", because)
    remedies = (
        Remedy(
            "pass `preprocess_logits_for_metrics` to Trainer to keep less of each batch, such as "
            "the logits' argmax",
            REDUCED_LOGITS,
        ),
        Remedy("make `preprocess_logits_for_metrics` return less", needs=REDUCED_LOGITS),
        Remedy("use `batch_eval_metrics=True`"),
        Remedy("set `eval_accumulation_steps` to move the outputs to host RAM"),
    )
    return Advice(remedies, "cannot help", because)


def _for_evaluation(facts: OomFacts) -> Advice:
    size, setting = facts.batch_size, facts.eval_batch_setting
    if facts.gradients_on:
        text = "evaluate under `torch.no_grad()`: gradients are on, so every activation is kept"
        return Advice((Remedy(text),), "is not needed")
    if size == 1:
        remedy = Remedy("truncate or split the evaluation inputs")
        return Advice((remedy,), "cannot help", "it is already 1")
    if setting is not None:
        text = f"lower `per_device_eval_batch_size` (it is {setting})"
        remark = "`per_device_train_batch_size` has no effect here."
    elif size is not None:
        text, remark = f"evaluate in smaller batches than {size:,}", None
    else:
        text = "lower the evaluation batch size (per_device_eval_batch_size in Trainer)"
        remark = (
            "The training batch size has no effect here. Evaluate under torch.no_grad(), and keep "
            "no logits on the GPU."
        )
    return Advice((Remedy(text),), "can help", "if it is the evaluation batch", remark=remark)
