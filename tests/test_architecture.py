"""The order of the packages, as pyproject.toml states it."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from old_libraries import is_older

pytestmark = pytest.mark.skipif(is_older("import-linter", "2.18"), reason="cannot read the rules")

ROOT = Path(__file__).parent.parent
LINT = "import sys; from importlinter.cli import lint_imports; sys.exit(lint_imports(sys.argv[1]))"


def lint(folder, edit=lambda package: None):
    """On a copy that is laid out as it is installed, with the callbacks inside."""
    ignore = shutil.ignore_patterns("__pycache__", "*.so")
    shutil.copytree(ROOT / "memprof", folder / "memprof", ignore=ignore)
    shutil.copytree(ROOT / "callbacks", folder / "memprof/callbacks", ignore=ignore)
    edit(folder / "memprof")
    command = [sys.executable, "-c", LINT, ROOT / "pyproject.toml"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_each_package_imports_only_from_below_and_there_is_no_circle(tmp_path):
    done = lint(tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr


def test_an_upward_import_is_caught(tmp_path):
    done = lint(tmp_path, lambda package: (package / "oom/bad.py").write_text("import memprof.cli"))
    assert done.returncode == 1 and "memprof.oom.bad -> memprof.cli" in done.stdout
