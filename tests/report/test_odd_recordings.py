"""Whatever the reader accepts, every view must be able to show."""

import io
import json
import random
import re

import pytest
from made_up import analysis_of, fine_tune, leak_finding
from rich.console import Console

from memprof.analysis.compare import compare
from memprof.report import dashboard
from memprof.report.comparison import print_comparison
from memprof.report.page import render_page
from memprof.report.terminal import render_text
from memprof.report.trace import trace_text

ODD_NUMBERS = ["0", "-1", "1", "-5000000000", str(2**55)]


@pytest.mark.parametrize("seed", [0, 1, 15, 16, 26, 28])
def test_nonsense_figures_break_no_view(tmp_path, seed):
    chance = random.Random(seed)
    path = fine_tune(tmp_path, chance.choice([2, 5, 100])).end(chance.choice(["finished", None]))
    header, rest = path.read_text().split("\n", 1)
    share, odd = chance.choice([0.05, 0.5, 1.0]), chance.sample(ODD_NUMBERS, chance.choice([1, 5]))
    rest = re.sub(
        r"(?<=[:,])\d{3,}", lambda m: chance.choice(odd) if chance.random() < share else m[0], rest
    )
    path.write_text(f"{header}\n{rest}")
    analysis = analysis_of(path, [leak_finding(_rows=(0, 99)), leak_finding(kind="oom")])

    assert render_text(analysis).startswith("memprof: ")
    assert "could not be drawn" not in render_page(analysis)
    assert json.loads("".join(trace_text(analysis)))["traceEvents"]
    assert dashboard.status_lines(analysis)
    console = Console(file=io.StringIO())
    console.print(dashboard.screen(analysis, console))
    print_comparison(compare(analysis, analysis), ("a", "b"), console.file)
    assert "Unchanged" in console.file.getvalue()
