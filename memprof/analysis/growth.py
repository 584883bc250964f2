"""Decides whether a holder is really growing without bound, and at what rate and rhythm."""

import math
from dataclasses import dataclass

import numpy as np

from memprof.analysis.tracks import Track
from memprof.recording.model import DeviceSeries, Ints

LEAST_RISES = 3
LEAST_RISES_UNDER_NOISE = 6  # a single tensor may grow a few times in a row by chance
SLOWED = 0.4


@dataclass
class Growth:
    track: Track
    rows: Ints  # of the looks since it last shrank
    sizes: Ints
    amounts: Ints  # what the rhythm is read from: tensors, bytes or nodes
    onset: int
    period: int | None  # 1 is every step, None is irregular
    per_step: float  # of `sizes`
    counts_up: bool  # more tensors, and not one larger tensor

    @property
    def total(self) -> int:
        return int(self.sizes[-1] - self.sizes[0])

    @property
    def rose(self) -> tuple[int, ...]:
        """The looks at which it was found larger."""
        return tuple(self.rows[1:][np.diff(self.amounts) > 0].tolist())


def growth_of(
    track: Track, series: DeviceSeries, least_rises: int = LEAST_RISES, of_nodes: bool = False
) -> Growth | None:
    """None unless the holder has kept growing, up to the end, for no innocent reason."""
    counts_up = of_nodes or _rises(_trailing(track.tensors)) >= least_rises
    values = track.nodes if of_nodes else track.tensors if counts_up else track.bytes
    start = len(values) - len(_trailing(values))
    while start + 1 < len(values) and values[start + 1] == values[start]:
        start += 1
    rows, amounts = np.array(track.rows[start:]), np.array(values[start:])
    sizes = amounts if of_nodes else np.array(track.bytes[start:])
    rises = _rises(values[start:])
    if rises < least_rises or sizes[-1] <= sizes[0]:
        return None
    if amounts[-1] <= 2 * max(values[:start], default=0) and min(values[:start], default=0) >= 0:
        if max(values[:start], default=0) > amounts[0]:
            return None  # emptied now and then, as at each epoch

    signal = _signal(series, counts_up)
    noise = _noise(signal[rows[0] : rows[-1] + 1])
    if not counts_up and noise and rises < LEAST_RISES_UNDER_NOISE:
        return None
    if _follows_batch(rows, amounts, series, power=1 if counts_up else 2):
        return None
    if not of_nodes and not _total_agrees(rows, amounts, signal, noise):
        return None

    period, first_rise, events = _rhythm(rows, amounts, signal)
    span = int(rows[-1] - rows[0])
    if _has_stopped(rows, amounts, period, events, None if of_nodes else signal, counts_up, noise):
        return None
    if period is None and _has_slowed(rows, amounts, events):
        return None
    per_step = (sizes[-1] - sizes[0]) / (events * period if period else span)
    return Growth(track, rows, sizes, amounts, first_rise, period, float(per_step), counts_up)


def _trailing(values: list[int]) -> list[int]:
    """The values since the last fall."""
    start = len(values) - 1
    while start > 0 and values[start - 1] <= values[start]:
        start -= 1
    return values[max(start, 0) :]


def _rises(values: list[int]) -> int:
    return sum(after > before for before, after in zip(values, values[1:], strict=False))


def _signal(series: DeviceSeries, counts_up: bool) -> Ints:
    """The per-step total that shows this growth best. Block counts ignore the batch's shape."""
    signal = series.blocks if counts_up and series.blocks.max() > 0 else series.floor
    if signal.min() >= 0:
        return signal
    last_known = np.maximum.accumulate(np.where(signal >= 0, np.arange(len(signal)), 0))
    return signal[last_known]


def _noise(signal: Ints) -> float:
    """A typical fall from one step to the next, if falls are common."""
    changes = np.diff(signal)
    falls = -changes[changes < 0]
    return float(np.percentile(falls, 75)) if len(falls) > len(changes) / 10 else 0.0


def _follows_batch(rows: Ints, amounts: Ints, series: DeviceSeries, power: int) -> bool:
    """Whether every rise came with a larger batch, this step's or the last, as in a curriculum."""
    rose = np.diff(amounts) > 0
    for lag in (0, 1):
        batch = series.batch_elements[np.maximum(rows - lag, 0)].astype(float)
        if batch[0] > 0 and (np.diff(batch)[rose] > 0).all():
            if amounts[-1] <= 1.25 * max(amounts[0], 1) * (batch[-1] / batch[0]) ** power:
                return True
    return False


def _total_agrees(rows: Ints, amounts: Ints, signal: Ints, noise: float) -> bool:
    """Tensors that only move from one holder to another are no leak."""
    increments = np.diff(amounts)
    rose = increments > 0
    return noise > np.median(increments[rose]) or (np.diff(signal[rows])[rose] > 0).mean() >= 0.5


def _rhythm(rows: Ints, amounts: Ints, signal: Ints) -> tuple[int | None, int, int]:
    """Period, row of the first rise, and number of rises between the first look and the last.

    Looks are exact but sparse, and the per-step total is dense but mixes every holder. So the
    total proposes periods, and the looks must bear one out.
    """
    increments, first, last = np.diff(amounts), int(rows[0]), int(rows[-1])
    changes = np.diff(signal[first : last + 1])
    jumped = np.concatenate(([False], changes > max(np.percentile(changes, 40), 0)))
    jumps = np.flatnonzero(jumped)
    starts = [int(jump) for jump in jumps[:6] if jump <= rows[1] - first]
    candidates = {(int(later) - start, start) for start in starts for later in jumps[:24]}
    for period, start in sorted(c for c in candidates if c[0] > 1):
        due = np.arange(start, len(jumped), period)
        counts = np.diff(np.searchsorted(due, rows - first, side="right"))
        if jumped[due].all() and _in_proportion(increments, counts):
            return period, first + start, len(due)

    rate = increments[-1] / (last - rows[-2])
    if rate > 0 and _in_proportion(increments[1:], np.diff(rows)[1:]):
        steps = min(round(int(amounts[-1] - amounts[0]) / rate), last - first + 1)
        return 1, max(last - steps + 1, first), max(steps, 1)
    lower_edge = np.minimum.accumulate(signal[first : last + 1][::-1])[::-1]
    lasting = np.count_nonzero(np.diff(lower_edge))
    events = max(min(lasting, int(amounts[-1] - amounts[0])), np.count_nonzero(increments))
    if events > 0.8 * (last - first):
        return 1, first + 1, last - first
    return None, first + (int(jumps[0]) if len(jumps) else 1), int(events)


def _in_proportion(increments: Ints, counts: Ints) -> bool:
    if not counts.sum():
        return False
    expected = counts * (increments.sum() / counts.sum())
    return bool((np.abs(increments - expected) <= 0.02 * expected).all())


def _has_stopped(
    rows: Ints,
    amounts: Ints,
    period: int | None,
    events: int,
    signal: Ints | None,
    counts_up: bool,
    noise: float,
) -> bool:
    """Whether it levelled off or was emptied, as seen by the looks or in the steps after them."""
    last_rise = int(rows[1:][np.diff(amounts) > 0][-1])
    usual_gap = (last_rise - rows[0]) / events
    patience = math.ceil(2 * period + 2 if period else 5 * usual_gap + 2)
    if rows[-1] - last_rise > patience:
        return True
    if signal is None:
        return False
    after = signal[rows[-1] :]
    if after[0] - after.min() > max((amounts[-1] - amounts[0]) / 2, 3 * noise):
        return True
    patience = max(patience, 8)
    if len(signal) - rows[0] < 2 * patience:
        return False
    recent, earlier = signal[-patience:], signal[-2 * patience : -patience]
    if counts_up and noise <= (amounts[-1] - amounts[0]) / events:
        return bool(recent.max() <= earlier.max() and recent.min() <= earlier.min())
    return bool(recent.max() == recent.min())


def _has_slowed(rows: Ints, amounts: Ints, events: int) -> bool:
    """A cache with a finite set of keys gains ever fewer, by more than chance would explain."""
    thirds = np.interp(np.linspace(rows[0], rows[-1], 4), rows, amounts)
    early, _, late = np.diff(thirds) * events / (amounts[-1] - amounts[0])
    return late < SLOWED * early and early - late > 2 * math.sqrt(early + late)
