"""Evaluations that need much more memory than training, and why."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from memprof.analysis.detectors.capacity import is_near_capacity, usable_bytes
from memprof.analysis.detectors.excess import excess_at_spike
from memprof.analysis.detectors.segments import steps_of_model
from memprof.analysis.detectors.shapes import most_grown_input
from memprof.analysis.finding import Finding, Severity
from memprof.common.units import format_size
from memprof.recording.known_settings import EVAL_BATCH
from memprof.recording.model import DeviceSeries, Recording
from memprof.recording.schema import (
    BETWEEN_STEPS,
    GENERATE,
    TRAINING_PHASES,
    Batch,
    Evaluation,
    Forecast,
)

SPIKE = 1.5
SPIKE_WITHOUT_TRAINING = 4.0  # times one batch: keeping predictions is what predict() is for
SLIGHT = 1.1
NEARBY_STEPS = 50
# With `other`, since collating a batch may be the peak of training and of evaluation alike.
_PHASES_OF_A_STEP = (*TRAINING_PHASES, GENERATE, "other")


def find_eval_spikes(recording: Recording, series: DeviceSeries) -> Iterator[Finding]:
    training = series.per_step("peak_allocated", _PHASES_OF_A_STEP)
    # A run that only evaluates may still end with a step, which holds nothing but `other`.
    if series.phases.keys() <= {*BETWEEN_STEPS, "other"}:
        training = training[:0]
    evaluations = recording.all(Evaluation, series.device.index)
    forecast = recording.last(Forecast, series.device.index)
    if forecast and not any(evaluation.time >= forecast.time for evaluation in evaluations):
        yield from _forecast_finding(forecast, recording, series)
    measured = [
        (evaluation, evaluation.peak_allocated, normal)
        for evaluation in evaluations
        if evaluation.peak_allocated
        and (normal := _normal_peak(evaluation, training, recording)) > 0
        # What the first one inherits, such as the last fold's model, is set-up's spike.
        and (evaluation.row or not _inherited_most(evaluation, evaluation.peak_allocated, normal))
    ]
    if not measured:
        return
    # Of those near the worst, take the earliest: only early ones have a holder and lines.
    worst = max(peak - normal for _, peak, normal in measured)
    evaluation, peak, normal = next(
        (m for m in measured if m[1] - m[2] >= 0.95 * worst), measured[0]
    )
    if peak < SLIGHT * normal:
        return
    severity: Severity = "note"
    threshold = SPIKE if len(training) else SPIKE_WITHOUT_TRAINING
    if peak >= threshold * normal or is_near_capacity(recording, series, peak):
        severity = "warning"
    if recording.status == "oom" and recording.end and recording.end.phase == "eval":
        severity = "error"
    holder = evaluation.holder or next((e.holder for e in evaluations if e.holder), None)
    is_trainers = holder is None or holder.scope.endswith("_loop()")
    cause, why, fix = _explain(evaluation, peak, normal, is_trainers, recording, series)
    if cause == "batch_outputs" and not len(training):  # one batch is no spike over one batch
        return
    user_keeps_them = cause in ("gradients_on", "outputs_accumulate")
    if not user_keeps_them and cause != "logits_accumulate":
        holder = None
    when = f" after step {evaluation.step:,}" if evaluation.row else ""
    compared = "the training peak" if len(training) else "what one batch needs"
    device = series.device.index
    excess = excess_at_spike(recording, device, ("eval",), evaluation.step, peak, normal)
    own_sites = [] if cause == "allocated_before" and excess.sites else evaluation.sites
    yield Finding(
        kind="eval_spike",
        severity=severity,
        cause=cause,
        summary=(
            f"Eval spike: evaluation{when} peaks at {format_size(peak)}, "
            f"{peak / normal:.1f} times {compared}, {why}."
        ),
        fix=fix,
        phase="eval",
        step=evaluation.step,
        bytes=peak - normal,
        sites=(holder.sites if holder else []) or own_sites or excess.sites,
        holder=holder.path if holder and user_keeps_them else None,
        _details=excess.details,
        _rows=(max(evaluation.row - 10, 0), evaluation.row + 10),
    )


def _inherited_most(evaluation: Evaluation, peak: int, normal: int) -> bool:
    """Whether most of the excess was already there when the evaluation began."""
    return evaluation.start_allocated - normal > peak - evaluation.start_allocated


def _normal_peak(evaluation: Evaluation, training: np.ndarray, recording: Recording) -> int:
    """Returns the peak of the steps nearby, so that a leak or a curriculum is no spike."""
    model = steps_of_model(recording, max(evaluation.row - 1, 0))
    first = max(evaluation.row - NEARBY_STEPS, model.start)
    nearby = training[first : min(max(evaluation.row + 2, first + NEARBY_STEPS), model.stop)]
    if len(nearby):
        # An evaluation between two models may be the next one's, or may last while that is built.
        following = training[model.stop : evaluation.row + 2]
        return int(max([np.percentile(nearby, 90, method="higher"), *following]))
    return evaluation.start_allocated + (evaluation.batch_peak or 0) if evaluation.piled else 0


def _explain(
    evaluation: Evaluation,
    peak: int,
    normal: int,
    is_trainers: bool,
    recording: Recording,
    series: DeviceSeries,
) -> tuple[str, str, str]:
    """Returns the cause's name, the cause in words, and the fix."""
    settings = recording.settings
    rise = peak - evaluation.start_allocated
    one_batch = min(evaluation.batch_peak or 0, rise)
    keeps_outputs = (
        evaluation.batches > 2 and 3 * evaluation.piled > rise and rise > 1.3 * one_batch
    )
    saves = f"Saves about {format_size(rise - one_batch)}."
    if _inherited_most(evaluation, peak, normal):
        why = f"because {format_size(evaluation.start_allocated)} is in use when it begins"
        fix = "Shrink what is loaded or copied just before evaluation. Smaller batches save little."
        return "allocated_before", why, fix
    if evaluation.gradients_on:
        saves = saves if keeps_outputs else "That frees each layer's activations as it goes."
        why = "because gradients are on" + (
            " and every batch's graph is kept" if keeps_outputs else ""
        )
        return "gradients_on", why, f"Evaluate under `torch.no_grad()`. {saves}"
    if keeps_outputs and settings.get("framework") == "Trainer" and is_trainers:
        fix = _logits_fix(settings, series.device.name, evaluation.entry, rise - one_batch)
        return "logits_accumulate", "because Trainer keeps the logits of every batch", fix
    if keeps_outputs:
        elsewhere = "" if series.device.name == "cpu" else ", or move it to host RAM with `.cpu()`"
        fix = f"Reduce each batch's output to what the metric needs{elsewhere}. {saves}"
        return "outputs_accumulate", "because every batch's output is kept", fix
    if 2 * one_batch < rise and not settings.get("predict_with_generate"):
        is_unreduced = not settings.get("preprocess_logits_for_metrics")
        if settings.get("framework") == "Trainer" and evaluation.piled and is_unreduced:
            fix = _logits_fix(settings, series.device.name, evaluation.entry, rise - one_batch)
            why = "because Trainer keeps every batch's logits, and pads them all to the longest"
            return "logits_accumulate", why, fix
        fix = "Compute the metric in chunks, or on a sample of the evaluation set."
        return "metric_computation", "outside the model, where the results are worked on", fix
    return _explain_batch(evaluation, peak, normal, recording)


def _explain_batch(
    evaluation: Evaluation, peak: int, normal: int, recording: Recording
) -> tuple[str, str, str]:
    first = next(iter(recording.all(Batch)), None)
    grown = most_grown_input(evaluation.shapes, first.shapes if first else {})
    if grown is None:
        return "batch_outputs", "within a single batch", "Evaluate in smaller batches."
    size, training_size = max(grown.shape[0], 1), max(grown.usual[0], 1)
    rise = max(peak - evaluation.start_allocated, 1)
    fitting = max(int(size * (normal - evaluation.start_allocated) / rise), 1)
    fitting = 2 ** int(math.log2(fitting)) if fitting > training_size else fitting
    smaller = _smaller_batch_fix(recording.settings, size, fitting, rise)
    if smaller and size > training_size and size / training_size >= grown.times_longer:
        why = f"because its batch of {size:,} is larger than training's {training_size:,}"
        return "larger_batch", why, smaller
    if grown.times_longer > 1:
        fix = "Truncate or split the evaluation inputs to the training length."
        why = f"because its {grown} is {grown.times_longer:.1f} times as long as training's"
        return "longer_inputs", why, f"{fix} Or: {smaller}" if smaller else fix
    if recording.settings.get("predict_with_generate"):
        fix = "Lower `generation_num_beams` or `generation_max_length`."
        return "generation", "while it generates", smaller or fix
    return "batch_outputs", "within a single batch", smaller or "Shorten the evaluation inputs."


def _smaller_batch_fix(settings: dict[str, Any], size: int, fitting: int, rise: int) -> str | None:
    if fitting >= size:
        return None
    saves = f"Saves about {format_size(rise * (1 - fitting / size))}."
    if type(setting := settings.get(EVAL_BATCH)) is int:  # DataParallel multiplies it
        lower = max(setting * fitting // size, 1)
        return f"Set `{EVAL_BATCH}={lower}` (it is {setting}). {saves}" if lower < setting else None
    return f"Evaluate in batches of {fitting:,}. {saves}"


def _logits_fix(settings: dict[str, Any], device: str, entry: str | None, saving: int) -> str:
    saves = f"Saves about {format_size(saving)}."
    if settings.get("preprocess_logits_for_metrics"):
        fixes = [f"Make `preprocess_logits_for_metrics` return less, such as only ids. {saves}"]
    else:
        fixes = [
            "Pass `preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1)` to "
            f"Trainer, and work from those ids. {saves}"
        ]
    if settings.get("batch_eval_metrics") is False and entry != "predict":
        fixes.append("If the metric needs logits, use `batch_eval_metrics=True`.")
    if device != "cpu" and not settings.get("eval_accumulation_steps"):
        fixes.append("`eval_accumulation_steps=1` only moves the kept logits to host RAM.")
    return " ".join(fixes)


def _forecast_finding(
    forecast: Forecast, recording: Recording, series: DeviceSeries
) -> Iterator[Finding]:
    usable = usable_bytes(recording, series)
    if usable is None or forecast.peak_allocated <= usable:
        return
    settings = recording.settings
    training = series.per_step("peak_allocated", TRAINING_PHASES)
    normal = int(np.median(training)) if len(training) else 0
    if 3 * forecast.piled > forecast.peak_allocated - normal:
        cause, why = "logits_accumulate", f"keeps the logits of all {forecast.examples:,} examples"
        fix = _logits_fix(settings, series.device.name, None, forecast.peak_allocated - normal)
    else:
        cause, why = "larger_batch", "makes the logits of a whole batch at once"
        fix = f"Lower `{EVAL_BATCH}` (it is {settings.get(EVAL_BATCH)})."
    yield Finding(
        kind="eval_spike",
        severity="warning" if recording.status == "finished" else "error",
        cause=cause,
        summary=(
            f"Eval spike ahead: evaluation will need about {format_size(forecast.peak_allocated)}"
            f" and {format_size(usable)} is available, because Trainer {why}."
        ),
        fix=fix,
        phase="eval",
        step=forecast.step,
        bytes=forecast.peak_allocated - normal,
    )
