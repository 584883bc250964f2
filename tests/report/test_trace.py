import json

import made_up
import pytest
from made_up import Script, analysis_of, fine_tune, leak_finding

from memprof.common.units import GIB
from memprof.recording import schema
from memprof.report import trace

REQUIRED = {
    "M": {"name", "pid", "args"},
    "X": {"name", "pid", "tid", "ts", "dur"},
    "C": {"name", "pid", "ts", "args"},
    "i": {"name", "pid", "tid", "ts", "s"},
}


def events_of(path, findings=()):
    """The trace's events, once they are seen to follow the format and to nest."""
    events = json.loads("".join(trace.trace_text(analysis_of(path, findings))))["traceEvents"]
    open_until = {}
    for event in events:
        assert REQUIRED[event["ph"]] <= event.keys() and event.get("ts", 0) >= 0
        if event["ph"] == "C":
            assert all(type(value) is int and value >= 0 for value in event["args"].values())
        if event["ph"] == "X":
            ends = open_until.setdefault((event["pid"], event["tid"]), [])
            ends[:] = [end for end in ends if end > event["ts"]]
            assert event["dur"] > 0 and len(ends) <= (event["cat"] == "phase")
            assert all(event["ts"] + event["dur"] <= end for end in ends)
            ends.append(event["ts"] + event["dur"])
    return events


def slices(events, category):
    return [event for event in events if event.get("cat") == category]


def counter(events, name):
    return [event["args"]["bytes"] for event in events if event["name"] == name]


def test_phases_are_slices_in_order_and_memory_is_counters(tmp_path):
    events = events_of(fine_tune(tmp_path, 101, eval_peak=15 * GIB).end(), [leak_finding()])
    names = [event["name"] for event in slices(events, "phase")]
    step = ["forward", "backward", "optimizer_step", "other"]
    assert names[:5] == ["setup", *step] and names[-10:] == [*step, "log", "eval", *step]
    ends = [event["ts"] + event["dur"] for event in slices(events, "step")]
    assert ends == [1_000_000 + n * 200_000 for n in range(1, 102)]
    assert max(counter(events, "cuda:0 allocated")) == 15 * GIB
    assert [(e["name"], e["ts"]) for e in slices(events, "finding")] == [("leak", ends[49])]


def test_ranks_share_a_clock_and_a_failure_is_marked(tmp_path):
    Script(tmp_path, rank=0, world_size=2).train(3).end()
    late = Script(tmp_path, rank=1, world_size=2, started=made_up.STARTED + 2).train(3)
    late.between({"forward": (23 * GIB, 23 * GIB)}, schema.ROW_UNFINISHED)
    late.end("oom", phase="forward")
    events = events_of(tmp_path)
    first, second = (event for event in events if event["name"] == "step 2")
    assert second["ts"] - first["ts"] == 2_000_000 and first["pid"] != second["pid"]
    names = {event["name"] for event in events}
    assert {"step 4 (unfinished)", "out of memory in forward, after step 3"} <= names


def test_a_long_run_is_merged_and_keeps_its_spike_and_its_last_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(trace, "STEP_SLICES", 40)
    script = Script(tmp_path).train(333).train(activations=15 * GIB).train(666)
    events = events_of(script.end())
    names = [event["name"] for event in slices(events, "step")]
    assert len(names) == 40 and (names[0], names[-1]) == ("steps 1-33", "step 1000")
    assert max(counter(events, "cuda:0 allocated")) == 21.5 * GIB


@pytest.mark.parametrize("kind", ["cpu", "census"])
@pytest.mark.parametrize("steps", [0, 1, 60])
def test_instant_steps_and_unknown_figures_still_give_a_trace(tmp_path, monkeypatch, kind, steps):
    monkeypatch.setattr(made_up, "STEP_MS", 0)
    events = events_of(fine_tune(tmp_path, steps, kind=kind).end())
    assert len(slices(events, "step")) == steps
    assert counter(events, "cpu allocated") and not counter(events, "cpu reserved")
