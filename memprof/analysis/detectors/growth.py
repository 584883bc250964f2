"""Decides whether a holder is really growing without bound, and at what rate and period."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from memprof.analysis.detectors.tracks import Track
from memprof.recording.model import DeviceSeries, Ints

LEAST_RISES = 3
LEAST_RISES_UNDER_NOISE = 6  # a single tensor may grow a few times in a row by chance
SLOWED = 0.4
DIP = 1 / 8  # of a count's gain so far


@dataclass
class Growth:
    track: Track
    rows: Ints  # of the scans since it last shrank
    sizes: Ints
    amounts: Ints  # what the period is read from: tensors, bytes or nodes
    onset: int
    period: int | None  # 1 is every step, None is irregular
    per_step: float  # of `sizes`
    counts_up: bool  # more tensors, and not one larger tensor

    @property
    def total(self) -> int:
        return int(self.sizes[-1] - self.sizes[0])

    @property
    def rose(self) -> tuple[int, ...]:
        """The scans at which it was found larger."""
        return tuple(self.rows[1:][np.diff(self.amounts) > 0].tolist())


class _Rhythm(NamedTuple):
    period: int | None
    onset: int
    rises: int  # between the first scan and the last
    patience: int  # steps without a rise after which it has stopped


def growth_of(
    track: Track,
    series: DeviceSeries,
    least_rises: int = LEAST_RISES,
    of_nodes: bool = False,
    may_follow_batch: bool = False,
) -> Growth | None:
    """None unless the holder grew up to the end, and not because of larger batches or a move."""
    counts = _without_dips(track.tensors)
    counts_up = of_nodes or _rises(trailing(counts)) >= least_rises
    values = track.nodes if of_nodes else counts if counts_up else track.bytes
    start = len(values) - len(trailing(values))
    while start + 1 < len(values) and values[start + 1] == values[start]:
        start += 1
    rows, amounts = np.array(track.rows[start:]), np.array(values[start:])
    sizes = amounts if of_nodes else np.array(track.bytes[start:])
    rises = _rises(values[start:])
    if rises < least_rises or sizes[-1] <= sizes[0]:
        return None
    earlier_high = max(values[:start], default=amounts[0]) - amounts[0]
    if amounts[-1] - amounts[0] <= 2 * earlier_high:
        return None  # emptied now and then, as at each epoch

    signal = _signal(series, counts_up, int(rows[-1]))
    is_noisy = (np.diff(signal[rows[0] : rows[-1] + 1]) < 0).mean() > 0.1
    if not counts_up and is_noisy and rises < LEAST_RISES_UNDER_NOISE:
        return None
    if not may_follow_batch and _follows_batch(rows, amounts, series, power=1 if counts_up else 2):
        return None
    if not of_nodes and _only_moves(rows, amounts, signal):
        return None

    rhythm = _rhythm(rows, amounts, signal)
    counted_from = 0
    if rhythm.period is None and rises > LEAST_RISES + 1:
        # The first rise may be the holder's discovery, with all that it had by then.
        later = _rhythm(rows[1:], amounts[1:], signal)
        if later.period is not None and later.period > 1:
            rhythm, counted_from = later, 1
    if _has_stopped(rows, amounts, rhythm, None if of_nodes else signal, counts_up):
        return None
    if rhythm.period is None and _has_slowed(rows, amounts, rhythm.rises):
        return None
    if rhythm.period == 1:  # the first interval may hold the start, or the holder's discovery
        per_step = (sizes[-1] - sizes[1]) / (rows[-1] - rows[1])
    else:
        steps = rhythm.rises * rhythm.period if rhythm.period else rows[-1] - rows[0]
        per_step = (sizes[-1] - sizes[counted_from]) / steps
    if per_step <= 0:
        return None
    return Growth(
        track, rows, sizes, amounts, rhythm.onset, rhythm.period, float(per_step), counts_up
    )


def trailing(values: list[int]) -> list[int]:
    """The values since the last fall."""
    start = len(values) - 1
    while start > 0 and values[start - 1] <= values[start]:
        start -= 1
    return values[max(start, 0) :]


def _without_dips(counts: list[int]) -> list[int]:
    """A queue that is also read from loses an item now and then, and may still grow for good."""
    level = list(counts)
    for at in reversed(range(len(counts) - 1)):
        if 0 < counts[at] - level[at + 1] <= DIP * (counts[at] - counts[0]):
            level[at] = level[at + 1]
    return level


def _rises(values: list[int]) -> int:
    return sum(after > before for before, after in zip(values, values[1:], strict=False))


def _signal(series: DeviceSeries, counts_up: bool, last_scan: int) -> Ints:
    """The per-step total that shows this growth best. Block counts ignore the batch's shape."""
    signal = series.blocks if counts_up and series.blocks.max() > 0 else series.floor
    if "optimizer_step" not in series.phases and last_scan < len(signal) - 1:
        signal = signal[:-1]  # an inferred last step ends with the program, its variables gone
    known = np.flatnonzero(signal >= 0)
    if len(known) in (0, len(signal)):
        return signal
    # Without the CPU counter only some steps are measured. The gaps must not look like pauses.
    rows = np.arange(max(known[-1], last_scan) + 1)
    return np.interp(rows, known, signal[known]).astype(np.int64)


def _follows_batch(rows: Ints, amounts: Ints, series: DeviceSeries, power: int) -> bool:
    """Whether every rise came with a larger batch: this step's, the last, or the largest yet."""
    elements, rose = series.batch_elements, np.diff(amounts) > 0
    largest_yet = np.maximum.accumulate(elements[: rows[-1] + 1])
    for batch in (elements[rows], elements[np.maximum(rows - 1, 0)], largest_yet[rows]):
        came_together = batch[0] > 0 and (np.diff(batch)[rose] > 0).all()
        if came_together and amounts[-1] <= 1.25 * amounts[0] * (batch[-1] / batch[0]) ** power:
            return True
    return False


def _only_moves(rows: Ints, amounts: Ints, signal: Ints) -> bool:
    """Tensors that pass from one holder to another add nothing to the total."""
    increments = np.diff(amounts)
    rose = increments > 0
    has_not_moved = np.abs(np.diff(signal[rows]))[rose] < increments[rose] / 2
    never_rises = np.diff(signal[rows[0] : rows[-1] + 1]).max() <= 0
    return bool(never_rises or has_not_moved.mean() > 0.6)


def _rhythm(rows: Ints, amounts: Ints, signal: Ints) -> _Rhythm:
    """Scans are exact but rare, and the per-step total is frequent but mixes every holder. So
    the total proposes periods, and the scans must confirm one.
    """
    increments, first, last = np.diff(amounts), int(rows[0]), int(rows[-1])
    changes = np.diff(signal[first : last + 1])
    jumped = np.concatenate(([False], changes > max(np.percentile(changes, 40), 0)))
    jumps = np.flatnonzero(jumped)
    starts = [int(jump) for jump in jumps[:6] if jump <= rows[1] - first]
    candidates = {(int(later) - start, start) for start in starts for later in jumps[:24]}
    rate = increments[-1] / (last - rows[-2])
    is_steady = rate > 0 and _in_proportion(increments[1:], np.diff(rows)[1:])
    if is_steady and (changes[rows[1] - first :] > 0).mean() > 0.8:
        candidates = set()  # evenly spaced scans would confirm any period that divides them
    for period, start in sorted(c for c in candidates if c[0] > 1):
        due = np.arange(start, len(jumped), period)
        counts = np.diff(np.searchsorted(due, rows - first, side="right"))
        if jumped[due].all() and _in_proportion(increments, counts):
            return _Rhythm(period, first + start, len(due), 2 * period + 2)

    if is_steady:
        steps = min(round(int(amounts[-1] - amounts[0]) / rate), last - first + 1)
        return _Rhythm(1, max(last - steps + 1, first), max(steps, 1), 4)
    lower_edge = np.minimum.accumulate(signal[first : last + 1][::-1])[::-1]
    lasting = np.flatnonzero(np.diff(lower_edge)) + 1
    events = max(min(len(lasting), int(amounts[-1] - amounts[0])), int((increments > 0).sum()))
    last_rise = int(rows[1:][increments > 0][-1])
    if events > 0.8 * (last - first):
        return _Rhythm(1, first + 1, last - first, 8)
    patience = 3.5 * (last_rise - first) / events
    if len(lasting) == events > 3:  # the total shows each rise, so the longest pause is known
        patience = min(patience, 2.5 * np.diff(lasting).max())
    onset = first + (int(jumps[0]) if len(jumps) else 1)
    return _Rhythm(None, onset, events, math.ceil(patience) + 2)


def _in_proportion(increments: Ints, counts: Ints) -> bool:
    if not counts.sum():
        return False
    expected = counts * (increments.sum() / counts.sum())
    return bool((np.abs(increments - expected) <= 0.02 * expected).all())


def _has_stopped(
    rows: Ints,
    amounts: Ints,
    rhythm: _Rhythm,
    signal: Ints | None,
    counts_up: bool,
) -> bool:
    """Whether it levelled off or was emptied, as seen by the scans or in the steps after them."""
    last_rise = int(rows[1:][np.diff(amounts) > 0][-1])
    if rows[-1] - last_rise > rhythm.patience:
        return True
    if signal is None:
        return False
    if len(signal) - 1 > rows[-1]:
        signal = signal[:-1]  # the last step may have ended only after `main()` returned
    # The total fell this far while the holder did not, so such falls are some other holder's.
    during, after = signal[rows[0] : rows[-1] + 1], signal[rows[-1] :]
    others_fall = int((np.maximum.accumulate(during) - during).max())
    if after[0] - after.min() > max((amounts[-1] - amounts[0]) / 2, 1.5 * others_fall):
        return True
    patience = max(rhythm.patience, 8)
    if len(signal) - rows[0] < 2 * patience:
        return False
    recent, earlier = signal[-patience:], signal[-2 * patience : -patience]
    if counts_up and others_fall <= (amounts[-1] - amounts[0]) / rhythm.rises:
        return bool(recent.max() <= earlier.max() and recent.min() <= earlier.min())
    return bool(recent.max() == recent.min())


def _has_slowed(rows: Ints, amounts: Ints, events: int) -> bool:
    """A cache with a finite set of keys gains ever fewer, by more than chance would explain."""
    thirds = np.interp(np.linspace(rows[0], rows[-1], 4), rows, amounts)
    early, _, late = np.diff(thirds) * events / (amounts[-1] - amounts[0])
    return late < SLOWED * early and early - late > 2 * math.sqrt(early + late)
