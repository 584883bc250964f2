"""What a model's training state takes, by arithmetic: the part that no batch size changes."""

from memprof.analysis.oom_cause import NEARLY_FULL
from memprof.analysis.oom_words import fit_verdict
from memprof.explain.model import Model
from memprof.explain.settings import Settings
from memprof.units import format_count, format_size

# Bytes a parameter, under Adam with fp32 weights.
WEIGHT = GRADIENT = UPDATE_COPY = 4
MOMENTS, MOMENTS_8BIT = 8, 2
STATE = WEIGHT + GRADIENT + MOMENTS

Row = tuple[str, str]


def optimizer_rows(model: Model, capacity: int | None) -> list[Row]:
    count = model.parameters
    lines = [
        f"About {format_count(count)} parameters need {format_size(count * STATE)} for fp32 "
        "weights, gradients and two Adam moments, whatever the batch size."
    ]
    for gpus in (1, 2, 3, 4, 8, 16, 32, 64):
        state, peak = count * STATE / gpus, count * (STATE + UPDATE_COPY) / gpus
        if capacity and state > 2 * capacity and gpus < 64:
            continue
        where = "On 1 GPU" if gpus == 1 else f"Sharded over {gpus} GPUs"
        verdict = "" if capacity is None else f": {fit_verdict(peak, capacity)}"
        lines.append(f"{where}: {format_size(state)}, {format_size(peak)} in the update{verdict}")
        if peak < NEARLY_FULL * capacity if capacity else gpus == 8:
            break
    savings = (
        f"Over all GPUs, fused=True saves {format_size(count * UPDATE_COPY)} in the update, an "
        f"8-bit optimizer {format_size(count * (MOMENTS - MOMENTS_8BIT))}, and LoRA nearly "
        f"{format_size(count * (GRADIENT + MOMENTS))}."
    )
    return [("state", "\n".join(lines)), ("savings", savings)]


def host_rows(model: Model, settings: Settings, ranks_seen: int) -> list[Row]:
    count, ranks = model.parameters, settings.world_size or ranks_seen
    copies = (
        f"Each rank's fp32 copy of {format_count(count)} parameters is {format_size(count * 4)}"
    )
    if ranks > 1:
        copies += f": {format_size(count * WEIGHT * ranks)} for {ranks} ranks on one node"
    rows = [("host RAM", f"{copies}.")]
    if settings.zero_stage == 2 and ranks > 1:
        # ZeRO-2 keeps all weights on each GPU, and shards their fp32 master copy with the rest.
        weights = count * (2 if settings.half else WEIGHT)
        rows.append(
            (
                "state",
                f"ZeRO-2 without offload keeps {format_size(weights + count * STATE / ranks)} on "
                f"each GPU, whatever the batch size; ZeRO-3 in 16 bits keeps "
                f"{format_size(count * STATE / ranks)}. `memprof plan` adds the activations.",
            )
        )
    return rows
