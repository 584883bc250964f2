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


def ranks_of(path):
    return [(reader.path, reader.read().rank) for reader in find_run(path)]


@pytest.mark.parametrize("differs", ["port", "address", "host"])
def test_jobs_that_meet_in_different_places_are_never_mixed(tmp_path, differs):
    paths = {
        (job, rank): Rank(
            tmp_path, rank, at=2 * rank + at, rendezvous={"port": "29500", differs: job}
        ).end()
        for at, job in enumerate("ab")
        for rank in (0, 1)
    }
    for job in "ab":
        assert run_of(paths[job, 0]) == [paths[job, 0], paths[job, 1]]


def test_each_nodes_command_joins_the_run_of_its_ranks(tmp_path):
    def child(node, rank, size=2, **header):
        return Rank(tmp_path, rank, size, host=node, command=node, role="child", **header).train()

    ranks = [child(node, rank, at=20 + rank).end(30) for rank, node in enumerate("ab")]
    before = child("b", 0, 1, pid=7).end()
    assert ranks_of(before) == ranks_of(tmp_path) == [(ranks[0], 0), (ranks[1], 1), (before, 2)]
    assert memprof.load(tmp_path).to_dict()["missing_ranks"] == []


def test_a_ranks_subprocess_is_not_that_rank_again(tmp_path):
    ranks = [Rank(tmp_path, rank, command=str(rank)).train().end() for rank in (0, 1)]
    below = {"command": "1", "role": "child", "ancestors": [101]}
    scorer = Rank(tmp_path, 1, pid=7, at=3, **below).train(peak=30 * 2**30).end()
    Rank(tmp_path, 1, pid=8, at=4, **below).end()  # it only made a model
    assert ranks_of(tmp_path) == [(ranks[0], 0), (ranks[1], 1), (scorer, 2)]
    report = memprof.load(tmp_path).to_dict()
    assert (report["missing_ranks"], report["findings"]) == ([], [])  # and it is no imbalance


def test_a_script_that_only_starts_others_is_left_out_unless_it_was_killed(tmp_path):
    for command, at in (("ended", 0), ("killed", 100)):
        script = Rank(tmp_path, 0, 1, command=command, at=at)
        main = script.end(at + 9) if command == "ended" else script.vanish(at + 9, "setup")
        below = {"command": command, "role": "child", "ancestors": [100], "pid": 7}
        child = Rank(tmp_path, 0, 1, at=at + 1, **below).train().end(at + 5)
        assert run_of(main) == run_of(tmp_path) == [main, child][command == "ended" :]
