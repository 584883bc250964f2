"""The detectors that judge one device of one process, live and in the final report."""

import dataclasses
from collections.abc import Callable, Iterable

from memprof.analysis.detectors.batch_spikes import find_batch_spikes
from memprof.analysis.detectors.cycle_garbage import find_cycle_garbage
from memprof.analysis.detectors.eval_residue import find_eval_residue
from memprof.analysis.detectors.eval_spikes import find_eval_spikes
from memprof.analysis.detectors.fragmentation import find_fragmentation
from memprof.analysis.detectors.host_leaks import find_host_leaks
from memprof.analysis.detectors.leaks import find_leaks
from memprof.analysis.finding import Finding
from memprof.recording.model import DeviceSeries, Recording

Detector = Callable[[Recording, DeviceSeries], Iterable[Finding]]

DETECTORS: tuple[Detector, ...] = (
    find_leaks,
    find_eval_spikes,
    find_eval_residue,
    find_cycle_garbage,
    find_batch_spikes,
    find_host_leaks,
    find_fragmentation,
)


def findings_of(recording: Recording) -> list[Finding]:
    return [
        dataclasses.replace(
            finding, ranks=[recording.rank], device=finding.device or series.device.name
        )
        for series in recording.devices
        for detect in DETECTORS
        for finding in detect(recording, series)
    ]
