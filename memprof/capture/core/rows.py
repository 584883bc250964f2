"""Turns the phase machine's totals into the recording's rows."""

import time

from memprof.capture.core.event_log import EventLog
from memprof.capture.core.meter import Interval, Meter
from memprof.recording import schema
from memprof.recording.codec import encode_row


class RowWriter:
    """Writes a row for each device at the end of a step, and for what comes between steps."""

    def __init__(self, event_log: EventLog, meter: Meter) -> None:
        self._event_log = event_log
        self._meter = meter

    def step(
        self, totals: dict[str, Interval], rss: int, gc_freed: dict[int, int], elements: int
    ) -> None:
        event_log = self._event_log
        time_ms = int((time.time() - event_log.header.started) * 1000)
        lines = b""
        for device in self._meter.watched:
            self._meter.declare(device)
            now = self._meter.at_step_end(device)
            head = [
                schema.ROW_STEP,
                device,
                event_log.step,
                time_ms,
                now.requested,
                now.blocks,
                rss,
            ]
            head += (gc_freed.get(device, 0), elements, now.retries)
            lines += encode_row(head + self._entries(totals, device))
        if not lines:  # an unsupported device: steps and host memory are all there is
            unknown = schema.UNKNOWN
            head = [schema.ROW_STEP, self._meter.declare_unmeasured(), event_log.step, time_ms]
            lines = encode_row([*head, unknown, unknown, rss, 0, elements, 0])
        event_log.write_rows(lines)

    def outside_steps(self, kind: int, totals: dict[str, Interval]) -> None:
        for device in self._meter.sources:
            if entries := self._entries(totals, device):
                self._meter.declare(device)
                self._event_log.write_rows(
                    encode_row([kind, device, self._event_log.step, *entries])
                )

    def _entries(self, totals: dict[str, Interval], device: int) -> list[int]:
        entries = []
        for phase, interval in totals.items():
            if device in interval:
                entries.append(self._event_log.phase_index(phase))
                entries += interval[device]
        return entries
