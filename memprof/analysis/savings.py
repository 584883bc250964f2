"""Changes that would lower a run's peak, from the replays of a traced step."""

from dataclasses import dataclass

from memprof.recording.model import DeviceSeries
from memprof.recording.schema import Site, TracedStep


@dataclass
class Saving:
    """Not a finding: a healthy run has savings too."""

    cause: str
    bytes: int  # how far the run's peak would fall
    sites: list[Site]
    holder: str | None
    summary: str
    fix: str


def savings_of(step: TracedStep, series: DeviceSeries) -> list[Saving]:
    return []
