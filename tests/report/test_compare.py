import io
import json
import subprocess
import sys

import pytest
from made_up import Script, analysis_of, fine_tune, leak_finding

from memprof.analysis.compare import compare
from memprof.cli import main
from memprof.common.units import GIB
from memprof.recording.schema import Inventory, SettingsEvent, Site, Tensors
from memprof.report.comparison import print_comparison


def printed(comparison):
    print_comparison(comparison, ("a", "b"), text := io.StringIO())
    return " ".join(text.getvalue().split())


def pair(folder, before=(), after=(), steps=100, **changes):
    first = fine_tune(folder / "a", 100).end()
    second = fine_tune(folder / "b", steps, started=1.8e9, **changes).end()
    return compare(analysis_of(first, before), analysis_of(second, after))


def test_identical_runs_are_unchanged_and_keep_their_findings(tmp_path):
    moved = leak_finding(summary="Leak: 214 KiB", bytes=1, sites=[])
    comparison = pair(tmp_path, [leak_finding()], [moved])
    assert (comparison.new, comparison.gone, comparison.caveats) == ([], [], [])
    assert printed(comparison).startswith("memprof: Unchanged; 1 finding still there.")


def test_findings_are_new_or_gone_and_a_note_counts_as_gone(tmp_path):
    fixed, faded, fresh = (leak_finding(holder=name) for name in ("fixed", "faded", "fresh"))
    notes = [leak_finding(holder=name, severity="note") for name in ("faded", "fresh", "tiny")]
    comparison = pair(tmp_path, [fixed, faded, notes[1]], [fresh, notes[0], notes[2]])
    assert (comparison.gone, comparison.new) == ([fixed, faded], [fresh])
    assert "2 findings gone, 1 finding new" in printed(comparison)


def test_the_command_gives_each_phases_change(tmp_path, capsys):
    pair(tmp_path, eval_peak=7 * GIB)
    arguments = ["compare", str(tmp_path / "a"), str(tmp_path / "b")]
    assert main([*arguments, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["new"], result["gone"], result["unchanged"]) == ([], [], False)
    assert result["phases"]["eval"]["before"]["peak_allocated"] == 9 * GIB
    assert result["phases"]["eval"]["change"]["peak_allocated"] == -2 * GIB
    assert result["phases"]["forward"]["change"]["peak_allocated"] == 0
    assert main(arguments) == 0
    assert "eval 9.00 GiB 7.00 GiB -2.00 GiB -22%" in " ".join(capsys.readouterr().out.split())


def test_a_run_that_never_reached_the_problem_proves_nothing(tmp_path):
    comparison = pair(tmp_path, [leak_finding()], steps=20)
    assert "shorter (20 steps against 100)" in printed(comparison)
    assert "has no log phase" in printed(comparison)
    assert comparison.to_dict()["phases"]["log"]["after"] is None


def test_a_second_run_that_died_is_not_unchanged(tmp_path):
    first = analysis_of(Script(tmp_path / "a").train(20).end())
    second = analysis_of(Script(tmp_path / "b", started=1.7e9).train(20).end(None))
    assert not compare(first, second).unchanged
    assert compare(first, second).caveats == ["The second run was killed."]
    assert "the same run" in compare(first, first).caveats[0]


def test_unknown_peaks_give_no_change_and_ends_are_compared(tmp_path):
    comparison = pair(tmp_path, kind="census")
    assert comparison.to_dict()["phases"]["forward"]["change"]["peak_allocated"] is None
    assert "allocated at end before after" in printed(comparison)
    assert "number or kind of their devices" in printed(comparison)


def test_a_missing_folder_is_bad_input(tmp_path, capsys):
    assert main(["compare", str(tmp_path / "nowhere"), str(tmp_path)]) == 2
    assert "nowhere does not exist" in capsys.readouterr().err


def listed(folder, *rows, settings=None):
    """A run whose peak is 6 GiB of weights and these (GiB, line, code, shape) rows."""
    tensors = [Tensors(6 * GIB, 9, "parameters")] + [
        Tensors(size * GIB, 1, "activations", shape, "float32", [Site("a.py", line, "f", code)])
        for size, line, code, shape in rows
    ]
    total = sum(row.bytes for row in tensors)
    script = Script(folder).train(5, activations=total - 13 * GIB // 2)
    script.event(Inventory(0, "backward", total, tensors))
    script.event(SettingsEvent(settings or {}))
    return analysis_of(script.end())


def test_lines_are_compared_although_they_moved_or_were_edited(tmp_path):
    before = [(5, 3, "y = net(x[:8])", [8, 9]), (2, 4, "z = y.float()", [8]), (4, 5, "g()", [1])]
    after = [(2, 3, "y = net(x[:3])", [3, 9]), (4, 9, "g()", [1]), (1, 7, "[red]h()", None)]
    comparison = compare(listed(tmp_path / "a", *before), listed(tmp_path / "b", *after))
    changes = comparison.to_dict()["tensors"]
    assert [(c["sites"][0]["line"], c["before"], c["after"]) for c in changes] == [
        (3, 5 * GIB, 2 * GIB),
        (4, 2 * GIB, 0),
        (7, 0, GIB),
    ]
    text = printed(comparison)
    assert "-3.00 GiB a.py:3 y = net(x[:3]) (float32 8 x 9 -> float32 3 x 9)" in text
    assert "- 1.00 GiB +1.00 GiB a.py:7 [red]h()" in text


def test_a_run_that_lists_no_tensors_gives_no_changes(tmp_path):
    older = analysis_of(fine_tune(tmp_path / "a", 5).end())
    comparison = compare(older, listed(tmp_path / "b", (5, 3, "f()", [1])))
    assert comparison.to_dict()["tensors"] == [] and "Tensors" not in printed(comparison)


def test_versions_and_settings_that_differ_are_given(tmp_path):
    row = (5, 3, "f()", [1])
    before = listed(tmp_path / "a", row, settings={"torch": "2.13", "bf16": True})
    after = listed(tmp_path / "b", row, settings={"torch": "2.14", "bf16": True, "lora_rank": 8})
    comparison = compare(before, after)
    assert comparison.to_dict()["settings"] == {
        "lora_rank": {"before": None, "after": 8},
        "torch": {"before": "2.13", "after": "2.14"},
    }
    assert "lora_rank not set -> 8 torch 2.13 -> 2.14" in printed(comparison)
    assert comparison.unchanged and comparison.tensors == []


LOOP = """
import sys, torch

model = torch.nn.Linear(64, 64)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
outputs = []
for _ in range(150):
    output = model(torch.ones(32, 64))
    output.mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    outputs.append(output.mean().item() if sys.argv[1] == "fixed" else output.detach())
"""


@pytest.mark.slow
def test_real_runs_are_unchanged_until_the_leak_is_fixed(tmp_path, capsys):
    (tmp_path / "loop.py").write_text(LOOP)
    for name in ("first", "again", "fixed"):
        command = [sys.executable, "-m", "memprof", "run", "-o", tmp_path / name]
        subprocess.run([*command, tmp_path / "loop.py", name], check=True, capture_output=True)

    def against(name):
        main(["compare", str(tmp_path / "first"), str(tmp_path / name), "--json"])
        return json.loads(capsys.readouterr().out)

    assert against("again")["unchanged"]
    fixed = against("fixed")
    assert ([finding["holder"] for finding in fixed["gone"]], fixed["new"]) == (["outputs[*]"], [])
    assert fixed["phases"]["forward"]["change"]["end_allocated"] < 0
