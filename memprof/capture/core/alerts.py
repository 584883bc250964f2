"""Prints each finding once during the run, and passes it on. The final report may withdraw it."""

from memprof.analysis.kinds import KINDS
from memprof.capture.core.event_log import EventLog
from memprof.common.budget import Budget
from memprof.common.messages import warn
from memprof.common.units import MIB

SPIKE = 1.1
STEPS_AFTER_SPIKE = 8  # to see that it was a spike, and not a new level
HOST_GROWTH = 64 * MIB


def _evidence_needed(kind: str, cause: str) -> int:
    """Steps of growth to see before printing it. A cache or a list may be about to level off."""
    if not KINDS[kind].needs_time:
        return 0
    return 100 if cause in ("cache", "container") else 30


class Alerts:
    """Runs the detectors on recent events, but only after something that could be a finding."""

    def __init__(self, event_log: EventLog, budget: Budget) -> None:
        self._event_log = event_log
        self._budget = budget
        self._said: set[object] = set()
        self._said_holders: set[str] = set()
        self._due_row: int | None = None
        self._rss: int | None = None
        self._retries = 0
        self._phase_peaks: dict[str, int] = {}
        self._unjudged_between = 0

    def phase_ended(self, phase: str, peak: int) -> None:
        """One outside any step. The next step shows whether training needs as much."""
        if peak > SPIKE * self._phase_peaks.get(phase, 0):
            self._phase_peaks[phase] = peak
            self._unjudged_between = max(self._unjudged_between, peak)

    def step_ended(self, peak: int, highest_before: int, retries: int, rss: int) -> None:
        if self._event_log.rows > 2 and peak > SPIKE * highest_before:
            self._review_in(STEPS_AFTER_SPIKE)
        if self._unjudged_between and self._event_log.rows >= 2:
            if self._unjudged_between > SPIKE * max(peak, highest_before):
                self._review_in(0)
            self._unjudged_between = 0
        if self._rss is None or self._event_log.rows <= 2:
            self._rss = rss
        if retries > 2 * self._retries or rss - self._rss > max(HOST_GROWTH, self._rss // 20):
            self._retries, self._rss = max(retries, self._retries), rss
            self._review_in(0)

    def holder_grew(self, path: str, times: int) -> None:
        if (times >= 2 or self._event_log.rows > 8) and path not in self._said_holders:
            self._review_in(0 if times >= 2 else STEPS_AFTER_SPIKE)

    def evaluation_ended(self, peak: int, training_peak: int) -> None:
        if training_peak and peak > SPIKE * training_peak and "eval_spike" not in self._said:
            self._review_in(0)

    def forecast_made(self) -> None:
        self._review_in(0)

    def review_if_due(self) -> None:
        is_due = self._due_row is not None and self._event_log.rows >= self._due_row
        if is_due and self._budget.is_left:
            self._due_row = None
            self.review()

    def review(self) -> None:
        rank, listener = self._event_log.header.rank, self._event_log.on_finding
        if rank and listener is None:
            return
        from memprof.analysis.detectors.registry import findings_of
        from memprof.analysis.finding import identity, in_order
        from memprof.analysis.finding_text import format_finding

        with self._budget.charged():
            recent = self._event_log.recent()
            # Without these, the CUDA context and other processes would pass for free memory.
            for sample in self._event_log.sample_room():
                sample.row = recent.steps
                recent.events.append(sample)
            findings = in_order(findings_of(recent))
        for finding in findings:
            first, last = finding._rows or (0, 0)
            is_early = last - first < _evidence_needed(finding.kind, finding.cause)
            is_pressing = finding.steps_left is not None and finding.steps_left < 200
            key = finding.kind if KINDS[finding.kind].is_said_once else identity(finding)
            if finding.severity == "note" or key in self._said or (is_early and not is_pressing):
                continue
            self._said.add(key)
            self._said_holders.add(finding.holder or "")
            if KINDS[finding.kind].may_level_off:
                finding._details.append(("so far", "If this levels off, the report withdraws it."))
            if not rank:
                warn(format_finding(finding))
            if listener is not None:
                listener(finding, self._event_log.rows)

    def _review_in(self, steps: int) -> None:
        row = self._event_log.rows + steps
        self._due_row = row if self._due_row is None else min(self._due_row, row)
