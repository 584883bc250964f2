"""Plain rows that the terminal and the page both show. None of this needs a recording."""

from collections.abc import Iterable
from dataclasses import dataclass

from memprof.analysis.summary import DriverView, PhaseSummary
from memprof.recording.schema import PHASES, Composition

PHASE_COLUMNS = {
    "peak_allocated": "peak allocated",
    "end_allocated": "allocated at end",
    "peak_reserved": "peak reserved",
    "end_reserved": "reserved at end",
}


@dataclass
class Part:
    """A slice of a stacked bar."""

    label: str
    bytes: int
    meaning: str = ""


def in_step_order(names: Iterable[str]) -> list[str]:
    """The user's own phases come after set-up, since they usually prepare a step."""
    return sorted(names, key=lambda name: PHASES.index(name) if name in PHASES else 0.5)


def known_columns(phases: dict[str, PhaseSummary]) -> dict[str, str]:
    """The columns of the per-phase table in which something is known."""
    return {
        key: title
        for key, title in PHASE_COLUMNS.items()
        if any(getattr(phase, key) is not None for phase in phases.values())
    }


def height_of(phase: PhaseSummary) -> int:
    return phase.peak_allocated or phase.end_allocated or 0


def composition_parts(composition: Composition) -> list[Part]:
    return [
        Part("parameters", composition.parameters),
        Part("gradients", composition.gradients),
        Part("optimizer state", composition.optimizer_state),
        Part("activations", composition.activations),
        Part("other", composition.other),
    ]


def driver_parts(driver: DriverView) -> list[Part]:
    """They add up to what nvidia-smi shows."""
    parts = [
        Part("tensors", driver.tensors, "what memory_allocated() counts"),
        Part("cache", driver.cache, "freed, and kept by PyTorch for reuse"),
    ]
    if driver.context is None or driver.other_processes is None:
        rest = max(driver.used - driver.tensors - driver.cache, 0)
        return [*parts, Part("context and other processes", rest, "the driver hides the split")]
    return [
        *parts,
        Part("context", driver.context, "CUDA itself, kernels and NCCL"),
        Part("other processes", driver.other_processes, "and the driver's own share"),
    ]
