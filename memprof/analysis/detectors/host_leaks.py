"""Host memory that keeps growing, beyond what tensors on the CPU explain."""

from collections.abc import Iterator

import numpy as np

from memprof.analysis.detectors import leak_advice
from memprof.analysis.detectors.capacity import ends_too_late, host_steps_left, runs_out
from memprof.analysis.detectors.cycle_garbage import has_garbage
from memprof.analysis.detectors.growth import Growth, growth_of
from memprof.analysis.detectors.host_tensors import find_host_tensor_leaks
from memprof.analysis.detectors.leaks import growing_groups
from memprof.analysis.detectors.tracks import tracks_of
from memprof.analysis.finding import Finding, Severity
from memprof.common.units import KIB, MIB, format_size
from memprof.recording.model import DeviceSeries, Recording
from memprof.recording.schema import HostSample

LEAST_STEPS = 40
LEAST_GROWTH = 64 * MIB
PARTS = 6
_PRIVATE_FIX = (
    "Look for a list or cache that gains Python objects, arrays or CPU copies on every step. "
    "`tracemalloc` or memray can name the line."
)
_SHARED_FIX = (
    "The growth is pinned or shared memory. Look for something that keeps pinned tensors, or "
    "batches from DataLoader workers; keep a `.clone()` of the part that you need."
)


def find_host_leaks(recording: Recording, series: DeviceSeries) -> Iterator[Finding]:
    growths = (growth for group in growing_groups(recording, series) for growth in group)
    leaking = {growth.track.path for growth in growths if growth.per_step >= KIB}
    chain = _graph_chain(recording, series, leaking)
    # On the CPU, kept tensors also pin the freed memory around them, many times their own size.
    is_explained = series.device.name == "cpu" and (leaking or has_garbage(recording, series))
    is_first = series is recording.devices[0]
    trend = _rss_trend(recording, series) if is_first and not is_explained else None
    if is_first and (tensor_leaks := list(find_host_tensor_leaks(recording))):
        yield from tensor_leaks
        if trend and 3 * sum(leak.bytes_per_step or 0 for leak in tensor_leaks) >= trend[1]:
            trend = None  # malloc wastes some beside each tensor that is kept
    if trend is None:
        if chain is not None:
            yield _finding(chain, "note", "It holds no tensor data, only host memory.", series)
        return
    first_row, rate = trend
    steps_left = host_steps_left(recording, rate)
    severity: Severity = "error" if ends_too_late(recording, series, steps_left) else "warning"
    if rate < KIB:
        severity = "note"
    growth = f"Host memory grows by {format_size(rate)} a step."
    growth += runs_out(series, steps_left, "It")
    if chain is not None:
        finding = _finding(chain, severity, growth, series)
    else:
        finding = Finding(
            kind="host_leak",
            severity=severity,
            cause="rss_growth",
            summary=f"Host leak: {growth[0].lower()}{growth[1:]}",
            fix=_SHARED_FIX if _is_shared(recording, first_row) else _PRIVATE_FIX,
            step=series.step_at(first_row),
            _rows=(first_row, len(series) - 1),
        )
    finding.bytes = round(rate * (len(series) - first_row))
    finding.bytes_per_step, finding.steps_left = round(rate), steps_left
    yield finding


def _is_shared(recording: Recording, first_row: int) -> bool:
    samples = [s for s in recording.all(HostSample) if s.row >= first_row and s.shared is not None]
    if len(samples) < 2:
        return False
    first, last = samples[0], samples[-1]
    return 2 * ((last.shared or 0) - (first.shared or 0)) > last.rss - first.rss > 0


def _graph_chain(recording: Recording, series: DeviceSeries, leaking: set[str]) -> Growth | None:
    """`total += loss` after backward: the graph's tensors are freed, but its nodes stay."""
    chains = []
    for track in tracks_of(recording, series):
        chain = growth_of(track, series, of_nodes=True)
        if chain is not None and track.path not in leaking:
            chains.append(chain)
    return max(chains, key=lambda chain: chain.per_step, default=None)


def _finding(chain: Growth, severity: Severity, remark: str, series: DeviceSeries) -> Finding:
    return Finding(
        kind="host_leak",
        severity=severity,
        cause="graph_nodes",
        summary=f"Host leak: {chain.per_step:,.0f} autograd nodes are kept every step. {remark}",
        fix=leak_advice.graph_fix(chain.track),
        phase=chain.track.phase,
        step=series.step_at(chain.onset),
        period=chain.period,
        sites=chain.track.sites,
        holder=chain.track.path,
        _holder_note=f"{chain.track.nodes[-1]:,} graph nodes",
        _rows=(int(chain.rows[0]), len(series) - 1),
    )


def _rss_trend(recording: Recording, series: DeviceSeries) -> tuple[int, float] | None:
    """First row and bytes a step, if the lower edge rises in every part and does not slow.

    The whole run is tried, after its warm-up, and then its last part, for a leak that starts late.
    """
    for first_row in (len(series) // 10 + 5, len(series) * 2 // 3):
        rss = series.rss[first_row:]
        if len(rss) < LEAST_STEPS:
            break
        rises = np.diff([part.min() for part in np.array_split(rss, PARTS)])
        tensors = 0
        for device in recording.devices:
            if device.device.name == "cpu":  # malloc wastes some beside each tensor that is kept
                parts = np.array_split(device.floor[first_row:], PARTS)
                tensors = max(3 * int(parts[-1].max() - parts[0].max()), 0)
        is_sustained = rises.min() > 0.25 * rises.mean() and rises[-2:].sum() > rises[:2].sum() / 2
        if is_sustained and rises.sum() - tensors >= LEAST_GROWTH:
            return first_row, float(rises.mean() * PARTS / len(rss))
    return None
