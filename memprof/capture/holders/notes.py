"""What one heap scan leaves for the next: names and numbers, and no object of the program's."""

from collections import defaultdict
from dataclasses import dataclass, field

from memprof.capture.core.tensors import StorageKey
from memprof.capture.holders.held import Held
from memprof.capture.holders.paths import Key


@dataclass
class Counted:
    """The tensors in one chunk of a large container."""

    holders: dict[str, dict[Key, Held]] = field(default_factory=dict)
    reached: dict[StorageKey, int] = field(default_factory=dict)
    has_graphs: bool = False


class SearchNotes:
    """Where tensors were found before, and which chunks need no second search."""

    def __init__(self) -> None:
        self.library_modules: set[str] = set()
        self.with_tensors: set[Key] = set()  # large containers
        self.searches_threads = False
        self.has_progressed = False  # in the last scan
        self._sizes: dict[Key, set[int]] = defaultdict(set)
        self._last_sizes: dict[Key, set[int]] = {}
        self._chunks: dict[int, Counted] = {}  # by a hash of their items' ids
        self._used: set[int] = set()

    def scan_begins(self) -> None:
        self._last_sizes.update(self._sizes)
        self._sizes, self._used, self.has_progressed = defaultdict(set), set(), False

    def scan_completed(self) -> None:
        self._chunks = {key: self._chunks[key] for key in self._used}

    def has_new_size(self, container: Key, size: int) -> bool:
        self._sizes[container].add(size)
        return size not in self._last_sizes.get(container, (size,))

    def recall(self, fingerprint: int) -> Counted | None:
        if fingerprint in self._chunks:
            self._used.add(fingerprint)
        return self._chunks.get(fingerprint)

    def remember(self, fingerprint: int, counted: Counted) -> None:
        self._chunks[fingerprint], self.has_progressed = counted, True
        self._used.add(fingerprint)

    def forget_chunks(self) -> None:
        """An item can gain a tensor and keep its id."""
        self._chunks = {}


class NoNotes(SearchNotes):
    """For a scan that stands alone, and so cannot tell which containers have changed."""

    def has_new_size(self, container: Key, size: int) -> bool:
        return True
