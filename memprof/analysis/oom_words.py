"""What an out-of-memory finding says alike for a recording, a log and a snapshot."""

from memprof.analysis.oom_cause import NEARLY_FULL
from memprof.oom_message import Figures
from memprof.units import format_size

_CAUSE_NAMES = {"host_oom": "host RAM", "other_process": "another process"}


def ran_out(figures: Figures, device: str | None, when: str, library: str | None) -> str:
    """Such as `cuda:0 ran out of memory in backward, on a request for 2.00 GiB.`"""
    place = "The host" if figures.backend == "cpu" else device or "The GPU"
    inside = f", inside {library}" if library else ""
    return f"{place} ran out of memory{when}{on_request(figures)}{inside}."


def on_request(figures: Figures) -> str:
    return (
        "" if figures.requested is None else f", on a request for {format_size(figures.requested)}"
    )


def cause_row(cause: str, evidence: str) -> tuple[str, str]:
    return "cause", f"{_CAUSE_NAMES.get(cause, cause)}. {evidence}"


def memory_text(figures: Figures) -> str:
    named = {
        "in all": figures.capacity,
        "allowed": figures.allowed,
        "allocated": figures.allocated,
        "reserved": figures.reserved,
        "resident": figures.process if figures.backend == "cpu" else None,
        "free": figures.free,
    }
    return ", ".join(f"{format_size(v)} {name}" for name, v in named.items() if v is not None)


def fit_verdict(size: float, capacity: int) -> str:
    return "too much" if size > capacity else "tight" if size > NEARLY_FULL * capacity else "fits"
