"""Turns the phase machine's totals into the recording's rows."""

import time

from memprof.capture.core.event_log import Journal
from memprof.capture.core.meter import Meter, Stretch
from memprof.recording import schema
from memprof.recording.codec import encode_row


class RowWriter:
    def __init__(self, journal: Journal, meter: Meter) -> None:
        self._journal = journal
        self._meter = meter

    def step(
        self, totals: dict[str, Stretch], rss: int, gc_freed: dict[int, int], elements: int
    ) -> None:
        journal = self._journal
        time_ms = int((time.time() - journal.header.started) * 1000)
        lines = b""
        for device in self._meter.watched:
            self._meter.declare(device)
            now = self._meter.at_step_end(device)
            head = [schema.ROW_STEP, device, journal.step, time_ms, now.requested, now.blocks, rss]
            head += (gc_freed.get(device, 0), elements, now.retries)
            lines += encode_row(head + self._entries(totals, device))
        if not lines:  # an unsupported device: steps and host memory are all there is
            unknown = schema.UNKNOWN
            head = [schema.ROW_STEP, self._meter.declare_unmeasured(), journal.step, time_ms]
            lines = encode_row([*head, unknown, unknown, rss, 0, elements, 0])
        journal.write_rows(lines)

    def outside_steps(self, kind: int, totals: dict[str, Stretch]) -> None:
        for device in self._meter.sources:
            if entries := self._entries(totals, device):
                self._meter.declare(device)
                self._journal.write_rows(encode_row([kind, device, self._journal.step, *entries]))

    def _entries(self, totals: dict[str, Stretch], device: int) -> list[int]:
        entries = []
        for phase, stretch in totals.items():
            if device in stretch:
                entries.append(self._journal.phase_index(phase))
                entries += stretch[device]
        return entries
