"""Makes seeded changes to the working folder, and prints each outcome and what is then there."""

import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

NAMES = ["a", "b", "ckpt", "ckpt/w", "ckpt/sub", "ckpt/sub/w", "link", "link/w", "a/w", "b/../a"]


def append(path, _):
    with open(path, "a") as file:
        file.write("more")


def overwrite(path, _):
    with open(path, "r+") as file:
        file.write("X")


def atomically(path, _):
    with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as file:
        file.write("whole")
    try:
        os.replace(file.name, path)
    except OSError:
        os.remove(file.name)
        raise


def shell(line):
    return lambda a, b: (
        subprocess.run(line.format(a, b), shell=True, capture_output=True).returncode
    )


def inside(path, _):
    home = os.getcwd()
    os.chdir(path)
    try:
        Path("w").write_text(os.path.relpath(os.getcwd(), home))
    finally:
        os.chdir(home)


CHANGES = [
    lambda a, b: Path(a).write_text("new"),
    lambda a, b: Path(a).open("x").close(),
    lambda a, b: os.truncate(a, 1),
    lambda a, b: os.mkdir(a),
    lambda a, b: os.makedirs(a, exist_ok=True),
    lambda a, b: os.remove(a),
    lambda a, b: os.rmdir(a),
    lambda a, b: os.symlink(os.path.basename(b), a),
    lambda a, b: os.utime(a),
    lambda a, b: shutil.rmtree(a),
    lambda a, b: shutil.copy2(a, b) and None,
    os.rename,
    os.rename,
    append,
    overwrite,
    atomically,
    inside,
    shell("rm -rf {}"),
    shell("mv -T {} {}"),
    shell("echo shell >> {}"),
    shell("sed -i s/e/E/ {}"),
]


def listing(folder):
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.is_symlink():
            yield entry.path, "->", os.readlink(entry)
        elif entry.is_dir():
            yield entry.path, *listing(entry.path)
        else:
            yield entry.path, Path(entry).read_text()


for seed in sorted(os.listdir(sys.argv[1])):
    os.chdir(os.path.join(sys.argv[1], seed))
    choose = random.Random(seed).choice
    for _ in range(25):
        change, first, second = choose(CHANGES), choose(NAMES), choose(NAMES)
        try:
            outcome = change(first, second)
        except OSError:
            outcome = "refused"
        # A listing fills the shadow, so most changes must come without one.
        seen = list(listing(".")) if choose(range(6)) == 0 else [*map(os.path.exists, NAMES)]
        print(seed, CHANGES.index(change), first, second, outcome, seen)
    print(list(listing(".")))
