"""The detectors that judge one device of one process, live and in the final report."""

import dataclasses
from collections.abc import Callable, Iterable

from memprof.analysis.finding import Finding
from memprof.recording.model import DeviceSeries, Recording

Detector = Callable[[Recording, DeviceSeries], Iterable[Finding]]

DETECTORS: tuple[Detector, ...] = ()


def findings_of(recording: Recording) -> list[Finding]:
    return [
        dataclasses.replace(
            finding, ranks=[recording.rank], device=finding.device or series.device.name
        )
        for series in recording.devices
        for detect in DETECTORS
        for finding in detect(recording, series)
    ]
