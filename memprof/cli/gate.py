"""`--fail-on` and `--max-memory`: a memory gate for CI."""

from dataclasses import dataclass
from pathlib import Path

from memprof.analysis.finding import KINDS
from memprof.errors import InputError
from memprof.units import format_size, parse_size


@dataclass
class Gate:
    kinds: set[str]
    max_memory: int | None

    @classmethod
    def parse(cls, fail_on: str | None, max_memory: str | None) -> "Gate":
        kinds = {kind.strip() for kind in fail_on.split(",")} if fail_on is not None else set()
        if unknown := sorted(kinds - {*KINDS}):
            raise InputError(
                f"--fail-on: {unknown[0]!r} is not a kind of finding; use {', '.join(KINDS)}"
            )
        return cls(kinds, None if max_memory is None else parse_size(max_memory))

    def reasons_to_fail(self, recording: Path) -> list[str]:
        if not self.kinds and self.max_memory is None:
            return []
        from memprof._run import read_run

        analysis = read_run(recording)
        reasons = [
            f"--fail-on {finding.kind}: {finding.summary}"
            for finding in analysis.findings
            if finding.kind in self.kinds and finding.severity != "note"
        ]
        if self.max_memory is None:
            return reasons
        limit = f"--max-memory {format_size(self.max_memory)}"
        for device in analysis.devices:
            peak = device.peak_reserved or device.peak_allocated
            where = f"{device.name} of rank {device.rank}"
            if peak is None:  # a gate that cannot measure must not pass
                reasons.append(f"{limit}: the peak on {where} could not be measured")
            elif peak > self.max_memory:
                reasons.append(f"{limit}: the peak on {where} was {format_size(peak)}")
        return reasons
