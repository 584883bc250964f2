"""Rare steps that need far more memory than those around them."""

from collections.abc import Iterator

import numpy as np

from memprof.analysis.detectors.capacity import is_near_capacity
from memprof.analysis.detectors.excess import excess_at_spike
from memprof.analysis.detectors.segments import without_brief_models
from memprof.analysis.detectors.shapes import most_grown_input
from memprof.analysis.finding import Finding
from memprof.common.units import format_size
from memprof.recording.model import DeviceSeries, Ints, Recording
from memprof.recording.schema import Batch

PASSES = ("forward", "backward", "generate")
LEAST_STEPS = 12
NEARBY_STEPS = 100
SPIKE = 1.5  # times the median peak
OUTLIER = 3.0  # times what the largest ordinary batches add
SLIGHT = 1.15
LARGER = 1.2
ROUTINE = 0.03  # of the steps


def find_batch_spikes(recording: Recording, series: DeviceSeries) -> Iterator[Finding]:
    peaks = series.per_step("peak_allocated", PASSES)
    if len(series) < LEAST_STEPS or peaks.max() <= 0:
        return
    added = without_brief_models(recording, peaks - _lasting_floor(series.floor), LEAST_STEPS)
    row = int(np.argmax(added))
    if row == 0 and series.batch_elements[0] <= np.median(series.batch_elements):
        row = 1 + int(np.argmax(added[1:]))  # the first step tunes and compiles kernels
    before, after = slice(max(row - NEARBY_STEPS, 0), row), slice(row + 1, row + 1 + NEARBY_STEPS)
    nearby = np.concatenate((added[before], added[after]))
    ordinary = np.percentile(nearby, 95)
    normal = int(np.median(np.concatenate((peaks[before], peaks[after]))))
    peak = int(peaks[row])
    if added[row] < OUTLIER * ordinary or ordinary <= 0 or peak < SLIGHT * normal or normal <= 0:
        return
    if 2 * np.count_nonzero(added[after][:8] > added[row] / 2) > len(added[after][:8]) > 0:
        return  # a new level
    batches = recording.all(Batch)
    batch = next((batch for batch in batches if batch.row == row + 1), None)
    usual_elements = max(np.median(series.batch_elements[before.start : after.stop]), 1)
    grown = most_grown_input(batch.shapes, batches[0].shapes) if batch else None
    is_larger = series.batch_elements[row] > LARGER * usual_elements or bool(
        grown and grown.times > 2
    )
    alike = np.flatnonzero(added > (added[row] + ordinary) / 2)
    # One long example may come round once an epoch; what comes more often is by design.
    is_routine = _is_scheduled(alike) and (not is_larger or len(alike) > ROUTINE * len(series))
    matters = peak >= SPIKE * normal and not is_routine
    inputs = f" It got {grown}." if grown else ""
    others = f" {len(alike) - 1:,} other steps came close." if len(alike) > 2 else ""
    fix = (
        "Truncate, split or drop the longest examples, or batch by a budget of tokens."
        if is_larger
        else "The inputs were no larger than usual: look for work on this step that depends on "
        "the data or on the step number."
    )
    step = series.step_at(row)
    excess = excess_at_spike(recording, series.device.index, PASSES, step, peak, normal)
    details = excess.details
    if batch and len(batch.shapes) > 1:
        shapes = ", ".join(f"{name} {shape}" for name, shape in batch.shapes.items())
        details = [("inputs", shapes), *details]
    yield Finding(
        kind="batch_spike",
        severity="warning" if matters or is_near_capacity(recording, series, peak) else "note",
        cause="large_batch" if is_larger else "same_inputs",
        summary=(
            f"Batch spike: step {step:,} peaked at {format_size(peak)}, "
            f"{peak / normal:.1f} times the usual peak.{inputs}{others}"
        ),
        fix=f"{fix} Saves up to {format_size(peak - normal)}.",
        phase=_highest_phase(series, row),
        step=step,
        bytes=peak - normal,
        sites=excess.sites or (batch.sites if batch else []),
        _details=details,
        _rows=(max(row - 20, 0), min(row + 20, len(series) - 1)),
    )


def _lasting_floor(floor: Ints) -> Ints:
    """What each step found, or left for good. A leak or waiting garbage is then no spike."""
    padded = np.pad(floor, (1, 2), mode="edge")
    return np.maximum(padded[:-3], np.minimum(floor, np.minimum(padded[2:-1], padded[3:])))


def _is_scheduled(rows: Ints) -> bool:
    """Extra work at fixed intervals, such as a gradient penalty, is part of the training."""
    return len(rows) >= 3 and len(np.unique(np.diff(rows))) == 1


def _highest_phase(series: DeviceSeries, row: int) -> str:
    return max(PASSES, key=lambda p: series.per_step("peak_allocated", (p,))[row])
