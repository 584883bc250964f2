"""Writes what an evaluation did to each device."""

from collections import Counter

from memprof.capture.core.event_log import Journal
from memprof.capture.core.meter import END, END_RESERVED, PEAK
from memprof.capture.core.stacks import calling_sites
from memprof.capture.phases.model_calls import Passes
from memprof.recording import schema

EVALUATIONS_IN_FULL = 8


class EvaluationLog:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._count: Counter[int] = Counter()
        self._peaks: dict[int, int] = {}

    def write(self, passes: Passes, device: int, values: list[int]) -> None:
        """Rows say when every evaluation ran. Details go in for the first few, and new peaks."""
        self._count[device] += 1
        is_higher = values[PEAK] > self._peaks.get(device, 0) * 1.02
        if device not in passes.start or values[END] < 0:
            return
        if self._count[device] > EVALUATIONS_IN_FULL and not is_higher:
            return
        self._peaks[device] = max(self._peaks.get(device, 0), values[PEAK])
        start, has_reserve = passes.start[device], values[END_RESERVED] >= 0
        self._journal.event(
            schema.Evaluation(
                device=device,
                batches=passes.batches,
                start_allocated=start.allocated,
                end_allocated=values[END],
                peak_allocated=values[PEAK] if values[PEAK] >= 0 else None,
                batch_peak=passes.batch_peak.get(device),
                piled=passes.piled.get(device, 0),
                start_reserved=start.reserved if has_reserve else None,
                end_reserved=values[END_RESERVED] if has_reserve else None,
                gradients_on=passes.gradients_on and passes.mode != "train",
                shapes=passes.shapes,
                sites=calling_sites(passes.stack),
                holder=passes.holders.get(device),
                entry=passes.entry,
            )
        )
