import gzip
import json
import os
import pickle
import resource

import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_logs import GIB, MIB, explain

from memprof.allocator import CachingAllocator, OutOfMemory
from memprof.common.errors import InputError
from memprof.explain.reader import explain_path


class Recorder:
    """Drives the allocator model, and writes down what `_snapshot()` would."""

    def __init__(self, capacity=None, expandable=False, device=0):
        self.allocator = CachingAllocator(capacity, expandable=expandable, on_reserve=self.reserved)
        self.device, self.trace = device, []

    def note(self, action, size, frames=(), **more):
        self.trace.append(
            {"action": action, "size": size, "stream": 0, "frames": [*frames], **more}
        )

    def reserved(self, pool, address, change):
        verbs = ("map", "unmap") if self.allocator.expandable else ("alloc", "free")
        self.note(f"segment_{verbs[change < 0]}", abs(change), addr=address)

    def malloc(self, size, line=1, function="forward"):
        frames = [{"filename": "/home/ada/net.py", "line": line, "name": function}]
        try:
            block = self.allocator.malloc(size)
        except OutOfMemory:
            free = self.allocator.capacity - self.allocator.reserved
            return self.note("oom", size, frames, device_free=free)
        self.note("alloc", size, frames, addr=block.address)
        return block

    def free(self, block):
        for action in ("free_requested", "free_completed"):
            self.note(action, block.requested, addr=block.address)
        self.allocator.free(block)

    def snapshot(self):
        segments = []
        for segment in self.allocator.segments():
            blocks, at = [], segment.address
            for address, size, _ in [*segment.used, (segment.address + segment.size, 0, 0)]:
                blocks += [{"size": address - at, "state": "inactive"}] * (address > at)
                blocks += [{"size": size, "state": "active_allocated"}] * (size > 0)
                at = address + size
            segments.append(
                {
                    "device": self.device,
                    "address": segment.address,
                    "total_size": segment.size,
                    "stream": 0,
                    "segment_type": "small" if segment.small else "large",
                    "segment_pool_id": (0, 0),
                    "is_expandable": self.allocator.expandable,
                    "blocks": blocks,
                }
            )
        return {"segments": segments, "device_traces": [[]] * self.device + [self.trace]}


def explained(snapshot, protocol=4):
    return explain(pickle.dumps(snapshot, protocol))


def test_snapshots_from_real_gpus(shared):
    folder = shared / "gpu-truth/snapshots"
    for name, truth in json.loads((folder / "truth.json").read_text()).items():
        explanation = explain_path(str(folder / name)).to_dict()
        for seen, wanted in zip(explanation["devices"], truth["devices"], strict=True):
            wanted = {**wanted, "device": f"cuda:{wanted['device']}"}
            assert {key: seen[key] for key in wanted} == wanted, name
        assert explanation["findings"] == [], name


sizes = st.integers(1, 2 * MIB) | st.integers(MIB, 40 * MIB)


@given(st.lists(sizes | st.integers(-9, 0), min_size=1, max_size=60), st.booleans())
def test_peaks_equal_the_allocators_own(moves, expandable):
    recorder, live = Recorder(expandable=expandable), []
    live.append(recorder.malloc(1))
    for move in moves:
        if move > 0:
            live.append(recorder.malloc(move))
        elif move == 0:
            recorder.allocator.empty_cache()
        elif live:
            recorder.free(live.pop(move % len(live)))
    (device,), truth = explained(recorder.snapshot()).devices, recorder.allocator
    assert (device.peak_allocated, device.peak_reserved) == (
        truth.peak_allocated,
        truth.peak_reserved,
    )
    assert (device.final_allocated, device.final_reserved) == (truth.allocated, truth.reserved)
    assert sum(holder.size for holder in device.holders) == truth.peak_allocated


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_the_lines_that_held_the_peak_are_named_though_they_are_gone(protocol):
    recorder = Recorder()
    older = recorder.malloc(20 * MIB)
    recorder.trace.clear()
    blocks = [recorder.malloc(100 * MIB, line=7) for _ in range(300)]
    blocks += [recorder.malloc(50 * MIB, line=9), older]
    for block in blocks:
        recorder.free(block)
    (device,) = explained(recorder.snapshot(), protocol).devices
    assert [(h.site and h.site.line, h.size // MIB) for h in device.holders] == [
        (7, 30_000),
        (9, 50),
        (None, 20),
    ]


def fragmented(capacity):
    recorder = Recorder(capacity, device=1)
    recorder.free(recorder.malloc(8 * GIB))
    for block in [recorder.malloc(GIB) for _ in range(8)][::2]:
        recorder.free(block)
    return recorder


@pytest.mark.parametrize(("size", "cause"), [(2 * GIB, "fragmentation"), (5 * GIB, "capacity")])
def test_an_oom_event_is_diagnosed_on_its_own_device(size, cause):
    recorder, healthy = fragmented(8 * GIB), Recorder()
    recorder.malloc(size, line=31, function="validate")
    healthy.malloc(MIB)
    snapshot = recorder.snapshot()
    snapshot["segments"] += healthy.snapshot()["segments"]
    explanation = explained(snapshot)
    assert [(d.device, d.oom) for d in explanation.devices] == [("cuda:0", False), ("cuda:1", True)]
    (finding,) = explanation.findings
    assert (finding.cause, finding.phase, finding.device) == (cause, "eval", "cuda:1")
    assert (finding.bytes, finding.sites[0].line) == (size, 31)


def test_fragmentation_without_a_failure_is_a_note():
    (finding,) = explained(fragmented(None).snapshot()).findings
    assert (finding.kind, finding.severity, finding.bytes) == ("fragmentation", "note", 4 * GIB)


def test_a_gzipped_list_of_segments_has_no_peaks():
    segments = fragmented(None).snapshot()["segments"]
    (device,) = explain(gzip.compress(pickle.dumps(segments))).devices
    assert (device.peak_allocated, device.final_allocated) == (None, 4 * GIB)


@pytest.mark.parametrize("protocol", range(6))
def test_a_pickle_never_runs_code(protocol, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(InputError, match="pickle"):
        explained({"segments": [], "extra": MakesFolder()}, protocol)
    assert not (tmp_path / "ran").exists()


def repeated_records():
    (segment,) = fragmented(None).snapshot()["segments"]
    return {"segments": [{**segment, "blocks": [{"size": 0, "state": ""}] * 50_000}] * 50_000}


BAD = {
    "cut short": pickle.dumps(fragmented(None).snapshot())[:-40],
    "no segments": pickle.dumps({"weights": [1.0]}),
    "not a list of records": pickle.dumps({"segments": [3]}),
    "no valid address": pickle.dumps({"segments": [{"device": 0, "address": -1}]}),
    "no valid addr$": pickle.dumps({"segments": [], "device_traces": [[{"action": "alloc"}]]}),
    "over and over": pickle.dumps(repeated_records()),
    "damaged": b"\x80\x04}}}sss.",
    "other data": b"\x80\x04}K\x00" + b"\x85" * 1_000_000 + b"K\x00s.",  # a key nested that deep
    "holds other": b"\x80\x04}r\xff\xff\xff\x7f" + b"N" * 20 + b".",  # a 16 GiB memo
}


@pytest.mark.parametrize("complaint", BAD)
def test_a_bad_snapshot_is_refused_with_its_cause(complaint):
    with pytest.raises(InputError, match=complaint):
        explain(BAD[complaint])


def test_a_snapshot_that_memory_cannot_hold_is_not_called_damaged(cli, tmp_path):
    (tmp_path / "snapshot").write_bytes(pickle.dumps({"segments": [{} for _ in range(4_000_000)]}))

    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (250 * MIB, 250 * MIB))

    done = cli("explain", tmp_path / "snapshot", preexec_fn=limit)

    assert done.returncode == 2 and done.stderr.startswith("memprof: memory ran out while reading")


def test_an_oversized_snapshot_is_refused_unread(tmp_path):
    with (tmp_path / "big.pickle").open("wb") as file:
        file.write(b"\x80\x04")
        file.truncate(GIB + 1)
    with pytest.raises(InputError, match="over the limit of 1 GiB"):
        explain_path(str(tmp_path / "big.pickle"))


def test_the_command_prints_peaks_holders_and_the_failure(cli, tmp_path):
    recorder = fragmented(8 * GIB)
    recorder.malloc(2 * GIB)
    (tmp_path / "snapshot").write_bytes(pickle.dumps(recorder.snapshot()))
    text = " ".join(cli("explain", tmp_path / "snapshot").stdout.split())
    assert "peak 8.00 GiB allocated, 8.00 GiB reserved" in text
    assert "8.00 GiB 100% /home/ada/net.py:1 in forward (1 block)" in text
    assert "error: cuda:1 ran out of memory" in text and "expandable_segments" in text


def test_the_peak_has_a_row_for_each_line_and_one_for_what_has_no_stack():
    recorder = Recorder()
    recorder.malloc(12 * MIB)
    recorder.trace.clear()
    blocks = [recorder.malloc(20 * MIB, line=7) for _ in range(2)]
    blocks.append(recorder.malloc(30 * MIB, line=9, function="_init_group"))
    for block in blocks:
        recorder.free(block)
    (device,) = explained(recorder.snapshot()).to_dict()["devices"]
    peak = device["peak"]
    assert (peak["bytes"], peak["phase"], peak["step"]) == (82 * MIB, device["peak_phase"], None)
    assert [
        (row["bytes"], row["count"], row["category"], [site["line"] for site in row["sites"]])
        for row in peak["tensors"]
    ] == [
        (40 * MIB, 2, "activations", [7]),
        (30 * MIB, 1, "optimizer_state", [9]),
        (12 * MIB, 1, "unknown", []),
    ]
    assert {row[key] for row in peak["tensors"] for key in ("shape", "dtype", "holder")} == {None}


def test_real_snapshots_rows_add_up_to_their_peak(shared):
    for path in (shared / "gpu-truth/snapshots").glob("*.pickle"):
        for device in explain_path(str(path)).to_dict()["devices"]:
            if device["peak_allocated"] is None:
                assert device["peak"] is None, path.name
                continue
            sizes = [row["bytes"] for row in device["peak"]["tensors"]]
            assert sum(sizes) == device["peak"]["bytes"] == device["peak_allocated"], path.name
            assert sizes == sorted(sizes, reverse=True), path.name
