"""What every source of device memory offers: no more than CUDA can give."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from memprof.recording.sites import Frame

Stack = tuple[Frame, ...]  # outermost first
Blocks = dict[int, tuple[int, Stack]]  # size and stack, by address


class Reading(NamedTuple):
    """Counters at one moment. What a source cannot know is UNKNOWN."""

    allocated: int
    reserved: int
    requested: int  # allocated, without the allocator's rounding
    peak_allocated: int  # since the peaks were last reset
    peak_reserved: int
    blocks: int
    allocations: int  # cumulative
    retries: int  # cumulative


class Source(Protocol):
    """One device's memory counters."""

    name: str  # "cuda:0" or "cpu"
    model: str | None
    capacity: int | None

    def read(self) -> Reading:
        """The counters, leaving the peaks running."""

    def read_and_reset_peak(self) -> Reading:
        """The counters, restarting the peaks."""

    def peek(self) -> Reading:
        """The freshest counters that need no lock of torch's. Only this suits the heartbeat.

        An allocator may call Python while it holds its lock, as vLLM's does. A second thread
        that waits for that lock holds the GIL, so neither would ever go on.
        """

    def trace(self, on: bool) -> None:
        """Start or stop keeping the Python stack of each new block."""

    def traced_blocks(self, sample: Iterable[int] = ()) -> Blocks | None:
        """The live blocks that have a stack, or None if they cannot be listed.

        Where listing them all would cost too much, only those at the addresses in `sample`.
        """

    def close(self) -> None: ...
