"""Growth that was measured, but that no holder's track shows: it is reported all the same."""

from collections.abc import Iterator

import numpy as np

from memprof.analysis.detectors import leak_advice
from memprof.analysis.detectors.capacity import ends_too_late, headroom, runs_out
from memprof.analysis.detectors.tracks import Track
from memprof.analysis.finding import Finding
from memprof.common.units import KIB, MIB, format_size
from memprof.recording.model import DeviceSeries, Ints, Recording
from memprof.recording.schema import Buildup, ScanEvent, Skipped

PARTS = 6
LEAST_STEPS = 2 * PARTS
WARM_UP_STEPS = 2
BUILDUP_RATE, BUILDUP_TOTAL = 64 * KIB, MIB
_WHY_UNSEARCHED = {
    "budget": "the time budget for heap scans was spent",
    "profiler": "heap scans wait while `torch.profiler` records stacks",
}


def blind_spell(recording: Recording, series: DeviceSeries) -> tuple[int, str] | None:
    """The row since which no heap scan was completed although one was due, and why."""
    scans = recording.all(ScanEvent, series.device.index)
    last = max((scan.row for scan in scans if scan.complete), default=0)
    skipped = [event for event in recording.all(Skipped) if event.row > last]
    first = max(last - 1, WARM_UP_STEPS)
    if any(scan.row > last for scan in scans):
        return first, "the heap was too large to search in time"
    if skipped:
        return first, _WHY_UNSEARCHED.get(skipped[-1].reason, "no heap scan could be made")
    if len(series) > 2 * last + 16:
        return first, "no heap scan was made"
    return None


def lower_edge(values: Ints) -> Ints:
    """The lowest value in each of some equal parts, which noise and garbage do not lift."""
    return np.array([part.min() for part in np.array_split(values, min(PARTS, len(values)))])


def unsearched_growth(recording: Recording, series: DeviceSeries) -> Iterator[Finding]:
    """The floor and the number of tensors kept rising while no scan could name their holder."""
    spell = blind_spell(recording, series)
    if spell is None or len(series) - 1 - spell[0] < LEAST_STEPS:
        return
    first, why = spell
    floor, blocks = series.floor[first:-1], series.blocks[first:-1]
    if floor.min() < 0:
        return
    rises = np.diff(lower_edge(floor))
    rate = float(rises.mean() * PARTS / len(floor))
    is_sustained = rises.min() > 0.25 * rises.mean() and rises[-2:].sum() > rises[:2].sum() / 2
    if not (is_sustained and rate >= KIB and np.diff(lower_edge(blocks)).min() > 0):
        return
    room = headroom(recording, series)
    steps_left = None if room is None else int(room / rate)
    yield Finding(
        kind="leak",
        severity="error" if ends_too_late(recording, series, steps_left) else "warning",
        cause="unknown_holder",
        summary=f"Leak: tensors grow by {format_size(rate)} a step, with no known holder."
        + runs_out(series, steps_left),
        fix=f"No holder is named because {why}. Look for a list or cache that gains tensors.",
        step=series.step_at(first),
        bytes=round(rate * len(floor)),
        bytes_per_step=round(rate),
        steps_left=steps_left,
        _rows=(first, len(series) - 1),
    )


def growth_across_calls(recording: Recording, series: DeviceSeries) -> Iterator[Finding]:
    """Evaluations or generations with no step after them. Where steps follow, scans judge."""
    events = [e for e in recording.all(Buildup, series.device.index) if e.row == len(series)]
    if not events or events[-1].calls <= 0:
        return
    last = events[-1]
    holder, each = last.holder, last.bytes / last.calls
    if holder is not None and holder.fill is not None:
        return
    track = Track(holder.path, holder.scope, traits=holder.traits) if holder else Track("", "")
    call = "evaluation" if last.phase == "eval" else "generation"
    matters = each >= BUILDUP_RATE and last.bytes >= BUILDUP_TOTAL
    yield Finding(
        kind="leak",
        severity="warning" if matters else "note",
        cause=leak_advice.leak_cause(track, counts_up=True),
        summary=f"Leak: each {call} keeps {format_size(each)} more, over {last.calls:,} calls.",
        fix=leak_advice.leak_fix(track, True, series.device.name),
        phase=last.phase,
        step=last.step,
        bytes=last.bytes,
        bytes_per_step=None if len(series) else round(each),
        sites=holder.sites if holder else [],
        holder=track.path or None,
    )
