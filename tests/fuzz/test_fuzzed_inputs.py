"""Inputs that once crashed a reader, and a short seeded run of the same targets."""

from pathlib import Path

import pytest
from fuzz_targets import TARGETS
from hypothesis import given
from hypothesis import strategies as st

HERE = Path(__file__).parent
FOUND = sorted(HERE.glob("found/*/*"))
LOGS = [path.read_bytes() for path in sorted(HERE.parent.glob("cases/logs/*.log"))]


@pytest.mark.parametrize("path", FOUND, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_an_input_that_once_crashed_is_answered_or_refused(path):
    assert TARGETS[path.parent.name](path.read_bytes())


@given(st.lists(st.tuples(st.sampled_from(LOGS), st.slices(1000)), min_size=1, max_size=4))
def test_spliced_logs_are_answered_or_refused(pieces):
    assert TARGETS["log"](b"".join(log[part.start : part.stop] for log, part in pieces))
