"""What a recording knows about a failed allocation, beyond its message."""

from typing import Any

from memprof.allocator.settings import is_expandable
from memprof.common.units import format_size
from memprof.oom import advice
from memprof.oom.advice import OomFacts
from memprof.oom.limits import FULL_OF_TENSORS
from memprof.oom.message import OomSizes
from memprof.oom.optimizer_state import FP32, TrainingState, gpu_counts
from memprof.recording.model import Recording
from memprof.recording.schema import Failure
from memprof.recording.settings import EVAL_BATCH, uses_checkpointing


def facts_of(failure: Failure, figures: OomSizes, cause: str, recording: Recording) -> OomFacts:
    filled, settings = failure.composition, recording.settings
    # `torch.cat` copies the outputs kept so far, so they count twice.
    needed = max(filled.activations if filled else 0, figures.requested or 0)
    setting = settings.get(EVAL_BATCH)
    return OomFacts(
        cause=cause,
        phase=failure.phase,
        figures=figures,
        measures=measures_of(settings, failure),
        is_rocm="hip out of memory" in failure.message.lower(),
        library=failure.library,
        trains_on_host=filled is not None,
        uses_trainer=settings.get("framework") == "Trainer",
        batch_size=_batch_size(failure),
        eval_batch_setting=setting if type(setting) is int else None,
        state_bytes=_state_bytes(failure),
        keeps_outputs=bool(failure.piled and 2 * failure.piled >= needed),
        kept_bytes=failure.piled,
        gradients_on=failure.gradients_on,
    )


def measures_of(settings: dict[str, Any], failure: Failure | None = None) -> frozenset[str]:
    """What the run already does about memory: as its framework says, and as was seen."""
    stage, fsdp = settings.get("zero_stage"), str(settings.get("fsdp") or "")
    has_half_weights = settings.get("weight_dtype") in ("float16", "bfloat16") or (
        settings.get("zero_precision") in ("fp16", "bf16")
    )
    is_taken = {
        advice.SHARDED_WEIGHTS: stage == 3 or (fsdp and "no_shard" not in fsdp),
        advice.SHARDED_OPTIMIZER: stage,
        advice.OFFLOAD: settings.get("zero_offload") or "offload" in fsdp,
        advice.LORA: settings.get("lora_rank"),
        advice.OPTIMIZER_8BIT: "8bit" in str(settings.get("optim")),
        advice.FUSED_OPTIMIZER: failure and failure.is_fused,
        advice.CHECKPOINTING: uses_checkpointing(settings),
        advice.HALF_COMPUTE: has_half_weights or settings.get("bf16") or settings.get("fp16"),
        advice.HALF_WEIGHTS: has_half_weights,
        advice.QUANTIZED: settings.get("quantized_4bit"),
        advice.EXPANDABLE_SEGMENTS: is_expandable(str(settings.get("allocator_config"))),
        advice.REDUCED_LOGITS: settings.get("preprocess_logits_for_metrics"),
    }
    seen = failure.measures if failure else ()
    return frozenset((*seen, *(measure for measure, taken in is_taken.items() if taken)))


def state_rows(failure: Failure, facts: OomFacts, recording: Recording) -> list[tuple[str, str]]:
    """What no batch size changes, where the optimizer had yet to create its part."""
    limit, settings = facts.figures.limit, recording.settings
    is_creating = failure.phase == "optimizer_init"
    if is_creating and "zero_stage" in settings and failure.optimizer is None:
        text = "DeepSpeed was building its flat buffers and fp32 master weights."
        return [("state", f"{text} Gradients and the optimizer's own state come on top of those.")]
    if failure.composition is None or not failure.state_to_come:
        return []
    if not is_creating and not (limit and facts.state_bytes > FULL_OF_TENSORS * limit):
        return []
    # A recording that does not say has 16-bit weights, which promises the smaller saving.
    width = failure.weight_width or (FP32 if settings.get("weight_dtype") == "float32" else 2)
    state = TrainingState(facts.state_bytes, failure.trainable or 0, width, facts.measures)
    peak = state.total + state.update_copy
    lines = [
        f"{failure.optimizer or 'Adam'} {'was creating' if is_creating else 'will create'} two "
        f"moments per parameter, {format_size(failure.state_to_come)} more. With them, weights, "
        f"gradients and optimizer state need {format_size(state.total)} here"
        + (f", and {format_size(peak)} in the update." if state.update_copy else ".")
    ]
    if limit and advice.SHARDED_WEIGHTS in facts.measures:
        ranks = failure.shards or recording.header.world_size
        lines += state.spread(ranks, gpu_counts(ranks), limit)
    rows = [("state", "\n".join(lines))]
    if savings := state.savings():
        rows.append(("savings", f"On this device, {', '.join(savings)}."))
    return rows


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
