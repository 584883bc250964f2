"""Keeps up with a run whose files are still growing."""

import hashlib
from pathlib import Path

from memprof.recording.model import Recording
from memprof.recording.reader import Reader
from memprof.recording.runs import find_run


class Follower:
    """Stays with the run that `path` first names. Ranks may join it; nothing is parsed twice."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._readers: dict[Path, Reader] = {}

    def read(self) -> list[Recording]:
        return [reader.read() for reader in self.readers()]

    def stamp(self) -> str:
        """Changes whenever a file of the run grows or appears."""
        sizes = [(reader.path.name, reader.path.stat().st_size) for reader in self.readers()]
        return hashlib.sha256(ascii(sizes).encode()).hexdigest()[:16]

    def readers(self) -> list[Reader]:
        readers = []
        for found in find_run(self._path):
            readers.append(self._readers.setdefault(found.path, found))
            readers[-1].place = found.place
        if self._path.is_dir():
            self._path = readers[0].path
        return readers
