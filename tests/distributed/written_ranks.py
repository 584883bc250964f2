"""Recordings of jobs that are too large, or too unlucky, to run in a test."""

import dataclasses

from memprof.common.units import GIB
from memprof.recording import schema
from memprof.recording.codec import encode_event, encode_row
from memprof.recording.writer import Writer

STARTED = 1_750_000_000.0


class Rank:
    """Times are seconds after STARTED. Its host is never this one, so its heartbeat is stale."""

    def __init__(self, folder, rank=0, world_size=2, *, at=0.0, capacity=32 * GIB, **header):
        header = {"host": "node-a", "pid": 100 + rank, **header}
        self.header = schema.Header(
            1, started=STARTED + at, rank=rank, world_size=world_size, **header
        )
        self.writer = Writer(folder, self.header, print)
        self.path, self.steps = self.writer.path, 0
        self.event(schema.Device(0, f"cuda:{rank % 8}", "V100", capacity), at)

    def event(self, event, at):
        event = dataclasses.replace(event, step=self.steps, time=STARTED + at)
        self.writer.append(encode_event(event))
        return self

    def train(self, steps=3, floor=4 * GIB, peak=10 * GIB):
        for _ in range(steps):
            self.steps += 1
            head = [schema.ROW_STEP, 0, self.steps, self.steps, floor, 1, GIB, 0, 1, 0]
            self.writer.append(encode_row(head + _entry("forward", peak, floor)))
        return self

    def between(self, phase, peak, floor=4 * GIB):
        row = [schema.ROW_BETWEEN, 0, self.steps, *_entry(phase, peak, floor)]
        self.writer.append(encode_row(row))
        return self

    def vanish(self, at, phase="forward", **figures):
        self.writer.set_heartbeat(schema.Heartbeat(STARTED + at, self.steps, phase, **figures))
        self.writer.close()
        return self.path

    def end(self, at=10.0, status="finished", error=None, phase=None):
        return self.event(schema.End(status, error, phase), at).vanish(at)


def _entry(phase, peak, end):
    return [schema.PHASES.index(phase), peak, end, peak, peak, 0]
