"""Groups a folder's recordings into runs. Ranks never talk, so only their headers link them."""

import json
from dataclasses import dataclass
from pathlib import Path

from memprof.errors import InputError
from memprof.recording.reader import LONGEST_LINE, Reader
from memprof.recording.schema import SUFFIX, Header

DEFAULT_FOLDER = "memprof-runs"
START_SLACK_SECONDS = 300.0  # a rank can die before a slower node has started


@dataclass
class _Candidate:
    reader: Reader
    last_seen: float

    @property
    def header(self) -> Header:
        return self.reader.header


def find_run(path: Path) -> list[Reader]:
    """The newest run in a folder, or the run that one recording belongs to, in rank order."""
    if path.is_dir():
        if not any(path.glob(f"*{SUFFIX}")) and (path / DEFAULT_FOLDER).is_dir():
            path /= DEFAULT_FOLDER
        candidates, errors = _open_all(sorted(path.glob(f"*{SUFFIX}")))
        if not candidates:
            raise next(iter(errors.values()), InputError(f"no recordings (*{SUFFIX}) in {path}"))
        run = _group(candidates)[-1]
        # Showing an older run in place of one that cannot be read would mislead.
        newest = max(candidate.reader.path.stat().st_mtime for candidate in run)
        for file, error in errors.items():
            if run[0].header.world_size == 1 and file.is_file() and file.stat().st_mtime > newest:
                raise error
    elif path.exists():
        chosen = Reader(path)
        if chosen.header.world_size == 1:
            return [chosen]
        candidates, _ = _open_all(sorted({path, *path.parent.glob(f"*{SUFFIX}")}))
        run = next(r for r in _group(candidates) if any(c.reader.path == path for c in r))
    else:
        raise InputError(f"{path} does not exist")
    return sorted((candidate.reader for candidate in run), key=lambda reader: reader.header.rank)


def _open_all(files: list[Path]) -> tuple[list[_Candidate], dict[Path, InputError]]:
    candidates, errors = [], {}
    for file in files:
        try:
            reader = Reader(file)
            candidates.append(_Candidate(reader, _last_seen(reader)))
        except InputError as error:
            errors[file] = error
    return candidates, errors


def _last_seen(reader: Reader) -> float:
    """From the slot, since copying a file changes its modification time."""
    with reader.path.open("rb") as file:
        file.readline(LONGEST_LINE)
        try:
            return float(json.loads(file.readline(LONGEST_LINE))["time"])
        except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
            return reader.header.started


def _group(candidates: list[_Candidate]) -> list[list[_Candidate]]:
    runs: list[list[_Candidate]] = []
    latest: dict[tuple[str | None, int], list[_Candidate]] = {}
    for candidate in sorted(candidates, key=lambda candidate: candidate.header.started):
        key = (candidate.header.run_id, candidate.header.world_size)
        if key not in latest or not _belongs(candidate.header, latest[key]):
            latest[key] = []
            runs.append(latest[key])
        latest[key].append(candidate)
    return runs


def _belongs(header: Header, run: list[_Candidate]) -> bool:
    if any(member.header.rank == header.rank for member in run):
        return False
    last_seen = max(member.last_seen for member in run)
    return header.run_id is not None or header.started <= last_seen + START_SLACK_SECONDS
