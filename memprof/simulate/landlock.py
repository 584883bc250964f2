"""Has the kernel refuse changes to real files, for programs that go around the C library.

Landlock came with Linux 5.13. Without it, the shadow is the only guard.
"""

import contextlib
import ctypes
import os
import struct
from pathlib import Path

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture
_NO_NEW_PRIVILEGES = 38
_BENEATH_PATH = _ASK_VERSION = 1
_WRITE_FILE, _REMOVE_AND_MAKE, _MOVE, _TRUNCATE = 1 << 1, 0b1_1111_1111 << 4, 1 << 13, 1 << 14


def version() -> int:
    return max(_call(_CREATE_RULESET, None, 0, _ASK_VERSION), 0)


def allow_changes_only_in(folders: list[Path]) -> None:
    """For this process and all that it starts."""
    if (known := version()) < 2:  # the first forbids every move between folders
        return
    changes = _WRITE_FILE | _REMOVE_AND_MAKE | _MOVE | (_TRUNCATE if known >= 3 else 0)
    rules = _call(_CREATE_RULESET, struct.pack("=Q", changes), 8, 0)
    if rules < 0:
        return
    to_files = changes & (_WRITE_FILE | _TRUNCATE)
    allowed = {
        **dict.fromkeys(("/dev", "/proc", "/proc/self/fd/1", "/proc/self/fd/2"), to_files),
        **dict.fromkeys((*map(str, folders), "/dev/shm"), changes),
    }
    for path, rights in allowed.items():
        with contextlib.suppress(OSError):
            place = os.open(path, os.O_PATH)
            _call(_ADD_RULE, rules, _BENEATH_PATH, struct.pack("=Qi", rights, place), 0)
            os.close(place)
    ctypes.CDLL(None).prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    _call(_RESTRICT_SELF, rules, 0)
    os.close(rules)


def _call(*words: int | bytes | None) -> int:
    return ctypes.CDLL(None).syscall(
        *(ctypes.c_long(w) if isinstance(w, int) else w for w in words)
    )
