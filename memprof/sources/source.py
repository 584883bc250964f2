"""What every source of device memory offers: no more than CUDA can give."""

from typing import NamedTuple, Protocol

from memprof.sites import Frame

Stack = tuple[Frame, ...]  # outermost first


class Reading(NamedTuple):
    """Counters at one moment. What a source cannot know is UNKNOWN."""

    allocated: int
    reserved: int
    requested: int  # allocated, without the allocator's rounding
    peak_allocated: int  # since the last cut
    peak_reserved: int
    blocks: int
    allocations: int  # cumulative
    retries: int  # cumulative


class Source(Protocol):
    name: str  # "cuda:0" or "cpu"
    model: str | None
    capacity: int | None

    def read(self) -> Reading:
        """The counters, leaving the peaks running."""

    def cut(self) -> Reading:
        """The counters, restarting the peaks."""

    def trace(self, on: bool) -> None:
        """Start or stop keeping the Python stack of each new block."""

    def traced_blocks(self) -> dict[int, tuple[int, Stack]]:
        """Size and stack, by address, of the live blocks that have a stack."""

    def close(self) -> None: ...
