"""The dry runs that have ended, and those that the search is waiting for."""

from collections.abc import Mapping, Sequence

from memprof.planning.answer import DryRunOutcome
from memprof.planning.settings import TrainConfig

Results = Mapping[TrainConfig, DryRunOutcome | str]  # a text says why there is no outcome


class Pending(Exception):
    """This part of the search cannot go on until a dry run has ended."""


class KnownRuns:
    """Asked about settings that have not run yet, it adds them to `wanted` and raises `Pending`."""

    def __init__(self, results: Results) -> None:
        self._results = results
        self.wanted: list[TrainConfig] = []  # the most urgent first

    def results(self, settings: Sequence[TrainConfig]) -> list[DryRunOutcome | str]:
        if missing := [each for each in settings if each not in self._results]:
            # A run that is asked for alone is a step of a bisection, so more will follow it.
            self.wanted = missing + self.wanted if len(settings) == 1 else self.wanted + missing
            raise Pending
        return [self._results[each] for each in settings]

    def outcomes(self, settings: Sequence[TrainConfig]) -> list[DryRunOutcome | None]:
        return [None if isinstance(found, str) else found for found in self.results(settings)]

    def outcome(self, settings: TrainConfig) -> DryRunOutcome | None:
        return self.outcomes([settings])[0]
