"""Follows one device's trace at its recorded addresses, to find the peaks and what held them."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from memprof.allocator import Segment, rounded
from memprof.allocator.blocks import SMALL_LIMIT
from memprof.allocator.snapshots import Entry, rewind

_GROWS, _SHRINKS = ("segment_alloc", "segment_map"), ("segment_free", "segment_unmap")


class LiveBlock(NamedTuple):
    size: int
    event: Entry | None  # None for a block older than the trace


class TraceFailure(NamedTuple):
    event: Entry
    allocated: int
    reserved: int
    survived: bool


@dataclass
class ReplayedTrace:
    peak_allocated: int = 0
    peak_reserved: int = 0
    at_peak: dict[int, LiveBlock] = field(default_factory=dict)
    peak_event: Entry | None = None
    failures: list[TraceFailure] = field(default_factory=list)


class _ReplayedDevice:
    """Events give the requested size. A block's true size depends on the room that it found."""

    def __init__(
        self, start: Sequence[Segment], expandable: bool, unsplit_from: int | None
    ) -> None:
        self._expandable, self._unsplit_from = expandable, unsplit_from
        self.live = {a: LiveBlock(size, None) for segment in start for a, size, _ in segment.used}
        self.allocated = sum(held.size for held in self.live.values())
        self.reserved = sum(segment.size for segment in start)
        # Where a free range can end: at a block that is in use, or at the end of a segment.
        large = (address for address, held in self.live.items() if held.size > SMALL_LIMIT)
        self._walls = sorted([*large, *(segment.address + segment.size for segment in start)])

    def apply(self, event: Entry) -> None:
        action, address, size = event["action"], event.get("addr", 0), event.get("size", 0)
        if action == "alloc":
            self._release(address)
            self.live[address] = held = LiveBlock(self._block_size(address, size), event)
            self.allocated += held.size
            if held.size > SMALL_LIMIT:
                insort(self._walls, address)
        elif action == "free_requested":  # as in torch's counter; reuse may have to wait
            self._release(address)
        elif action == "free_completed":
            self._release(address)
            if size > SMALL_LIMIT:
                self._remove_wall(address)
        elif action in _GROWS:
            self.reserved += size
            insort(self._walls, address + size)
        elif action in _SHRINKS:
            self.reserved -= size
            self._remove_wall(address + size)

    def _release(self, address: int) -> None:
        if held := self.live.pop(address, None):
            self.allocated -= held.size

    def _remove_wall(self, address: int) -> None:
        at = bisect_left(self._walls, address)
        if self._walls[at : at + 1] == [address]:
            del self._walls[at]

    def _block_size(self, address: int, requested: int) -> int:
        size, at = rounded(requested), bisect_right(self._walls, address)
        if size <= SMALL_LIMIT or self._expandable or at == len(self._walls):
            return size
        room = self._walls[at] - address
        is_whole = self._unsplit_from is not None and size >= self._unsplit_from
        return max(room, size) if is_whole or room - size <= SMALL_LIMIT else size


def replay(
    final: Sequence[Segment], trace: Sequence[Entry], expandable: bool, unsplit_from: int | None
) -> ReplayedTrace:
    start = rewind(final, trace, expandable)
    device = _ReplayedDevice(start, expandable, unsplit_from)
    history = ReplayedTrace(device.allocated, device.reserved)
    last_alloc = max((at for at, e in enumerate(trace) if e["action"] == "alloc"), default=-1)
    events_to_peak = 0
    for at, event in enumerate(trace):
        device.apply(event)
        history.peak_reserved = max(history.peak_reserved, device.reserved)
        if device.allocated > history.peak_allocated:
            history.peak_allocated, history.peak_event = device.allocated, event
            events_to_peak = at + 1
        if event["action"] == "oom":
            failure = TraceFailure(event, device.allocated, device.reserved, at < last_alloc)
            history.failures.append(failure)
    # A second pass is cheaper than copying the live blocks at each new high.
    device = _ReplayedDevice(start, expandable, unsplit_from)
    for event in trace[:events_to_peak]:
        device.apply(event)
    history.at_peak = device.live
    return history
