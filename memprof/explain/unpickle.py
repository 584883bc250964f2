"""Loads a pickle that holds only plain data, and refuses every other before any of it runs.

Refusing globals stops code, but not a pickle that exhausts memory or the C stack (a huge memo
index, a deeply nested tuple as a key). So the opcodes are checked first.
"""

import io
import pickle
import re
from typing import Any, NoReturn

from memprof.common.errors import InputError

_INTEGER = rb"(?:K.|M..|J.{4}|\x8a(?:%s))" % b"|".join(
    re.escape(bytes([size])) + b".{%d}" % size for size in range(10)
)
_FRAME = rb"(?:\x95.{4}\0{4})"
# The only tuples in a snapshot are pairs of integers.
_INTEGER_OR_PAIR = rb"%s(?:%s?%s%s?\x86)?" % (_INTEGER, _FRAME, _INTEGER, _FRAME)
_PLAIN_RUN = re.compile(
    rb"(?:[hq].|j.{4}|[\x94(\]}eausN)\x88\x89]|%s|%s|G.{8}|\x80[\x02-\x05]){1,4096}"
    % (_INTEGER_OR_PAIR, _FRAME),
    re.DOTALL,
)
_TEXT_LENGTH_BYTES = {b"\x8c": 1, b"X": 4}
_CALLS = (b"c", b"\x93", b"R", b"i", b"o", b"b", b"\x81", b"\x92", b"P", b"Q", b"\x82", b"\x83")


class _NoGlobals(pickle.Unpickler):
    """An unpickler that refuses every class and function."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError("global")


def is_pickle(head: bytes) -> bool:
    return head[:1] == b"\x80" and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05")


def load_plain(data: bytes, name: str) -> Any:
    _check_opcodes(data, name)
    try:
        return _NoGlobals(io.BytesIO(data)).load()
    except MemoryError:
        raise
    except Exception:  # pickle documents no closed list of errors
        raise InputError(f"{name} is a damaged pickle") from None


def _check_opcodes(data: bytes, name: str) -> None:
    at = 0
    while at < len(data):
        opcode = data[at : at + 1]
        if run := _PLAIN_RUN.match(data, at):
            at = run.end()
        elif width := _TEXT_LENGTH_BYTES.get(opcode):
            at += 1 + width + int.from_bytes(data[at + 1 : at + 1 + width], "little")
        elif opcode == b"r" and int.from_bytes(data[at + 1 : at + 5], "little") <= at:
            at += 5
        elif opcode == b".":
            return
        elif opcode in _CALLS:
            raise InputError(
                f"{name} is not a PyTorch memory snapshot: this pickle would run code, so it was "
                "not loaded"
            )
        elif len(data) - at > 12:
            raise InputError(f"{name} is not a PyTorch memory snapshot: it holds other data")
        else:
            break
    raise InputError(f"{name} is cut short: the snapshot was not written to its end")
