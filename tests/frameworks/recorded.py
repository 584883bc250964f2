"""Ways to look at what a test's training left on disk."""

from pathlib import Path

import torch

import memprof
from memprof.recording.runs import find_run

TRAINING_PHASES = {"setup", "forward", "backward", "optimizer_init", "optimizer_step"}
EVERY_PHASE = TRAINING_PHASES | {"eval", "log", "save"}


def same_weights(one, other):
    pairs = zip(one.state_dict().values(), other.state_dict().values(), strict=True)
    return all(torch.equal(a, b) for a, b in pairs)


def recordings_in(folder):
    """Oldest first."""
    paths = [p for p in Path(folder).rglob("memprof-runs/*") if p.suffix != ".html"]
    return sorted((find_run(p)[0].read() for p in paths), key=lambda r: r.header.started)


def only_recording(folder):
    (recording,) = recordings_in(folder)
    return recording


def steps_of(recording):
    return recording.devices[0].step.tolist()


def phases_of(recording):
    return recording.devices[0].phases


def steps_with(recording, phase):
    """The steps that a phase was part of, or came after."""
    series = recording.devices[0]
    return sorted({series.step_at(int(row)) for row in series.phases[phase].rows})


def peak_of(recording, phase):
    return int(phases_of(recording)[phase].peak_allocated.max())


def alarms(recording):
    return [f.summary for f in memprof.load(recording.path).findings if f.severity != "note"]
