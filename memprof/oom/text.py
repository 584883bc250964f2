"""What an out-of-memory finding says alike for a recording, a log and a snapshot."""

from memprof.common.units import format_size
from memprof.oom.advice import Advice, Remedy
from memprof.oom.message import OomSizes

_CAUSE_NAMES = {"host_oom": "host RAM", "other_process": "another process"}


def ran_out(figures: OomSizes, device: str | None, when: str, library: str | None) -> str:
    """Such as `cuda:0 ran out of memory in backward, on a request for 2.00 GiB.`"""
    place = "The host" if figures.backend == "cpu" else device or "The GPU"
    inside = f", inside {library}" if library else ""
    return f"{place} ran out of memory{when}{on_request(figures)}{inside}."


def on_request(figures: OomSizes) -> str:
    return (
        "" if figures.requested is None else f", on a request for {format_size(figures.requested)}"
    )


def cause_row(cause: str, evidence: str) -> tuple[str, str]:
    return "cause", f"{_CAUSE_NAMES.get(cause, cause)}. {evidence}"


def memory_text(figures: OomSizes) -> str:
    named = {
        "in all": figures.capacity,
        "allowed": figures.allowed,
        "allocated": figures.allocated,
        "reserved": figures.reserved,
        "resident": figures.process if figures.backend == "cpu" else None,
        "free": figures.free,
    }
    return ", ".join(f"{format_size(v)} {name}" for name, v in named.items() if v is not None)


def fix_text(advice: Advice, with_batch_verdict: bool = False) -> str:
    """`with_batch_verdict` is for a finding that has no row of its own for that."""
    warns = with_batch_verdict and advice.smaller_batch == "cannot help"
    remedies = _alternatives(advice.remedies)
    sentences = (
        advice.first,
        warns and f"A smaller batch {smaller_batch_text(advice)}",
        f"{remedies[0].upper()}{remedies[1:]}.",
        advice.otherwise and f"If batch size 1 fails too, {_alternatives(advice.otherwise)}.",
        advice.remark,
    )
    return " ".join(sentence for sentence in sentences if isinstance(sentence, str))


def smaller_batch_text(advice: Advice) -> str | None:
    if advice.smaller_batch is None:
        return None
    joint = ", " if advice.smaller_batch == "can help" else ": "
    return f"{joint.join(filter(None, (advice.smaller_batch, advice.because)))}."


def _alternatives(remedies: tuple[Remedy, ...]) -> str:
    *earlier, last = (remedy.text for remedy in remedies)
    return f"{', '.join(earlier)}, or {last}" if earlier else last
