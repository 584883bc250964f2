"""However a log was saved or pasted, it gives the answer of the clean one."""

import bz2
import gzip
import json
import lzma
import textwrap
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_logs import BACKWARD, CASES, GLOO_LOST, answer, oom, steps, traceback

from memprof.explain.input_file import CHUNK
from memprof.explain.log import explain_log

TRUTH = json.loads((CASES / "logs/truth.json").read_text())
LOGS = {name: (CASES / "logs" / name).read_text(encoding="utf-8") for name in TRUTH}
BAR = " 12%|█▏        | 12/100 [00:03<00:22,  4.00it/s]"


def each_line(change):
    return lambda log: "".join(f"{change(line)}\n" for line in log.splitlines())


def hard_wrapped(width):
    return each_line(lambda s: "\n".join(s[i : i + width] for i in range(0, len(s), width)))


def word_wrapped(width):
    return each_line(lambda line: textwrap.fill(line, width))


def stamped(prefix):
    return each_line(lambda line: prefix + line)


def then(first, second):
    return lambda log: second(first(log))


def records(key, log):
    lines = enumerate(log.splitlines(), 1)
    return [{key: f"{line}\n", "timestamp": at, "logName": "stderr"} for at, line in lines]


CHANGES = {
    "colours": each_line(lambda s: "\x1b[0;31m" + s.replace(": ", "\x1b[0m: ") + "\x1b[K"),
    "colours without escapes": each_line(lambda line: f"[1;35m{line}[0m"),
    "crlf": lambda log: log.replace("\n", "\r\n"),
    "cr": lambda log: log.replace("\n", "\r"),
    "blank lines": lambda log: log.replace("\n", "\n\n"),
    "utf-8 mark": lambda log: log.encode("utf-8-sig"),
    "utf-16": lambda log: log.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-le unmarked": lambda log: log.encode("utf-16-le"),
    "utf-16-be unmarked": lambda log: log.encode("utf-16-be"),
    "utf-32": lambda log: log.encode("utf-32"),
    "cp1252": lambda log: f"é\n{log}".encode("cp1252", "replace"),
    "gzip": lambda log: gzip.compress(log.encode()),
    "gzip of utf-16": lambda log: gzip.compress(log.encode("utf-16")),
    "gzip without its end": lambda log: gzip.compress(log.encode())[:-6],
    "bzip2": lambda log: bz2.compress(log.encode(), 1),
    "xz": lambda log: lzma.compress(log.encode()),
    "hole": lambda log: "\0" * 5000 + log,
    "no-break spaces": lambda log: log.replace(" ", "\xa0"),
    "curly quotes": lambda log: log.replace('File "', "File “").replace('", ', "”, "),
    "no indentation": each_line(str.strip),
    "indented": stamped("    "),
    "quoted": stamped("> "),
    "padded": each_line(lambda line: line.ljust(200)),
    "fenced": lambda log: f"My run fails:\n```\n{log}```\nAny idea?",
    "one line": lambda log: " ".join(log.split()),
    "iso time": stamped("2024-05-01T10:00:00.1234567Z "),
    "bracketed time": stamped("[2024-05-01 10:00:00,123] "),
    "logging": stamped("2024-05-01 10:00:00,123 - ERROR - "),
    "journal": stamped("May  1 10:00:00 gpu07 python[3141]: "),
    "kaggle": stamped("812.4s\t57\t"),
    "pdsh": stamped("10.0.0.7: "),
    "compose": stamped("trainer-1  | "),
    "ray": stamped("\x1b[36m(Worker pid=31, ip=10.0.0.7)\x1b[0m "),
    "unknown prefix": stamped("job/étape=3 || "),
    "docker json": each_line(lambda line: json.dumps({"log": line + "\n", "stream": "stderr"})),
    "notebook": lambda log: json.dumps({"traceback": log.splitlines()}, indent=1),
    "notebook on one line": lambda log: json.dumps({"cells": [{"traceback": log.splitlines()}]}),
    "kaggle's export": lambda log: "[" + "\n,".join(map(json.dumps, records("data", log))) + "]",
    "cloudwatch": lambda log: json.dumps({"events": records("message", log)}, indent=4),
    "cloudwatch, cut": lambda log: json.dumps(records("message", log), indent=4)[:-30],
    "gcloud, newest first": lambda log: json.dumps(records("textPayload", log)[::-1], indent=2),
    "repr": lambda log: f"Job failed: {log!r}",
    "bar in front": lambda log: f"\r{BAR}\r{BAR}{log}",
    "wrapped, then stamped": then(hard_wrapped(80), stamped("10:00:00 ")),
    "stamped, then wrapped": then(stamped("2024-05-01 10:00:00 "), hard_wrapped(100)),
    "wrapped in utf-16": then(hard_wrapped(120), lambda log: log.encode("utf-16")),
}


def test_the_clean_logs_get_their_labelled_answers():
    for name, truth in TRUTH.items():
        seen = answer(LOGS[name])
        wanted = {key: value for key, value in truth.items() if key != "why"}
        assert {key: seen[key] for key in wanted} == pytest.approx(wanted, abs=1), name


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_log_gets_the_same_answer(change):
    for name, log in LOGS.items():
        assert answer(CHANGES[change](log)) == answer(log), name


@settings(max_examples=300)
@given(
    st.sampled_from(sorted(LOGS)),
    st.sampled_from([hard_wrapped, word_wrapped]),
    st.integers(40, 220),
)
def test_a_log_wrapped_at_any_width_gets_the_same_answer(name, wrapped, width):
    assert answer(wrapped(width)(LOGS[name])) == answer(LOGS[name])


def test_bars_between_the_lines_of_a_traceback_change_nothing():
    log = traceback(BACKWARD, oom())
    assert answer(log.replace("\n", f"\n{BAR}\r")) == answer(log)


@pytest.mark.parametrize("shift", [0, 100, 300, 500])
def test_a_failure_deep_inside_a_long_log_is_found_across_chunk_borders(shift):
    log = traceback(BACKWARD, oom(), "[rank1]: ")
    before = (steps(1, 1000) * 200)[: 20 * CHUNK - shift - 1] + "\n"
    after = traceback(BACKWARD, GLOO_LOST, "[rank0]: ") * 8000
    assert answer(before + log + after) == answer(log)


def test_memory_does_not_grow_with_the_log():
    def peak(count):
        chunks = (b"%9d" % at + b" " * CHUNK + b"\n" for at in range(count))
        tracemalloc.start()
        explain_log(chunks)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(400) < 1.1 * peak(40)
