"""Groups a folder's recordings into runs. Ranks never talk, so only their headers link them."""

import contextlib
import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from memprof.common.errors import InputError
from memprof.recording.codec import decode
from memprof.recording.schema import SUFFIX, Header, Identity

if TYPE_CHECKING:  # it imports NumPy, and a profiled program imports this file before its own
    from memprof.recording.reader import Reader

DEFAULT_FOLDER = "memprof-runs"
START_SLACK_SECONDS = 300.0  # a rank can die before a slower node has started
_OPENING_BYTES = 2**19  # holds the header, the heartbeat and all of set-up
_DAMAGE = (ValueError, TypeError, LookupError, OverflowError, RecursionError)


@dataclass
class _Candidate:
    reader: "Reader"
    header: Header  # with the rank that the process came to know
    last_seen: float


def find_run(path: Path) -> "list[Reader]":
    """The newest run in a folder, or the run that one recording belongs to, in rank order."""
    if path.is_dir():
        run = _newest_run(path)
    elif path.exists():
        chosen = _open(path)
        if chosen.header.world_size == 1:
            return [chosen.reader]
        candidates, _ = _open_all(sorted({path, *path.parent.glob(f"*{SUFFIX}")}))
        run = next(r for r in _group(candidates) if any(c.header == chosen.header for c in r))
    else:
        raise InputError(f"{path} does not exist")
    return [candidate.reader for candidate in sorted(run, key=lambda c: c.header.rank)]


def spawned_by(parent: Path) -> Path | None:
    """The newest recording of a rank that the process behind `parent` started."""
    candidates, _ = _open_all(sorted(parent.parent.glob(f"*{SUFFIX}")))
    children = (c for c in candidates if c.header.parent == parent.name)
    newest = max(children, key=lambda child: child.header.started, default=None)
    return newest.reader.path if newest else None


def _newest_run(folder: Path) -> list[_Candidate]:
    if not any(folder.glob(f"*{SUFFIX}")) and (folder / DEFAULT_FOLDER).is_dir():
        folder /= DEFAULT_FOLDER
    candidates, errors = _open_all(sorted(folder.glob(f"*{SUFFIX}")))
    if not candidates:
        raise next(iter(errors.values()), InputError(f"no recordings (*{SUFFIX}) in {folder}"))
    # One node's parent may start after another node's ranks.
    parents = {candidate.header.parent for candidate in candidates}
    runs = _group(candidates)
    run = next((r for r in reversed(runs) if r[0].reader.path.name not in parents), runs[-1])
    # Showing an older run in place of one that cannot be read would mislead.
    newest = max(candidate.reader.path.stat().st_mtime for candidate in run)
    is_whole = len(run) >= run[0].header.world_size
    for file, error in errors.items():
        if is_whole and file.is_file() and file.stat().st_mtime > newest:
            raise error
    return run


def _open_all(files: list[Path]) -> tuple[list[_Candidate], dict[Path, InputError]]:
    candidates, errors = [], {}
    for file in files:
        try:
            candidates.append(_open(file))
        except InputError as error:
            errors[file] = error
    return candidates, errors


def _open(path: Path) -> _Candidate:
    from memprof.recording.reader import Reader

    reader = Reader(path)
    with path.open("rb") as file:
        file.readline()
        heartbeat, _, opening = file.read(_OPENING_BYTES).partition(b"\n")
    header, last_seen = reader.header, reader.header.started
    # From the heartbeat, since copying a file changes its modification time.
    with contextlib.suppress(*_DAMAGE):
        last_seen = float(json.loads(heartbeat)["time"])
    if (at := opening.find(b'{"type":"identity"')) >= 0:
        with contextlib.suppress(*_DAMAGE):
            known = decode(Identity, json.loads(opening[at:].partition(b"\n")[0]))
            header = dataclasses.replace(header, rank=known.rank, world_size=known.world_size)
    return _Candidate(reader, header, last_seen)


def _group(candidates: list[_Candidate]) -> list[list[_Candidate]]:
    """Runs, oldest first."""
    runs: list[list[_Candidate]] = []
    latest: dict[tuple[str | None, int], list[_Candidate]] = {}
    seen = set()
    for candidate in sorted(candidates, key=lambda c: (c.header.started, -c.last_seen)):
        header = candidate.header
        process = (header.host, header.pid, header.started, header.rank)
        if process in seen and header.world_size > 1:
            continue  # a second copy of one rank's file
        seen.add(process)
        key = (header.run_id, header.world_size)
        if key not in latest or not _belongs(header, latest[key]):
            latest[key] = []
            runs.append(latest[key])
        latest[key].append(candidate)
    return runs


def _belongs(header: Header, run: list[_Candidate]) -> bool:
    if any(member.header.rank == header.rank for member in run):
        return False
    siblings = (member.header for member in run if member.header.host == header.host)
    if any(sibling.parent != header.parent for sibling in siblings):
        return False
    last_seen = max(member.last_seen for member in run)
    return header.run_id is not None or header.started <= last_seen + START_SLACK_SECONDS
