"""Whatever is written is read back, and damage costs only what it touches."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import memprof
from memprof.common.errors import InputError
from memprof.common.units import format_size, parse_size
from memprof.recording import schema
from memprof.recording.codec import decode, encode_event, encode_heartbeat, encode_row
from memprof.recording.reader import Reader
from memprof.recording.writer import Writer

sizes = st.integers(0, 2**50)
text = st.text(max_size=80)
sites = st.builds(schema.Site, text, sizes, text, text, st.none() | text)
holders = st.builds(schema.Holder, text, text, sizes, sizes, sites=st.lists(sites, max_size=2))


def write(folder, floors):
    writer = Writer(folder, schema.Header(schema.FORMAT, "host", 1, 1.8e9), pytest.fail)
    writer.append(encode_event(schema.Device(0, "cpu")))
    for step, floor in enumerate(floors, 1):
        row = [schema.ROW_STEP, 0, step, step, floor, 1, 0, 0, 0, 0, 1, floor, floor, -1, -1, 0]
        writer.append(encode_row(row))
    writer.close()
    return writer.path


def floors_in(recording):
    return [floor for series in recording.devices for floor in series.floor.tolist()]


@given(st.builds(schema.ScanEvent, sizes, st.lists(holders, max_size=3), st.booleans(), step=sizes))
def test_events_survive_the_round_trip(event):
    assert decode(schema.ScanEvent, json.loads(encode_event(event))) == event


@given(st.builds(schema.Heartbeat, st.just(1.9e9), sizes, text, sizes, sizes, sizes, sizes))
def test_the_slot_always_has_the_same_width(heartbeat):
    line = encode_heartbeat(heartbeat)
    assert len(line) == schema.HEARTBEAT_BYTES
    assert heartbeat.phase.startswith(json.loads(line)["phase"])


@given(st.lists(sizes, min_size=1, max_size=12), st.data())
def test_a_file_that_arrives_in_pieces_shows_just_its_whole_steps(tmp_path_factory, floors, data):
    path = write(tmp_path_factory.mktemp("run"), floors)
    whole = path.read_bytes()
    reader = Reader(path)
    for end in sorted(
        data.draw(st.sets(st.integers(whole.index(b"\n") + 1, len(whole)), max_size=4))
    ):
        path.write_bytes(whole[:end])
        complete = max(whole[:end].count(b"\n") - 3, 0)
        assert floors_in(reader.read()) == floors_in(Reader(path).read()) == floors[:complete]


@pytest.mark.parametrize(
    "line",
    [b"\0\0\0", b"[0,0]", b"[0,9,1]", b'[0,0,"x"]', b"7", b'{"type":"look"}', b"[" * 9999, b"\xff"],
)
def test_a_damaged_line_is_skipped_and_reported(tmp_path, line):
    path = write(tmp_path, [1, 2])
    *start, last = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join([*start, line + b"\n", last]))
    result = memprof.load(tmp_path).to_dict()
    assert result["steps"] == 2
    assert "1 damaged line" in result["notices"][0]


def test_unknown_events_and_fields_are_passed_over(tmp_path):
    path = write(tmp_path, [1])
    with path.open("ab") as file:
        file.write(b'{"type":"future"}\n{"type":"end","status":"finished","mood":1}\n')
    recording = Reader(path).read()
    assert (recording.status, recording.damaged_lines) == ("finished", 0)


def test_a_newer_format_is_refused_by_name(tmp_path):
    (tmp_path / "new.memprof").write_text('{"memprof":99}\n')
    with pytest.raises(InputError, match="format 99.*upgrade memprof"):
        memprof.load(tmp_path)


def test_no_recording_is_overwritten(tmp_path):
    assert len({write(tmp_path, [1]) for _ in range(3)}) == 3


def test_a_size_of_hundreds_of_digits_is_refused():
    with pytest.raises(InputError, match="as a size"):
        parse_size("9" * 400 + "GB")


@given(st.integers(1, 2**44))
def test_a_formatted_size_reads_back(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.005)


@pytest.mark.parametrize("typed", ["24GB", "24 GiB", "24g", " 24.0 gb ", "24576M"])
def test_sizes_as_people_type_them(typed):
    assert parse_size(typed) == 24 * 2**30
