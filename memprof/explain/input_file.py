"""Opens whatever the user hands over: a file or a pipe, compressed or not, in any encoding."""

import bz2
import codecs
import gzip
import itertools
import lzma
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from memprof.common.errors import InputError

CHUNK = 128 * 1024
_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ\0": lzma.open,
}
_MARKED_ENCODINGS = [
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
]
_CONTROL_BYTES = bytes([*range(1, 7), *range(14, 27), *range(28, 32)])


class _Rewound:
    """A stream whose first bytes were already read: a pipe cannot seek back."""

    def __init__(self, head: bytes, rest: BinaryIO) -> None:
        self._head, self._rest = head, rest

    def read(self, size: int) -> bytes:
        taken, self._head = self._head[:size], self._head[size:]
        return taken + self._rest.read(size - len(taken))


def byte_chunks(file: BinaryIO, name: str) -> Iterator[bytes]:
    """The unpacked content. An archive that is cut short gives what comes before the cut."""
    head = file.read(8)
    stream = _Rewound(head, file)
    unpack = next((u for magic, u in _UNPACKERS.items() if head.startswith(magic)), None)
    if unpack is None:
        yield from iter(lambda: stream.read(CHUNK), b"")
        return
    pending, started = b"", False
    try:
        with unpack(stream) as archive:
            while piece := archive.read1(CHUNK):
                pending, started = pending + piece, True
                if len(pending) >= CHUNK:
                    yield pending
                    pending = b""
    except (EOFError, OSError, zlib.error, lzma.LZMAError):
        if not started:
            raise InputError(f"{name} is a damaged archive") from None
    if pending:
        yield pending


def utf8_chunks(first: bytes, rest: Iterator[bytes], name: str) -> Iterator[bytes]:
    encoding = _wide_encoding(first)
    if encoding is None and _is_binary(first):
        raise InputError(f"{name} is neither a text log nor a PyTorch memory snapshot")
    chunks = itertools.chain([first], rest)
    if encoding is None:
        return chunks
    return (text.encode() for text in codecs.iterdecode(chunks, encoding, "replace"))


def _wide_encoding(head: bytes) -> str | None:
    for marks, encoding in _MARKED_ENCODINGS:
        if head.startswith(marks):
            return encoding
    sample = head[:4096]
    even, odd = sample[::2].count(0), sample[1::2].count(0)
    if max(even, odd) > len(sample) / 4 and min(even, odd) < len(sample) / 40:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _is_binary(head: bytes) -> bool:
    # Zeros are no sign: logs on network filesystems have holes.
    sample = head.replace(b"\0", b"")[:4096]
    controls = len(sample) - len(sample.translate(None, _CONTROL_BYTES))
    return controls > len(sample) / 25
