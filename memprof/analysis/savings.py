"""Changes that would lower a run's peak, from the replays of a traced step."""

from dataclasses import dataclass

import numpy as np

from memprof.common.units import format_size
from memprof.recording.model import DeviceSeries
from memprof.recording.schema import Site, TracedStep, WhatIf

LEAST_SHARE = 0.03  # of the peak
# By cause: what is there, and what to change. Trade-offs say their price.
_WORDING = {
    "kept_outputs": (
        "`{holder}` keeps {size} alive through backward, and the program does not read it again.",
        "Take what you need from it, then `del {holder}` before backward.",
    ),
    "unused_variable": (
        "`{holder}` holds {size} that the program does not read again.",
        "`del {holder}` after its last use.",
    ),
    "pinned_base": (
        "`{holder}` is a small slice, and keeps all {size} of the tensor that it was cut from.",
        "Keep a copy of the slice instead: add `.clone()` where it is cut.",
    ),
    "retain_graph": (
        "Backward keeps {size} of activations, and no second backward was seen to use them.",
        "Remove `retain_graph=True`.",
    ),
    "late_zero_grad": (
        "The last step's gradients, {size}, stay alive through forward.",
        "Call `optimizer.zero_grad()` right after `optimizer.step()`. In Lightning, "
        "do so in your module's `optimizer_step`.",
    ),
    "zeroed_gradients": (
        "The gradients, {size}, are never freed, so they stay alive through forward.",
        "Call `optimizer.zero_grad(set_to_none=True)` right after `optimizer.step()`.",
    ),
    "untrained_gradients": (
        "A {module} gets gradients, {size}, that no optimizer applies.",
        "Call `requires_grad_(False)` on it.",
    ),
    "checkpointing": (
        "`{module}` keeps {size} of activations for backward.",
        "Run those layers through `torch.utils.checkpoint.checkpoint(layer, x, "
        "use_reentrant=False)`, or set `gradient_checkpointing=True` in Trainer. It costs a second "
        "forward pass of them.",
    ),
    "chunked_loss": (
        "The logits and their copies in the loss take {size}.",
        "Compute the output layer and the loss in eight or more checkpointed chunks of tokens, or "
        "fused, as `use_liger_kernel=True` does in Trainer. The model then returns no logits.",
    ),
    "fused_optimizer": (
        "{module}'s update makes {size} of temporary copies.",
        'Pass `fused=True` to {module}, or set `optim="adamw_torch_fused"` in Trainer. Results can '
        "differ in the last bits.",
    ),
    "8bit_optimizer": (
        "{module}'s moments would take {size} less in 8 bits.",
        'Use `bitsandbytes.optim.{module}8bit`, or set `optim="adamw_bnb_8bit"` in Trainer. The '
        "moments are then rounded, and its checkpoints do not load into {module}.",
    ),
    "attention_scores": (
        "Attention's scores for every pair of positions take {size}.",
        "Use `torch.nn.functional.scaled_dot_product_attention`: in transformers, "
        '`attn_implementation="sdpa"`, and for `nn.MultiheadAttention`, `need_weights=False`. '
        "The attention weights can then not be read.",
    ),
    "attention_mask": (
        "Attention's masks take {size}.",
        "If the mask is only causal, pass `is_causal=True` in its place. For padding or packing, "
        'use a kernel that takes lengths, as `attn_implementation="flash_attention_2"` does in '
        "transformers; it needs the flash-attn package and 16-bit precision.",
    ),
    "mixed_precision": (
        "The {size} of activations that backward needs are all float32.",
        'Run forward and the loss under `torch.autocast("cuda", torch.bfloat16)`, or set '
        '`bf16=True` in Trainer or `precision="bf16-mixed"` in Lightning. Products are then less '
        "precise. Before Ampere, use float16 with a `GradScaler`.",
    ),
}


@dataclass
class Saving:
    """Not a finding: a healthy run has savings too."""

    cause: str
    bytes: int  # how far the run's peak would fall
    sites: list[Site]
    holder: str | None
    summary: str
    fix: str


def savings_of(step: TracedStep, series: DeviceSeries) -> list[Saving]:
    """Largest first. Each is for that change alone, so they do not add up."""
    peak = max(int(phase.peak_allocated.max()) for phase in series.phases.values())
    savings = []
    for change in step.what_ifs:
        fall = peak - _peak_after(change, step, series)
        if change.cause in _WORDING and fall >= LEAST_SHARE * peak:
            words = {**vars(change), "size": format_size(change.size)}
            summary, fix = (text.format_map(words) for text in _WORDING[change.cause])
            savings.append(Saving(change.cause, fall, change.sites, change.holder, summary, fix))
    return sorted(savings, key=lambda saving: -saving.bytes)


def _peak_after(change: WhatIf, step: TracedStep, series: DeviceSeries) -> int:
    """The highest that any phase of any step would then reach."""
    applies = np.ones(len(series) + 2, dtype=bool)  # by row, from set-up to an unfinished step
    if change.is_resident and 0 < step.row <= len(series):
        # The tensors came at some point, and only the steps that had them get lower.
        applies[1:-1] = series.floor >= series.floor[step.row - 1] - change.size / 2
    first = int(np.argmax(applies[1:]))
    highest = 0
    for name, phase in series.phases.items():
        like = "optimizer_step" if name == "optimizer_init" and name not in change.falls else name
        fall = change.falls.get(like, change.size * change.is_resident)
        is_lower = applies[np.clip(phase.rows + 1, 0, len(applies) - 1)] & (phase.rows >= 0)
        if change.is_resident and name == "other":  # in which they may have been loaded and used
            is_lower &= phase.rows != first
        highest = max(highest, int((phase.peak_allocated - fall * is_lower).max()))
    return highest
