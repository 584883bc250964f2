"""Looks where ordinary scans do not: huge containers, libraries' globals and other threads.

It records nothing. It only tells later scans which of those places hold tensors.
"""

from memprof.capture.core.model_state import ModelState
from memprof.capture.holders import roots
from memprof.capture.holders.heap_scan import scan_heap
from memprof.capture.holders.notes import SearchNotes

_PARTS = 4
MOST_PASSES = 64


class DeepSearch:
    """One pass a step. A pass that runs out of time leaves the rest to the next."""

    def __init__(self, notes: SearchNotes) -> None:
        self.is_pending = False
        self._notes = notes
        self._libraries: list[list[str]] = []  # batches of modules still to search
        self._has_searched_containers = self._has_searched_libraries = self._has_news = False
        self._passes = 0

    def begin(self, threads_are_safe: bool) -> None:
        self.is_pending, self._has_searched_containers, self._passes = True, False, 0
        self._notes.forget_chunks()
        if threads_are_safe and not self._notes.searches_threads:
            self._notes.searches_threads = self._has_news = True

    def go_on(self, state: ModelState) -> bool:
        """True when it has ended."""
        notes, self._passes = self._notes, self._passes + 1
        known = len(notes.with_tensors), len(notes.library_modules)
        if self._has_searched_containers:
            self._search_libraries(state)
        else:
            scan = scan_heap(state, notes.library_modules, notes=notes, is_exhaustive=True)
            self._has_searched_containers = scan.complete or not notes.has_progressed
            has_found = len(notes.with_tensors) > known[0]
            if not (self._has_searched_libraries or has_found):
                self._libraries = [roots.library_names()]
        self._has_news |= known != (len(notes.with_tensors), len(notes.library_modules))
        is_done = self._has_searched_containers and not self._libraries
        self.is_pending = not is_done and self._passes < MOST_PASSES
        return not self.is_pending

    def take_news(self) -> bool:
        """Whether scans reach further than when this was last asked."""
        has_news, self._has_news = self._has_news, False
        return has_news

    def _search_libraries(self, state: ModelState) -> None:
        self._has_searched_libraries = True
        batch = self._libraries.pop()
        scan = scan_heap(state, {*batch, *self._notes.library_modules}, notes=self._notes)
        self._notes.library_modules |= scan.library_modules
        if not scan.complete and len(batch) > _PARTS**3:
            size = len(batch) // _PARTS + 1
            self._libraries += [batch[at : at + size] for at in range(0, len(batch), size)]
