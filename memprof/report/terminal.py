"""The summary that ends a run: the verdict, the findings, and the fullest device by phase."""

import re
from typing import TextIO

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from memprof.analysis.analyze import Analysis
from memprof.analysis.finding_text import printable
from memprof.analysis.summary import DeviceSummary, PhaseSummary
from memprof.common.units import count_of, format_duration, format_size, share_of
from memprof.report import figures, outcome
from memprof.report.console import (
    STYLES,
    as_text,
    bar,
    finding_block,
    finding_line,
    indented,
    labelled,
    open_console,
    plain,
    show,
)

FINDINGS_IN_FULL = 4
FINDINGS_LISTED = 8
PHASES_LISTED = 12
NOTICES_LISTED = 4
MODULES_LISTED = 3
BAR_WIDTH = 16


def render_text(analysis: Analysis) -> str:
    return as_text(lambda console: show(console, _summary(analysis, console)))


def print_summary(analysis: Analysis, file: TextIO) -> None:
    console = open_console(file)
    show(console, _summary(analysis, console))


def phase_table(phases: dict[str, PhaseSummary], console: Console) -> RenderableType:
    columns = figures.known_columns(phases)
    columns.pop("end_reserved", None)
    highest = max(map(figures.height_of, phases.values()), default=0) or 1
    table = Table(box=None, padding=(0, 1), pad_edge=False, header_style="dim")
    table.add_column("phase", no_wrap=True)
    for title in columns.values():
        table.add_column(title, justify="right")
    width = BAR_WIDTH if console.width >= 80 else 0
    for name in figures.largest_phases(phases, PHASES_LISTED):
        height = figures.height_of(phases[name])
        table.add_row(
            plain(printable(name, 24), "bold" if height == highest else ""),
            *(format_size(getattr(phases[name], key)) for key in columns),
            Text.assemble((bar(height / highest, width, console.options.ascii_only), "blue")),
        )
    return indented(table)


def _summary(analysis: Analysis, console: Console) -> RenderableType:
    verdict = outcome.headline(analysis)
    title = plain(verdict.title + ".", f"bold {STYLES[verdict.tone]}")
    parts: list[RenderableType] = [
        Text.assemble(("memprof: ", "bold"), title, plain(f" ({_extent(analysis)})", "dim"))
    ]
    if verdict.detail:
        parts.append(indented(plain(verdict.detail)))
    parts += _findings(analysis)
    device = next(iter(outcome.by_interest(analysis)), None)
    if device and device.phases:
        parts += [Text(), _device_line(analysis, device), phase_table(device.phases, console)]
    if rows := _closing_rows(analysis, device):
        parts.append(labelled(rows))
    return Group(*parts)


def _extent(analysis: Analysis) -> str:
    facts = [count_of(analysis.steps, "step"), format_duration(outcome.duration(analysis))]
    if len(analysis.recordings) > 1:
        facts.append(count_of(len(analysis.recordings), "rank"))
    return ", ".join(facts)


def _findings(analysis: Analysis) -> list[RenderableType]:
    parts: list[RenderableType] = []
    after_block = True
    for at, finding in enumerate(analysis.findings[:FINDINGS_LISTED]):
        place = outcome.finding_place(analysis, finding)
        if after_block:
            parts.append(Text())
        after_block = at < FINDINGS_IN_FULL and finding.severity != "note"
        parts.append(
            finding_block(finding, analysis.root, place)
            if after_block
            else finding_line(finding, place)
        )
    if rest := analysis.findings[FINDINGS_LISTED:]:
        parts.append(plain(f"The report has more: {outcome.tally(rest)}.", "dim"))
    return parts


def _device_line(analysis: Analysis, device: DeviceSummary) -> Text:
    name = outcome.device_caption(analysis, device)
    if device.peak_allocated is None:
        return Text.assemble(plain(name, "bold"), ": peaks are unknown")
    text = f": peak {format_size(device.peak_allocated)} in {device.peak_phase}"
    if device.peak_reserved is not None:
        text += f", reserved {share_of(device.peak_reserved, device.capacity)}"
    return Text.assemble(plain(name, "bold"), plain(text))


def _closing_rows(analysis: Analysis, device: DeviceSummary | None) -> list[tuple[str, str]]:
    rows = []
    if device and (filled := device.composition) and filled.total > 0:
        parts = sorted(figures.composition_parts(filled), key=lambda part: -part.bytes)
        shares = [f"{p.label} {p.bytes / filled.total:.0%}" for p in parts if p.bytes > 0]
        rows.append((f"in {printable(filled.phase, 20)}", ", ".join(shares)))
    if device and (heaviest := figures.heaviest_modules(device.modules, MODULES_LISTED)):
        # PEFT and torch.compile put their own names in front of every module's.
        names = (re.sub(r"^(base_model\.model\.|_orig_mod\.)+", "", m.name) for m in heaviest)
        sizes = (format_size(module.activations) for module in heaviest)
        pairs = (f"{printable(name, 60)} {size}" for name, size in zip(names, sizes, strict=True))
        rows.append(("activations", ", ".join(pairs)))
    rows += figures.overhead_lines(device.overhead) if device else []
    if device and device.driver:
        parts = figures.driver_parts(device.driver)
        terms = " + ".join(f"{format_size(p.bytes)} {p.label}" for p in parts if p.bytes)
        rows.append(("nvidia-smi", f"{format_size(device.driver.used)} = {terms or 0}"))
    if len(analysis.devices) > 1:
        rows.append(("peaks", _spread(analysis)))
    _, host = outcome.fullest_host(analysis)
    if host.rss:
        used = f"; in use {share_of(host.used, host.limit)}" if host.used else ""
        rows.append(("host", f"process RSS {format_size(host.rss)}{used}"))
    rows += [("notice", notice) for notice in analysis.notices[:NOTICES_LISTED]]
    if (more := len(analysis.notices) - NOTICES_LISTED) > 0:
        rows.append(("", f"and {more} more in the report"))
    return rows


def _spread(analysis: Analysis) -> str:
    ordered = sorted(analysis.devices, key=outcome.highest_allocated)
    low, high = (format_size(outcome.highest_allocated(ordered[at])) for at in (0, -1))
    if low == high:
        return f"{high} on every device"
    lowest, highest = (outcome.device_label(analysis, ordered[at]) for at in (0, -1))
    return f"from {low} on {lowest} to {high} on {highest}"
