"""Allocations that failed: the one that ended a run, and those that it survived."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from memprof.analysis.detectors.batch_spikes import worst_batch_of
from memprof.analysis.detectors.excess import excess_at_failure
from memprof.analysis.detectors.oom_facts import engine_rows, facts_of, state_rows
from memprof.analysis.detectors.plan_command import plan_rows
from memprof.analysis.finding import Finding
from memprof.analysis.kinds import KINDS
from memprof.analysis.worst_batch import samples_row
from memprof.common.units import count_of, format_size
from memprof.oom.advice import advise
from memprof.oom.cause import cause_of, reason
from memprof.oom.message import OomSizes, parse_message
from memprof.oom.text import (
    cause_row,
    evidence_for,
    fix_text,
    job_rows,
    memory_text,
    on_request,
    ran_out,
    smaller_batch_text,
)
from memprof.recording.model import DeviceSeries, Recording
from memprof.recording.schema import BETWEEN_STEPS, Composition, Failure

_SIZES = {field.name for field in dataclasses.fields(OomSizes)} - {"backend"}


@dataclass
class PriorGrowth:
    """Memory that piled up before a failure, and was enough to cause it."""

    text: str
    fix: str
    holder: str | None = None


def find_ooms(recording: Recording, others: list[Finding]) -> Iterator[Finding]:
    """`others` are the recording's other findings. One that led here becomes an error."""
    failures = recording.all(Failure)
    if failures and recording.status == "oom":
        yield _fatal(failures.pop(), recording, others)
    if failures:
        yield _survived(failures, recording)


def figures_of(failure: Failure) -> OomSizes:
    sizes = {name: size for name, size in failure.figures.items() if name in _SIZES}
    message = parse_message(failure.message)
    if message and message.figures.requested:
        sizes.setdefault("requested", message.figures.requested)
    return OomSizes(backend=failure.backend, **sizes)


def failing_step(finished: int, phase: str | None) -> int | None:
    """The step that was under way, or the one that an evaluation or a save came after."""
    if phase == "setup":
        return None
    return finished if phase in BETWEEN_STEPS else finished + 1


def during(phase: str | None, step: int | None = None) -> str:
    """Such as ` in backward of step 41`."""
    if phase is None:
        return ""
    if not step:
        return f" in {phase}"
    if phase == "other":
        return f" between the phases of step {step:,}"
    return f" in {phase} {'after' if phase in BETWEEN_STEPS else 'of'} step {step:,}"


def growth_behind(
    recording: Recording, device: str | None, others: list[Finding], least: int
) -> PriorGrowth | None:
    """What grew by `least` bytes or more on the device that ran out."""
    causes = [
        finding
        for finding in others
        if finding.severity != "note"
        and (
            (KINDS[finding.kind].fills_the_device and finding.device == device)
            or (finding.kind == "host_leak" and device == "cpu")
        )
    ]
    if causes and sum(finding.bytes or 0 for finding in causes) >= least:
        main = max(causes, key=lambda finding: finding.bytes or 0)
        main.severity = "error"
        where = f" in {main.holder}" if main.holder else ""
        return PriorGrowth(
            f"{format_size(main.bytes)} had piled up{where}; that has a finding of its own.",
            f"Cure the leak. {main.fix or ''}".strip(),
            main.holder,
        )
    series = next((s for s in recording.devices if s.device.name == device), None)
    return None if series is None else _unattributed_growth(series, least)


def _unattributed_growth(series: DeviceSeries, least: int) -> PriorGrowth | None:
    """A fast leak ends the run before it can be traced to a holder."""
    created = series.phases.get("optimizer_init")
    first = max(int(created.rows.max()), 0) if created is not None else 0
    floors = series.floor[first:]
    rises = np.diff(floors)
    if len(rises) < 2 or floors.min() < 0 or (rises <= 0).any() or rises.sum() < least:
        return None
    if 2 * rises.max() > rises.sum() + np.median(rises):  # one jump is no trend
        return None
    return PriorGrowth(
        f"What stays allocated between steps rose at each of the last {len(rises):,}, by "
        f"{format_size(rises.sum())} in all. The run ended before a holder was found.",
        "Look for a list or a running total that keeps tensors from every step; a smaller batch "
        "would only delay this, though long enough for memprof to name the holder.",
    )


def _fatal(failure: Failure, recording: Recording, others: list[Finding]) -> Finding:
    figures = figures_of(failure)
    cause, step = _cause(failure, recording), failing_step(failure.step, failure.phase)
    facts = facts_of(failure, figures, cause, recording)
    growth = None
    if cause in ("capacity", "host_oom", "unknown"):
        growth = growth_behind(recording, failure.device_name, others, _shortfall(figures))
    summary = ran_out(figures, failure.device_name, during(failure.phase, step), failure.library)
    details = [
        ("module", failure.module),
        ("request", failure.tensor and f"matches {failure.tensor}"),
        ("batch", _shapes_text(failure)),
        *samples_row(failure.samples),
        ("length cap", None if growth else _cap_text(failure, recording)),
        cause_row(cause, evidence_for(facts) if facts.is_stated else _reason(cause, figures)),
        ("leak", growth and growth.text),
        ("memory", memory_text(figures)),
        ("filled by", failure.composition and _composition_text(failure.composition)),
        *excess_at_failure(recording, failure).details,
        *engine_rows(failure, figures),
        *job_rows(facts),
        *state_rows(failure, facts, recording),
    ]
    advice = advise(facts)
    smaller, fix = smaller_batch_text(advice), fix_text(advice)
    if growth is not None:
        smaller, fix = "only delays it.", growth.fix
    details.append(("smaller batch", smaller))
    if failure.snapshot and recording.path is not None:
        snapshot = recording.path.parent / failure.snapshot
        details.append(("snapshot", f"{snapshot} (opens in pytorch.org/memory_viz)"))
    details += plan_rows(recording, failure)
    return Finding(
        kind="oom",
        severity="error",
        cause=cause,
        summary=f"{summary}{' A leak led here.' if growth else ''}",
        fix=fix,
        ranks=[recording.rank],
        device=failure.device_name,
        phase=failure.phase,
        step=step,
        bytes=figures.requested,
        sites=failure.sites,
        holder=growth.holder if growth else None,
        samples=failure.samples.indices if failure.samples else None,
        _details=[(label, text) for label, text in details if text],
        _rows=(max(recording.steps - 50, 0), recording.steps - 1) if recording.steps else None,
    )


def _survived(failures: list[Failure], recording: Recording) -> Finding:
    last = failures[-1]
    figures, step = figures_of(last), failing_step(last.step, last.phase)
    cause = _cause(last, recording)
    errors = count_of(len(failures), "out-of-memory error")
    summary = f"The program caught {errors}{', the last' * (len(failures) > 1)}"
    summary += during(last.phase, step) + on_request(figures)
    size = recording.settings.get("per_device_train_batch_size")
    fix = None
    if recording.settings.get("auto_find_batch_size") and recording.steps > last.row and size:
        summary += f". auto_find_batch_size went on with {size}"
        fix = f"Set `per_device_train_batch_size={size}` to skip the search."
    return Finding(
        kind="oom",
        severity="note",
        cause=cause,
        summary=f"{summary}.",
        fix=fix,
        ranks=[recording.rank],
        device=last.device_name,
        phase=last.phase,
        step=step,
        bytes=figures.requested,
        sites=last.sites,
        samples=last.samples.indices if last.samples else None,
        _details=([("module", last.module)] if last.module else []) + samples_row(last.samples),
    )


def _cause(failure: Failure, recording: Recording) -> str:
    figures = figures_of(failure)
    facts = facts_of(failure, figures, cause_of(figures), recording)
    if facts.is_stated:
        return facts.cause
    if facts.cause == "fragmentation" and facts.state_cannot_fit:
        return "capacity"
    if figures.requested is not None or figures.backend == "cpu":
        return cause_of(figures)
    # cuBLAS and NCCL do not say how much they wanted, but the recording says who held the device.
    cause = cause_of(dataclasses.replace(figures, requested=1))
    return cause if cause in ("capacity", "other_process") else "unknown"


def _shortfall(figures: OomSizes) -> int:
    """How much less in use would have let the request through, with room for the rest of a step."""
    limit, allocated = figures.allowed or figures.capacity or 0, figures.allocated or 0
    return max(allocated + (figures.requested or 0) - limit, allocated // 10, 1)


def _reason(cause: str, figures: OomSizes) -> str:
    if cause == "capacity" and cause_of(figures) == "fragmentation":
        return "The cache is fragmented too, but weights, gradients and optimizer state cannot fit."
    if cause != "host_oom":
        return reason(cause, figures)
    requested, capacity = figures.requested or 0, figures.capacity or 0
    if figures.allowed and requested <= (figures.free or 0):
        return f"The process may map only {format_size(figures.allowed)} (`ulimit -v` or `-d`)."
    if requested > capacity > 0:
        return f"This one request is larger than the host's {format_size(capacity)}."
    return "The operating system refused the request."


def _composition_text(filled: Composition) -> str:
    ranked = sorted(filled.parts.items(), key=lambda part: -part[1])
    shown = (part for part in ranked if part[1] > filled.total / 1000)
    return ", ".join(f"{name.replace('_', ' ')} {format_size(size)}" for name, size in shown)


def _cap_text(failure: Failure, recording: Recording) -> str | None:
    series = next((s for s in recording.devices if s.device.name == failure.device_name), None)
    worst = worst_batch_of(recording, series) if series is not None else None
    if worst is None or not worst.max_length or failure.phase not in ("forward", "backward"):
        return None
    return f"Every batch would fit with samples cut to length {worst.max_length:,}."


def _shapes_text(failure: Failure) -> str | None:
    if failure.phase.startswith("optimizer"):
        return None
    shapes = list(failure.shapes.items())[:3]
    return ", ".join(f"{name} {' x '.join(map(str, shape))}" for name, shape in shapes)
