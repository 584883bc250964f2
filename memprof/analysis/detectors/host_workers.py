"""DataLoader workers that keep growing: a cache in each, or pages copied on write."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from memprof.analysis.detectors.capacity import ends_too_late, host_steps_left, runs_out
from memprof.analysis.finding import Finding
from memprof.common.units import MIB, count_of, format_size
from memprof.recording.model import DeviceSeries, Recording
from memprof.recording.schema import Workers

LEAST_SAMPLES = 5
LEAST_GROWTH = 64 * MIB
_CACHE_FIX = (
    "Each worker fills its own copy of what the data set keeps. Drop the cache, bound it, or "
    "fill one shared array before the workers start."
)
_COPY_FIX = (
    "Reading a Python object writes its reference count, so each forked worker ends up with its "
    "own copy of the data set. Keep the records in a NumPy array, a tensor or an Arrow table."
)


def samples_by_loader(recording: Recording) -> list[list[Workers]]:
    loaders: dict[int, dict[int, Workers]] = defaultdict(dict)
    for sample in recording.all(Workers):
        loaders[sample.loader][sample.row] = sample
    return [list(samples.values()) for samples in loaders.values()]


def find_worker_leaks(recording: Recording, series: DeviceSeries) -> Iterator[Finding]:
    rates = [(_rate(samples), samples) for samples in samples_by_loader(recording)]
    rate, samples = max(rates, key=lambda pair: pair[0], default=(0.0, []))
    if not rate or not len(series):
        return
    first, last = samples[0], samples[-1]
    size = last.private - first.private
    is_copied = 2 * (last.resident - first.resident) < size
    holders = (sample.largest if is_copied else sample.cache for sample in samples)
    holder = next(filter(None, holders), None)
    # Workers that start anew with each epoch give it all back then.
    has_restarted = any(other.loader > last.loader for other in recording.all(Workers))
    steps_left = None if has_restarted else host_steps_left(recording, rate)
    how = "as they copy the parent's pages" if is_copied else "outside the main process"
    until = "" if last.is_persistent else ", until the epoch ends"
    yield Finding(
        kind="host_leak",
        severity="error" if ends_too_late(recording, series, steps_left) else "warning",
        cause="copy_on_write" if is_copied else "worker_cache",
        summary=(
            f"Host leak: the memory of {count_of(last.count, 'DataLoader worker')} grows by "
            f"{format_size(rate)} a step, {how}{until}." + runs_out(series, steps_left, "Host RAM")
        ),
        fix=_COPY_FIX if is_copied else _CACHE_FIX,
        device="cpu",
        step=first.step,
        bytes=size,
        bytes_per_step=round(rate),
        steps_left=steps_left,
        sites=holder.sites if holder else [],
        holder=holder.path if holder else None,
        _holder_note="inferred from the data set in the main process",
        _rows=(first.row - 1, last.row - 1),
    )


def doubts_about_workers(recording: Recording) -> Iterator[str]:
    for samples in samples_by_loader(recording):
        rises = np.diff([sample.private for sample in samples])
        if 2 < len(samples) < LEAST_SAMPLES and rises.min() * len(rises) >= LEAST_GROWTH:
            size = format_size(int(rises.sum()))
            yield f"DataLoader workers grew by {size}, in too few steps to judge"


def _rate(samples: list[Workers]) -> float:
    """Bytes a step, or 0 unless it went on to the last sample. A collection makes single jumps."""
    if len(samples) < LEAST_SAMPLES:
        return 0.0
    steps = np.diff([sample.row for sample in samples])
    if steps.min() <= 0:
        return 0.0
    rates = np.diff([sample.private for sample in samples]) / steps
    usual = float(np.median(np.repeat(rates, np.minimum(steps * 64 // steps.sum() + 1, 64))))
    goes_on = rates[-2:].min() > 0.2 * usual and (rates > 0.1 * usual).mean() >= 0.75
    return usual if goes_on and usual * steps.sum() >= LEAST_GROWTH else 0.0
