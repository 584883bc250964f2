"""A folder's whole state, to show that nothing in it has changed."""

import os


def state_of(folder, without="memprof-runs"):
    found = {}
    for path in sorted(folder.rglob("*")):
        if without not in path.parts:
            content = os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_bytes()
            facts = path.lstat()
            found[str(path)] = content, facts.st_mode, facts.st_mtime_ns
    return found
