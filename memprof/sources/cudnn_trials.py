"""Recognizes the trial workspaces of `cudnn.benchmark`, in statistics and in events.

For each new shape, torch allocates the largest workspace that any algorithm wants and that fits,
times the algorithms, frees it and empties the cache. The run would work without that memory,
so csrc/cuda_counter.c leaves it out of the peaks.
"""

from typing import Any, NamedTuple

from memprof.sources.shared_peaks import Stats

Event = dict[str, Any]
_SEGMENTS_FREED = ("segment_free", "segment_unmap")


class _Counts(NamedTuple):
    """The allocator's counts that reveal a trial."""

    flushes: int  # of the cache, for any reason
    retries: int  # each flushes it too

    @classmethod
    def of(cls, stats: Stats) -> "_Counts":
        return cls(stats.get("num_sync_all_streams", 0), stats["num_alloc_retries"])


class Trials:
    """One device's trials since `stats`. They show as flushes of the cache with no other cause."""

    def __init__(self, stats: Stats) -> None:
        self._start = _Counts.of(stats)
        self._users_flushes = 0

    def user_flushed(self, before: Stats, after: Stats) -> None:
        self._users_flushes += _Counts.of(after).flushes - _Counts.of(before).flushes

    def happened(self, stats: Stats) -> bool:
        now, start = _Counts.of(stats), self._start
        return now.flushes - start.flushes > now.retries - start.retries + self._users_flushes


def is_trial(events: list[Event]) -> bool:
    """Whether the events begin with a block that is freed at once, just before the cache is
    emptied.
    """
    actions = [event["action"] for event in events]
    if actions[:3] != ["alloc", "free_requested", "free_completed"] or len(actions) < 4:
        return False
    return events[0]["addr"] == events[1]["addr"] and actions[3] in _SEGMENTS_FREED
