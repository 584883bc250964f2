"""Runs the detectors that judge one device of one process, live and in the final report."""

import dataclasses
import importlib
from collections.abc import Callable, Iterable

from memprof.analysis.detectors.library_fixes import with_library_fix
from memprof.analysis.finding import Finding
from memprof.analysis.kinds import KINDS
from memprof.recording.model import DeviceSeries, Recording

Detector = Callable[[Recording, DeviceSeries], Iterable[Finding]]


def findings_of(recording: Recording) -> list[Finding]:
    detectors = [_load(kind.detector) for kind in KINDS.values() if kind.detector]
    return [
        dataclasses.replace(
            with_library_fix(finding, recording),
            ranks=[recording.rank],
            device=finding.device or series.device.name,
        )
        for series in recording.devices
        for detect in detectors
        for finding in detect(recording, series)
    ]


def _load(name: str) -> Detector:
    file, _, function = name.partition(".")
    return getattr(importlib.import_module(f"{__package__}.{file}"), function)
