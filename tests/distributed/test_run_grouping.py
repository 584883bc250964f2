"""Which recordings in a folder make one run, and what a folder of bad ones gets."""

import json
import os
import shutil
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from written_ranks import Rank

import memprof
from memprof.cli import main
from memprof.recording import schema
from memprof.recording.runs import find_run


def run_of(path):
    return [reader.path for reader in find_run(path)]


def test_a_repeated_rank_starts_a_new_run(tmp_path):
    first = [Rank(tmp_path, rank, at=rank).end() for rank in (0, 1)]
    second = [Rank(tmp_path, rank, at=21 - rank).end(30) for rank in (0, 1)]
    assert run_of(tmp_path) == second
    assert run_of(first[1]) == first


def test_run_ids_tell_simultaneous_jobs_apart(tmp_path):
    paths = {
        (job, rank): Rank(tmp_path, rank, at=2 * rank + at, run_id=job).end()
        for at, job in enumerate("ab")
        for rank in (0, 1)
    }
    assert run_of(paths["a", 0]) == [paths["a", 0], paths["a", 1]]


def test_a_rank_from_long_ago_fills_no_gap(tmp_path):
    Rank(tmp_path, 1).end()
    new = Rank(tmp_path, 0, at=5000).end(5010)
    assert run_of(tmp_path) == [new]


def test_files_from_several_nodes_with_a_missing_one_and_a_second_copy(tmp_path):
    together = tmp_path / "together"
    together.mkdir()
    for rank in (0, 1, 2, 3, 6, 7):
        node = f"node{rank // 2}"
        shutil.copy(Rank(tmp_path / node, rank, 8, host=node, at=-rank).train().end(), together)
    shutil.copy(next(together.iterdir()), together / "copy.memprof")
    run = memprof.load(together)
    report = run.to_dict()
    assert [device["rank"] for device in report["devices"]] == [0, 1, 2, 3, 6, 7]
    assert report["missing_ranks"] == [4, 5] and "No recording from ranks 4-5" in str(run)
    assert run_of(together / "copy.memprof") == run_of(together)


def test_ranks_that_learn_their_place_after_the_header(tmp_path):
    paths = [
        Rank(tmp_path, 0, 1, pid=rank, at=-rank).event(schema.Identity(rank, 2), 5).train().end()
        for rank in (0, 1)
    ]
    assert run_of(tmp_path) == run_of(paths[1]) == paths
    assert [device["rank"] for device in memprof.load(tmp_path).to_dict()["devices"]] == [0, 1]


def test_a_parent_that_only_spawned_is_not_the_newest_run(tmp_path):
    paths = []
    for rank, node in enumerate(("node-a", "node-b")):
        parent = Rank(tmp_path, 0, 1, host=node, at=4 * rank).end().name
        paths.append(Rank(tmp_path, rank, host=node, at=4 * rank + 2, parent=parent).end())
    assert run_of(tmp_path) == paths


@settings(max_examples=60)
@given(lost=st.integers(1, 330), junk=st.sampled_from([b"", b"\0" * 4096, b"\xff{["]))
def test_a_torn_tail_loses_only_that_tail(tmp_path_factory, lost, junk):
    path = Rank(tmp_path_factory.mktemp("torn"), 0, 1).train(10).end()
    kept = path.read_bytes()[:-lost]
    path.write_bytes(kept + junk)
    whole_rows = sum(line.startswith(b"[") for line in kept.split(b"\n")[:-1])
    report = memprof.load(path).to_dict()
    assert (report["status"], report["steps"]) == ("killed", whole_rows)


BAD_FILES = {
    "empty": (b"", "is empty"),
    "a log": (b"Traceback (most recent call last):\n", "not a memprof recording"),
    "a pickle": (b"\x80\x04\x95" + bytes(range(256)), "not a memprof recording"),
    "a newer format": (b'{"memprof":2,"shape":"new"}\n', "format 2"),
    "a torn header": (b'{"memprof":1,"host":"no', "damaged header"),
    "deep nesting": (b'{"memprof":' + b"[" * 100_000, "damaged header"),
    "a huge line": (
        b'{"memprof":1,"host":"h","pid":1,"started":1}\n' + b"[" * 2**23,
        "limit of 4 MiB",
    ),
}


@pytest.mark.parametrize("name", BAD_FILES)
@pytest.mark.parametrize("given_as", ["file", "folder"])
def test_a_bad_file_gets_one_line(tmp_path, capsys, name, given_as):
    content, cause = BAD_FILES[name]
    (path := tmp_path / "bad.memprof").write_bytes(content)
    assert main(["report", str(path if given_as == "file" else tmp_path), "--json"]) == 2
    printed = capsys.readouterr()
    assert printed.out == "" and cause in printed.err and printed.err.count("\n") == 1


def test_an_empty_or_absent_folder_gets_one_line(tmp_path, capsys):
    assert [main(["report", str(path)]) for path in (tmp_path, tmp_path / "absent")] == [2, 2]
    empty, absent = capsys.readouterr().err.splitlines()
    assert "no recordings" in empty and "does not exist" in absent


def test_an_older_run_never_stands_in_for_an_unreadable_one(tmp_path, capsys):
    for rank in (0, 1):
        Rank(tmp_path, rank).end()
    (newer := tmp_path / "new.memprof").write_bytes(BAD_FILES["a newer format"][0])
    os.utime(newer, (time.time() + 60,) * 2)
    assert main(["report", str(tmp_path)]) == 2 and "upgrade" in capsys.readouterr().err


def test_one_unreadable_rank_does_not_hide_the_others(tmp_path, capsys):
    Rank(tmp_path, 0).train().end()
    Rank(tmp_path, 1).end().write_bytes(b"")
    assert main(["report", str(tmp_path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["missing_ranks"] == [1]
