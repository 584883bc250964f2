"""Runs every detector over a run's recordings and gathers what reports need."""

import time
from dataclasses import dataclass
from typing import Any

from memprof.analysis.detectors import findings_of
from memprof.analysis.finding import Finding, identity, in_order
from memprof.analysis.summary import DeviceSummary, summarize
from memprof.recording.model import Recording
from memprof.recording.schema import FORMAT, Header, Notice, Status
from memprof.units import count_of

_WORST_FIRST: tuple[Status, ...] = ("oom", "running", "error", "killed", "finished")


@dataclass
class Analysis:
    recordings: list[Recording]
    status: Status
    steps: int
    devices: list[DeviceSummary]
    findings: list[Finding]
    notices: list[str]  # what was not measured, or is missing from the files

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "status": self.status,
            "steps": self.steps,
            "devices": [device.to_dict() for device in self.devices],
            "findings": [finding.to_dict() for finding in self.findings],
            "notices": list(self.notices),
        }


def analyze(recordings: list[Recording]) -> Analysis:
    findings = [finding for recording in recordings for finding in findings_of(recording)]
    return Analysis(
        recordings=recordings,
        status=min((recording.status for recording in recordings), key=_WORST_FIRST.index),
        steps=max(recording.steps for recording in recordings),
        devices=[summarize(r, series) for r in recordings for series in r.devices],
        findings=_fold_ranks(findings),
        notices=_notices(recordings),
    )


def analyze_nothing(reason: str) -> Analysis:
    empty = Recording(None, Header(FORMAT, "", 0, time.time()), "finished", 0, [], [Notice(reason)])
    return analyze([empty])


def _fold_ranks(findings: list[Finding]) -> list[Finding]:
    """The same finding on many ranks becomes one, with the figures of the worst."""
    folded: list[Finding] = []
    by_identity: dict[object, list[Finding]] = {}
    for finding in in_order(findings):
        twins = by_identity.setdefault(identity(finding), [])
        twin = next((twin for twin in twins if not {*twin.ranks} & {*finding.ranks}), None)
        if twin is None:
            twins.append(finding)
            folded.append(finding)
        else:
            twin.ranks = sorted({*twin.ranks, *finding.ranks})
    return folded


def _notices(recordings: list[Recording]) -> list[str]:
    notices = [notice.text for recording in recordings for notice in recording.all(Notice)]
    notices += [
        f"Skipped {count_of(recording.damaged_lines, 'damaged line')} of rank {recording.rank}."
        for recording in recordings
        if recording.damaged_lines
    ]
    return list(dict.fromkeys(notices))
