"""What to change after a failed allocation, where a recording knows more than the message does."""

import re

from memprof.analysis.oom_cause import NEARLY_FULL, advice, smaller_batch_helps
from memprof.analysis.oom_words import fit_verdict
from memprof.analysis.settings import EVAL_BATCH, uses_checkpointing
from memprof.oom_message import Figures
from memprof.recording.model import Recording
from memprof.recording.schema import Failure
from memprof.units import format_size

_LESS_STATE = (
    "Use an 8-bit optimizer, shard the model over more devices (FSDP, ZeRO-3), offload the "
    "optimizer, or train fewer parameters (LoRA)."
)
_WRONG_SIZE = (
    "Check the sizes on the failing line: a wrong one, or a broadcast such as [n, 1] against [n], "
    "makes such a tensor. If they are right, shorten the inputs or compute it in chunks."
)
_WHY_NOT = {
    "setup": "no batch has run yet",
    "optimizer_init": "optimizer state depends only on the trainable parameters",
    "optimizer_step": "activations are freed before the update",
    "save": "no batch is in memory while saving",
}


def advise(
    failure: Failure, figures: Figures, cause: str, recording: Recording
) -> tuple[str | None, str]:
    """Whether a smaller batch can help, in words, and the fix."""
    phase = failure.phase
    if cause == "host_oom" and failure.composition is not None:
        cause = "capacity"  # training runs on the CPU, so the host is the device
    fix = advice(cause, phase, figures)
    if cause in ("fragmentation", "other_process"):
        return "is not needed: these tensors fit on the device.", fix
    if cause == "host_oom" or smaller_batch_helps(cause, phase) is None:
        return (f"cannot help: {_WHY_NOT[phase]}." if phase in _WHY_NOT else None), fix
    if phase in _WHY_NOT:
        fix = re.sub(r"A smaller batch cannot help[^.]*\. ", "", fix)  # it has a row of its own
        return f"cannot help: {_WHY_NOT[phase]}.", fix
    if _dwarfs_the_device(failure, figures):
        return "is unlikely to help: one example's share of the request would not fit.", _WRONG_SIZE
    if phase == "eval":
        return _for_evaluation(failure, figures, recording)
    if state_cannot_fit(failure, figures):
        state = format_size(_state_bytes(failure))
        why = f"weights, gradients and optimizer state alone need {state}"
        return f"cannot help: {why}.", _LESS_STATE
    if _batch_size(failure) == 1:
        return "cannot help: it is already 1.", _at_batch_size_one(recording)
    return "can help.", fix


def state_cannot_fit(failure: Failure, figures: Figures) -> bool:
    limit = _limit(figures)
    return limit is not None and _state_bytes(failure) > limit


def state_rows(failure: Failure, figures: Figures, recording: Recording) -> list[tuple[str, str]]:
    """What no batch size changes, where the optimizer had yet to create its part."""
    filled, limit, settings = failure.composition, _limit(figures), recording.settings
    is_creating = failure.phase == "optimizer_init"
    if is_creating and "zero_stage" in settings and failure.optimizer is None:
        text = "DeepSpeed was building its flat buffers and fp32 master weights."
        return [("state", f"{text} Gradients and the optimizer's own state come on top of those.")]
    if filled is None or not failure.state_to_come:
        return []
    state = _state_bytes(failure)
    if not is_creating and not (limit and state > NEARLY_FULL * limit):
        return []
    lines = [
        f"{failure.optimizer or 'Adam'} {'was creating' if is_creating else 'will create'} two "
        f"moments per parameter, {format_size(failure.state_to_come)} more. With them, weights, "
        f"gradients and optimizer state need {format_size(state)} here."
    ]
    if not failure.trainable:
        return [("state", lines[0])]
    update = 0 if failure.is_fused else failure.trainable  # foreach makes a copy of a moment
    if limit and settings.get("fsdp"):
        lines += _by_device_count(state, update, limit, recording.header.world_size)
    savings = [
        f"fused=True saves {format_size(update)} in the update" if update else None,
        f"an 8-bit optimizer saves at least {format_size(_saved_by_8_bits(failure, recording))}",
        f"LoRA saves nearly {format_size(3 * failure.trainable)}",
    ]
    text = ", ".join(filter(None, savings))
    return [("state", "\n".join(lines)), ("savings", f"On this device, {text}.")]


def _saved_by_8_bits(failure: Failure, recording: Recording) -> int:
    """Moments are as wide as the weights, which have 16 bits unless more are known."""
    moments = 2 * (failure.trainable or 0)
    return moments * 3 // 4 if recording.settings.get("weight_dtype") == "float32" else moments // 2


def _by_device_count(state: int, update: int, limit: int, ranks: int) -> list[str]:
    """The same shards over more devices, up to the first count that leaves room."""
    lines = []
    for count in sorted({ranks + 1, ranks + 2, *(ranks * 2**power for power in range(1, 6))}):
        each, peak = state * ranks / count, (state + update) * ranks / count
        verdict = fit_verdict(peak, limit)
        if verdict != "too much":
            in_update = f", {format_size(peak)} in the update" if update else ""
            lines.append(f"Over {count} devices: {format_size(each)}{in_update}: {verdict}")
        if verdict == "fits":
            break
    return lines


def _for_evaluation(failure: Failure, figures: Figures, recording: Recording) -> tuple[str, str]:
    settings, filled = recording.settings, failure.composition
    if failure.gradients_on:
        fix = "Evaluate under `torch.no_grad()`: gradients are on, so every activation is kept."
        return "is not needed.", fix
    requested = figures.requested or 0
    # Joining the pile asks for all of it again.
    if failure.piled and 2 * failure.piled >= max(filled.activations if filled else 0, requested):
        why = (
            f"cannot help: {format_size(failure.piled)} of earlier batches' outputs is being kept."
        )
        if settings.get("framework") != "Trainer":
            return why, "Reduce each batch's output to what the metric needs before keeping it."
        return why, (
            "Pass `preprocess_logits_for_metrics` to Trainer to keep less of each batch, such as "
            "the logits' argmax, or use `batch_eval_metrics=True`."
        )
    if (size := _batch_size(failure)) == 1:
        return "cannot help: it is already 1.", "Truncate or split the evaluation inputs."
    smaller = "can help, if it is the evaluation batch."
    if EVAL_BATCH in settings:
        return smaller, (
            f"Lower `{EVAL_BATCH}` (it is {settings[EVAL_BATCH]}). "
            "`per_device_train_batch_size` has no effect here."
        )
    return smaller, f"Evaluate in smaller batches{f' than {size:,}' if size else ''}."


def _at_batch_size_one(recording: Recording) -> str:
    if uses_checkpointing(recording.settings):
        return f"Shorten the inputs. Or make room: {_LESS_STATE[0].lower()}{_LESS_STATE[1:]}"
    return "Turn on activation checkpointing, shorten the inputs, or compute in 16 bits."


def _dwarfs_the_device(failure: Failure, figures: Figures) -> bool:
    size, limit = _batch_size(failure), _limit(figures)
    return bool(size and limit and (figures.requested or 0) > size * limit)


def _batch_size(failure: Failure) -> int | None:
    """The first dimension, if every input of two or more dimensions agrees on it."""
    sizes = {shape[0] for shape in failure.shapes.values() if len(shape) > 1}
    return sizes.pop() if len(sizes) == 1 else None


def _state_bytes(failure: Failure) -> int:
    filled = failure.composition
    if filled is None:
        return 0
    gradients = max(filled.gradients, failure.trainable or 0)
    return filled.parameters + gradients + filled.optimizer_state + (failure.state_to_come or 0)


def _limit(figures: Figures) -> int | None:
    return min(filter(None, (figures.allowed, figures.capacity)), default=None)
