"""Tells a log from a snapshot, by content, and explains it."""

import contextlib
import itertools
import os
import sys
from typing import BinaryIO

from memprof.common.errors import InputError
from memprof.explain.input_file import byte_chunks, utf8_chunks
from memprof.explain.log import LogExplanation, explain_log
from memprof.explain.model import ModelShape
from memprof.explain.snapshot import SnapshotExplanation, explain_snapshot, refuse_if_too_large
from memprof.explain.unpickle import is_pickle
from memprof.recording.schema import MAGIC

Explanation = LogExplanation | SnapshotExplanation

_OTHER_FILES = {
    MAGIC: "a memprof recording: use `memprof report`",
    b"PK\x03\x04": "a zip archive or a checkpoint, not a log or a memory snapshot",
    **dict.fromkeys((b"(dp0\n", b"}q\0"), "a pickle in a protocol older than any snapshot's"),
    b"\x89PNG": "a picture: give the error as text",
    b"\xff\xd8\xff": "a picture: give the error as text",
    b"%PDF": "a PDF: give the error as text",
    b"\x28\xb5\x2f\xfd": "compressed with zstd: pipe it through `zstdcat` into `memprof explain -`",
    b"version https://git-lfs": "a Git LFS pointer: fetch the file with `git lfs pull`",
}


def explain_path(path: str, model: ModelShape | None = None) -> Explanation:
    if path == "-":
        return explain_stream(sys.stdin.buffer, "standard input", model)
    if os.path.isdir(path):
        raise InputError(f"{path} is a folder: give one log or snapshot, or use `memprof report`")
    try:
        with open(path, "rb") as file:
            return explain_stream(file, path, model, os.fstat(file.fileno()).st_size)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def explain_stream(
    file: BinaryIO, name: str, model: ModelShape | None = None, size: int = 0
) -> Explanation:
    chunks = byte_chunks(file, name)
    first = next(chunks, b"")
    if not first:
        raise InputError(f"{name} is empty")
    for magic, what in _OTHER_FILES.items():
        if first.startswith(magic):
            raise InputError(f"{name} is {what}")
    if is_pickle(first):
        refuse_if_too_large(size, name)
        with contextlib.suppress(MemoryError):  # leaving the block frees what was loaded
            return explain_snapshot(itertools.chain([first], chunks), name, model)
        raise InputError(
            f"memory ran out while reading {name}: raise the limit (see `ulimit -v`), or read it "
            "on a machine with more"
        )
    return explain_log(utf8_chunks(first, chunks, name), model)
