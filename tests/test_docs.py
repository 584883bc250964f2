"""The manual's examples run, its commands parse, and its links lead somewhere."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import memprof
from memprof.cli import COMMANDS, build_parser

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def name_of(page):
    return page.name


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=name_of)
def test_a_pages_python_examples_run(page, tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/format-1/demo", tmp_path / "memprof-runs")
    (tmp_path / "example.py").write_text("\n".join(blocks(page, "python")))
    done = subprocess.run(
        [sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "internal error" not in done.stderr


def test_the_commands_in_the_manual_parse():
    shell = "\n".join(block for page in PAGES for block in blocks(page, "sh"))
    lines = re.findall(r"\bmemprof ([a-z]+ .*)", shell.replace("\\\n", " "))
    commands = [
        words for line in lines if (words := shlex.split(line, comments=True))[0] in COMMANDS
    ]
    assert {words[0] for words in commands} >= {"run", "plan", "compare"}
    for words in commands:
        assert build_parser().parse_args(words).command == words[0]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            anchors = {re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings}
            assert anchor in anchors, f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_files_that_the_architecture_names_exist():
    sources = [path.as_posix() for path in (ROOT / "memprof").rglob("*.py")]
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs" / "architecture.md").read_text())
    found = [n for n in named if (ROOT / n).exists() or any(s.endswith(f"/{n}") for s in sources)]
    assert named and found == named


@pytest.mark.slow
def test_the_tutorial_finds_its_leak_and_its_fix_ends_it(tmp_path):
    page = ROOT / "docs" / "tutorial.md"
    (script,), (fix,) = blocks(page, "python"), blocks(page, "py")
    lines = script.splitlines(keepends=True)

    def run(source, *options):
        (tmp_path / "train.py").write_text(source)
        command = [sys.executable, "-m", "memprof", "run", *options, "train.py"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True).returncode

    assert run(script, "-o", "before", "--fail-on", "leak") == 3
    (leak,) = memprof.load(tmp_path / "before").findings
    assert (leak.holder, [site.line for site in leak.sites]) == ("confidences[*]", [15, 10])
    assert run("".join([*lines[:14], fix, *lines[15:]]), "-o", "after", "--fail-on", "leak") == 0
