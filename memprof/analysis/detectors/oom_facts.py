"""What a recording knows about a failed allocation, beyond its message."""

from typing import Any

from memprof.allocator.settings import is_expandable
from memprof.common.units import format_size
from memprof.oom.cause import cause_of_garbage, is_garbage
from memprof.oom.context.job import Job, identify
from memprof.oom.context.options import Measure, Setting
from memprof.oom.context.settings import read_settings
from memprof.oom.facts import OomFacts
from memprof.oom.limits import FULL_OF_TENSORS
from memprof.oom.message import OomSizes, parse_message
from memprof.oom.optimizer_state import FP32, TrainingState, gpu_counts
from memprof.recording.model import Recording
from memprof.recording.schema import Failure
from memprof.recording.settings import uses_checkpointing

_TRAINS_IN = ("forward", "backward")


def facts_of(failure: Failure, figures: OomSizes, cause: str, recording: Recording) -> OomFacts:
    filled, job = failure.composition, job_of(recording, failure.phase, failure)
    # `torch.cat` copies the outputs kept so far, so they count twice.
    needed = max(filled.activations if filled else 0, figures.requested or 0)
    message = parse_message(failure.message)
    refusal = message.refusal if message else None
    is_received = job.allocation == "received_object"
    is_absurd = bool(message and message.is_absurd) or is_garbage(figures, is_received)
    cause = refusal.cause if refusal else cause
    return OomFacts(
        cause=cause_of_garbage(figures, is_received) if is_absurd else cause,
        phase=failure.phase,
        figures=figures,
        job=job,
        refusal=refusal,
        is_absurd=is_absurd,
        is_rocm="hip out of memory" in failure.message.lower(),
        library=failure.library,
        host_limit="windows" if failure.library == "Windows" else None,
        trains_on_host=filled is not None,
        batch_size=_batch_size(failure),
        state_bytes=_state_bytes(failure),
        keeps_outputs=bool(failure.piled and 2 * failure.piled >= needed),
        kept_bytes=failure.piled,
        gradients_on=failure.gradients_on,
    )


def job_of(recording: Recording, phase: str | None, failure: Failure | None = None) -> Job:
    """The command line and the recorded settings are read as a log's would be."""
    recorded = recording.settings
    printed = [f"{name}={value}" for name, value in recorded.items()]
    settings = read_settings([" ".join(recording.header.argv), *printed])
    if framework := recorded.get("framework"):
        settings.tools[str(framework)] = ""
    settings.values["world_size"] = Setting(recording.header.world_size)
    signs = dict(failure.signs) if failure else {}
    if failure and (message := parse_message(failure.message)) and message.refusal:
        signs.setdefault(message.refusal.tool, "")
    if failure and (_batch_size(failure) or 0) > 1:  # then a 1 in the settings is another batch's
        for name in ("batch", "eval_batch"):
            if name in settings.values and settings.values[name].value == 1:
                del settings.values[name]
    if failure and failure.engine:
        settings.tools[failure.engine.name] = ""
        if failure.engine.fraction:
            settings.values["engine_share"] = Setting(failure.engine.fraction)
        settings.values["engine_server"] = Setting(False)
        if not failure.engine.is_apart and "engine_sleep" not in settings.values:
            settings.values["engine_sleep"] = Setting(_engine_is_asleep(failure))
    has_trained = phase in _TRAINS_IN or bool(failure and failure.optimizer)
    has_trained = has_trained or any("backward" in series.phases for series in recording.devices)
    return identify(phase, signs, settings, measures_of(recorded, failure), has_trained)


def engine_rows(failure: Failure, figures: OomSizes) -> list[tuple[str, str]]:
    engine = failure.engine
    if engine is None:
        return []
    verb = "is asleep, and on waking takes" if _engine_is_asleep(failure) else "holds"
    text = f"{engine.name} {verb} {format_size(engine.bytes)}"
    if figures.capacity:
        text += f", {engine.bytes / figures.capacity:.0%} of the device"
    if engine.is_apart:
        text += ", in processes of its own"
    elif engine.cache:
        weights = format_size(engine.bytes - engine.cache)
        text += f": weights {weights}, key-value cache {format_size(engine.cache)}"
    return [("engine", f"{text}.")]


def _engine_is_asleep(failure: Failure) -> bool:
    """PyTorch goes on counting the memory that a sleeping engine has given back to the driver."""
    engine, sizes = failure.engine, failure.figures
    if engine is None or engine.is_apart or not {"capacity", "free", "reserved"} <= sizes.keys():
        return False
    return sizes["reserved"] - (sizes["capacity"] - sizes["free"]) > engine.bytes / 2


def measures_of(settings: dict[str, Any], failure: Failure | None = None) -> frozenset[str]:
    """What the run already does about memory: as its framework says, and as was seen."""
    stage, fsdp = settings.get("zero_stage"), str(settings.get("fsdp") or "")
    has_half_weights = settings.get("weight_dtype") in ("float16", "bfloat16") or (
        settings.get("zero_precision") in ("fp16", "bf16")
    )
    is_taken: dict[Measure, object] = {
        "sharded_weights": stage == 3 or (fsdp and "no_shard" not in fsdp),
        "sharded_optimizer": stage,
        "offload": settings.get("zero_offload") or "offload" in fsdp,
        "lora": settings.get("lora_rank"),
        "8bit_optimizer": "8bit" in str(settings.get("optim")),
        "fused_optimizer": failure and failure.is_fused,
        "checkpointing": uses_checkpointing(settings),
        "16bit_compute": has_half_weights or settings.get("bf16") or settings.get("fp16"),
        "16bit_weights": has_half_weights,
        "quantized": settings.get("quantized_4bit"),
        "expandable_segments": is_expandable(str(settings.get("allocator_config"))),
        "reduced_logits": settings.get("preprocess_logits_for_metrics"),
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
    measures = measures_of(settings, failure)
    state = TrainingState(facts.state_bytes, failure.trainable or 0, width, measures)
    peak = state.total + state.update_copy
    lines = [
        f"{failure.optimizer or 'Adam'} {'was creating' if is_creating else 'will create'} two "
        f"moments per parameter, {format_size(failure.state_to_come)} more. With them, weights, "
        f"gradients and optimizer state need {format_size(state.total)} here"
        + (f", and {format_size(peak)} in the update." if state.update_copy else ".")
    ]
    if limit and "sharded_weights" in measures:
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
