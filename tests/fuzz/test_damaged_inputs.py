"""A short seeded run of the fuzzer's targets: damaged input is answered or refused."""

import pickle
from pathlib import Path

import pytest
from fuzz_targets import TARGETS
from hypothesis import given
from hypothesis import strategies as st

LOGS = [path.read_bytes() for path in sorted(Path(__file__).parent.parent.glob("cases/logs/*.log"))]
BLOCK = {"size": 512, "state": "active_allocated"}
SEGMENT = {"device": 0, "address": 0, "total_size": 512, "segment_type": "small", "blocks": [BLOCK]}
TRACE = [{"action": action, "addr": 0, "size": 9, "stream": 0} for action in ("alloc", "oom")]
# reader: a sound sample, and something that its answer says
SAMPLES = {
    "snapshot": (
        pickle.dumps({"segments": [SEGMENT], "device_traces": [TRACE]}),
        "512 b allocated",
    ),
    "recording": (
        b'{"memprof":1,"host":"a","pid":1,"started":1.0,"process_started":1.0}\n'
        b'{"type":"host","time":2.0,"rss":9,"used":9,"limit":99}\n'
        b'{"type":"end","time":3.0,"status":"finished"}\n',
        "9 b of 99 b",
    ),
}


@given(st.lists(st.tuples(st.sampled_from(LOGS), st.slices(1000)), min_size=1, max_size=4))
def test_spliced_logs(pieces):
    assert TARGETS["log"](b"".join(log[part.start : part.stop] for log, part in pieces))


@pytest.mark.parametrize("reader", SAMPLES)
def test_any_one_byte_changed(reader):
    sample, answer = SAMPLES[reader]
    assert answer in TARGETS[reader](sample).lower()
    for at, byte in enumerate(sample):
        assert TARGETS[reader](sample[:at] + bytes([byte ^ 1]) + sample[at + 1 :])
