"""Rare steps that need far more memory than those around them."""

import math
from collections.abc import Iterator

import numpy as np

from memprof.analysis.capacity import is_near_capacity
from memprof.analysis.finding import Finding
from memprof.recording.model import DeviceSeries, Ints, Recording
from memprof.recording.schema import Batch
from memprof.units import format_size

LEAST_STEPS = 12
NEARBY_STEPS = 100
SPIKE = 1.5  # times the median peak
OUTLIER = 3.0  # times what the largest ordinary batches add
SLIGHT = 1.15


def find_batch_spikes(recording: Recording, series: DeviceSeries) -> Iterator[Finding]:
    peaks = series.per_step("peak_allocated", ("forward", "backward"))
    if len(series) < LEAST_STEPS or peaks.max() <= 0:
        return
    # What a step adds to the floor before it, so that a leak is not taken for a spike.
    added = peaks - np.minimum(series.floor, np.concatenate((series.floor[:1], series.floor[:-1])))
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
    usual_elements = np.median(series.batch_elements[before.start : after.stop])
    is_larger = series.batch_elements[row] > 1.2 * usual_elements
    alike = np.flatnonzero(added > (added[row] + ordinary) / 2)
    matters = peak >= SPIKE * normal and (is_larger or not _is_scheduled(alike))
    batches = recording.all(Batch)
    batch = next((batch for batch in batches if batch.row == row + 1), None)
    shape = max(batch.shapes.values(), key=math.prod, default=[]) if batch else []
    inputs = f" Its input was {' x '.join(map(str, shape))}" if shape else ""
    if inputs:
        inputs += (
            f", {series.batch_elements[row] / usual_elements:.1f} times the usual size."
            if is_larger and usual_elements
            else "."
        )
    others = f" {len(alike) - 1:,} other steps came close." if len(alike) > 2 else ""
    fix = (
        "Truncate, split or drop the longest examples, or batch by a budget of tokens."
        if is_larger
        else "The inputs were no larger than usual: look for work on this step that depends on "
        "the data or on the step number."
    )
    yield Finding(
        kind="batch_spike",
        severity="warning" if matters or is_near_capacity(recording, series, peak) else "note",
        cause="large_batch" if is_larger else "same_inputs",
        summary=(
            f"Batch spike: step {series.step_at(row):,} peaked at {format_size(peak)}, "
            f"{peak / normal:.1f} times the usual peak.{inputs}{others}"
        ),
        fix=f"{fix} Saves up to {format_size(peak - normal)}.",
        phase=_highest_phase(series, row),
        step=series.step_at(row),
        bytes=peak - normal,
        sites=batch.sites if batch else [],
        _details=[("inputs", ", ".join(f"{name} {shape}" for name, shape in batch.shapes.items()))]
        if batch and len(batch.shapes) > 1
        else [],
        _rows=(max(row - 20, 0), min(row + 20, len(series) - 1)),
    )


def _is_scheduled(rows: Ints) -> bool:
    """Extra work at fixed intervals, such as a gradient penalty, is part of the training."""
    return len(rows) >= 3 and len(np.unique(np.diff(rows))) == 1


def _highest_phase(series: DeviceSeries, row: int) -> str:
    return max(("forward", "backward"), key=lambda p: series.per_step("peak_allocated", (p,))[row])
