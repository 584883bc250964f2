"""At which steps a heap scan is due."""

import time

from memprof.capture.holders.trend import WINDOW

FIRST_SCANS = (2, 8)  # steps: a baseline, and one for what no counter shows, such as graph nodes
LONGEST_WAIT_SECONDS = 120.0
QUIET_STEPS = 256
MOST_FRESH_STARTS = 8
STEEP_SCANS = range(2, 7)  # steps of steep growth in a row, after each of which there is a scan
MOST_STEEP_SCANS = 15
MODELS_SCANNED = 8


class ScanSchedule:
    """While memory keeps rising, scans come at ever longer intervals, to bound their cost."""

    def __init__(self) -> None:
        self.has_risen = self.has_moved = False  # since the last scan
        self.last_row = 0
        self._appointments = set(FIRST_SCANS)
        self._last_time = time.monotonic()
        self._episode_row = self._suspicion_row = 0
        self._fresh_starts = self._steep_scans = self._models = 0

    def add(self, *rows: int) -> None:
        self._appointments.update(rows)

    def rises_steeply(self, row: int, steps: int) -> None:
        if steps in STEEP_SCANS and self._steep_scans < MOST_STEEP_SCANS:
            self._steep_scans += 1
            self.add(row)

    def model_replaced(self, row: int) -> None:
        """By its second step the new model has its optimizer state, and the old should be gone."""
        self._models += 1
        if self._models <= MODELS_SCANNED:
            self.add(row + 2)

    def start_afresh(self, row: int) -> None:
        """A new suspect gets close scans, however long the run has lasted."""
        if self._fresh_starts < MOST_FRESH_STARTS:
            self._episode_row, self._fresh_starts = row, self._fresh_starts + 1

    def is_due(self, row: int, has_suspects: bool) -> bool:
        if self._appointments and row >= min(self._appointments):
            return True
        if self.has_risen or has_suspects:
            if row - self._suspicion_row > QUIET_STEPS:
                self._episode_row = row
            self._suspicion_row = row
            waited = row - self.last_row
            return waited >= max(WINDOW, (row - self._episode_row) // 5) or (
                waited >= WINDOW and time.monotonic() - self._last_time > LONGEST_WAIT_SECONDS
            )
        return self.has_moved and row > FIRST_SCANS[-1] and row >= 1.5 * self.last_row

    def scanned(self, row: int) -> None:
        self._appointments = {later for later in self._appointments if later > row}
        self.has_risen = self.has_moved = False
        self.last_row, self._last_time = row, time.monotonic()
