"""Turns the statistics of one of torch's caching allocators into readings."""

from memprof.recording.schema import UNKNOWN
from memprof.sources.shared_peaks import Stats
from memprof.sources.source import Reading


def stat(stats: Stats, name: str, metric: str) -> int:
    try:
        return stats[name]["all"][metric]
    except KeyError:
        return UNKNOWN


class _Total:
    """A count that only rises, although the user's `reset_accumulated_memory_stats` zeroes it."""

    def __init__(self) -> None:
        self._total = self._last = 0

    def update(self, count: int, resets_peak: bool, skips: bool = False) -> int:
        """Remembers only readings that reset the peak. Others may come out of order."""
        rise = 0 if skips else count - self._last if count >= self._last else count
        total = self._total + rise
        if resets_peak:
            self._total, self._last = total, count
        return total


class Counters:
    """One device's readings, and the last one taken."""

    def __init__(self) -> None:
        self.last = Reading._make([UNKNOWN] * 6 + [0, 0])
        self._allocations, self._retries = _Total(), _Total()

    def reading(
        self, stats: Stats, resets_peak: bool, sees_peaks: bool, skips_retries: bool = False
    ) -> Reading:
        allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
        now = allocated["current"]
        try:
            requested = stats["requested_bytes"]["all"]["current"]
            active = stats["active_bytes"]["all"]["current"]
            counts = stats["allocation"]["all"]
            blocks, allocations = counts["current"], counts["allocated"]
        except KeyError:  # other accelerators keep fewer
            requested, active = stat(stats, "requested_bytes", "current"), now
            blocks = stat(stats, "allocation", "current")
            allocations = max(stat(stats, "allocation", "allocated"), 0)
        if requested <= 0 < now:  # some allocators, such as cudaMallocAsync, leave these at 0
            requested, blocks = now, blocks or UNKNOWN
        elif active > now or requested < 0:
            # A block that was freed after `record_stream` is still active, and still requested,
            # until that stream has caught up.
            requested = max(requested - (active - now), 0)
        figures = (
            now,
            reserved["current"],
            requested,
            allocated["peak"] if sees_peaks else UNKNOWN,
            reserved["peak"] if sees_peaks else UNKNOWN,
            blocks,
            self._allocations.update(allocations, resets_peak),
            self._retries.update(stats.get("num_alloc_retries", 0), resets_peak, skips_retries),
        )
        self.last = tuple.__new__(Reading, figures)  # its own constructor is Python code
        return self.last
