"""Decides when every allocation is kept with its stack, which costs too much on short steps."""

import time
from collections import Counter, deque

from memprof.capture.core.meter import Meter
from memprof.common.budget import Budget

SECONDS_PER_ALLOCATION = 6e-6
AFFORDABLE_SHARE = 0.004  # of a step's time
FIRST_TIMES = 2  # that evaluation, saving, logging or a phase of the user's is followed


class HistorySwitch:
    """On all the time where steps wait for the GPU. Otherwise only where a peak is likely."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._budget = Budget()
        self.is_on = self._is_affordable = self._follows_step = False
        self._entered: Counter[str] = Counter()
        self._shares: deque[float] = deque(maxlen=8)
        self._step_ended_at = time.monotonic()
        self._at_step_end = self._charged_until = 0

    def turn_on(self) -> None:
        """Until the end of the step."""
        if self._budget.is_left:
            self._switch(True)

    def follow_step(self) -> None:
        """As `turn_on`, with room for all of a long step."""
        self._follows_step = True
        self.turn_on()

    def phase_began(self, phase: str) -> None:
        if self._entered[phase] < FIRST_TIMES:
            self._entered[phase] += 1
            self.turn_on()

    def batch_began(self) -> None:
        """An evaluation can be long, so its cost is checked as it goes."""
        self._follows_step = False
        if self.is_on and not self._is_affordable:
            self._switch(self._budget.is_left)

    def step_ended(self, is_wanted: bool) -> None:
        self._follows_step = False
        now, allocations = time.monotonic(), self._allocations()
        cost = (allocations - self._at_step_end) * SECONDS_PER_ALLOCATION
        self._shares.append(cost / max(now - self._step_ended_at, 1e-9))
        self._step_ended_at, self._at_step_end = now, allocations
        self._is_affordable = (
            self._meter.has_gpu and len(self._shares) > 2 and max(self._shares) < AFFORDABLE_SHARE
        )
        if self.is_on or self._is_affordable or is_wanted:
            self._switch(self._is_affordable or (is_wanted and self._budget.is_left))

    def _switch(self, on: bool) -> None:
        allocations = self._allocations()
        if self.is_on and not self._is_affordable:
            self._budget.charge(max(allocations - self._charged_until, 0) * SECONDS_PER_ALLOCATION)
        self.is_on, self._charged_until = on, allocations
        for source in self._meter.sources.values():
            source.keep_trace(on, self._follows_step)

    def _allocations(self) -> int:
        return sum(now.allocations for now in self._meter.latest.values())
