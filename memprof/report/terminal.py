"""The summary that ends a run: the verdict, the findings, the fullest device, and savings."""

import re
from typing import TextIO

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from memprof.analysis.analyze import Analysis
from memprof.analysis.finding_text import printable, site_place
from memprof.analysis.summary import DeviceSummary, PhaseSummary
from memprof.common.units import count_of, format_duration, format_size, share_of
from memprof.report import figures, outcome, peak_rows, rehearsal_words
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
CATEGORIES_LISTED = 5
TENSORS_LISTED = 4
SAVINGS_LISTED = 2
SMALLEST_SHARE = 0.005  # of the peak; less would be printed as 0%
BAR_WIDTH = 16
# PEFT and torch.compile put their own names in front of every module's.
_WRAPPERS = re.compile(r"^(base_model\.model\.|_orig_mod\.)+")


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
    if rows := _closing_rows(analysis, device, console.width):
        parts.append(labelled(rows))
    # After a problem, the fix for it is what to read.
    if device and verdict.tone in ("good", "neutral"):
        parts += _savings(device, analysis.root)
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


def _closing_rows(
    analysis: Analysis, device: DeviceSummary | None, width: int
) -> list[tuple[str, str]]:
    rows = []
    if device and (filled := peak_rows.filling_of(device)) and filled.bytes > 0:
        parts = sorted(filled.parts, key=lambda part: -part.bytes)[:CATEGORIES_LISTED]
        parts = [part for part in parts if part.bytes >= SMALLEST_SHARE * filled.bytes]
        shares = [f"{part.label} {part.bytes / filled.bytes:.0%}" for part in parts]
        rows.append((f"in {printable(filled.phase, 20)}", ", ".join(shares)))
        room = width - max(len(rows[0][0]), len("activations")) - 4
        rows += _largest_tensors(device, analysis.root, filled.bytes, room)
    if device and (heaviest := figures.heaviest_modules(device.modules, MODULES_LISTED)):
        names = (_WRAPPERS.sub("", module.name) for module in heaviest)
        sizes = (format_size(module.activations) for module in heaviest)
        pairs = (f"{printable(name, 60)} {size}" for name, size in zip(names, sizes, strict=True))
        rows.append(("activations", ", ".join(pairs)))
    rows += peak_rows.overhead_lines(device) if device else []
    if device and device.worst_batch:
        rows.append(("worst batch", str(device.worst_batch)))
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
    rows += rehearsal_words.rows(analysis.simulated)
    if analysis.status == "finished":
        rows += [
            ("" if at else "not checked", t) for at, t in enumerate(outcome.unchecked(analysis))
        ]
    rows += [("notice", notice) for notice in analysis.notices[:NOTICES_LISTED]]
    if (more := len(analysis.notices) - NOTICES_LISTED) > 0:
        rows.append(("", f"and {more} more in the report"))
    return rows


def _largest_tensors(
    device: DeviceSummary, root: str, whole: int, room: int
) -> list[tuple[str, str]]:
    rows: list[tuple[str, str]] = []
    for row in peak_rows.listed_tensors(device)[:TENSORS_LISTED]:
        if row.bytes < SMALLEST_SHARE * whole:
            break
        about = peak_rows.describe(row, root)
        what = peak_rows.counted(row.count, about.shape).replace("×", "x")
        facts = [f"{format_size(row.bytes):>8}", about.category, what, about.place]
        text = "  ".join(filter(None, facts))
        # A holder is worth a second line, and a module is not.
        module = _WRAPPERS.sub("", about.module)
        owner = about.holder or (module if len(text) + 2 + len(module) <= room else "")
        rows.append(("" if rows else "largest", f"{text}  {owner}".rstrip()))
    return rows


def _savings(device: DeviceSummary, root: str) -> list[RenderableType]:
    if device.peak is None:
        return []
    parts: list[RenderableType] = []
    for saving in sorted(device.peak.savings, key=lambda saving: -saving.bytes)[:SAVINGS_LISTED]:
        share = peak_rows.percent(saving.bytes, device.peak.bytes)
        title = (f"could save {format_size(saving.bytes)} ({share}): ", "bold green")
        rows = [
            ("at", f"{site_place(site, root)}  {printable(site.code.strip(), 160)}")
            for site in saving.sites[:1]
        ]
        rows += [("held by", saving.holder)] if saving.holder else []
        rows += [("" if at else "change", line) for at, line in enumerate(saving.fix.split("\n"))]
        parts += [Text.assemble(title, plain(saving.summary)), labelled(rows, len("held by"))]
    return [Text(), *parts] if parts else []


def _spread(analysis: Analysis) -> str:
    ordered = sorted(analysis.devices, key=outcome.highest_allocated)
    low, high = (format_size(outcome.highest_allocated(ordered[at])) for at in (0, -1))
    if low == high:
        return f"{high} on every device"
    lowest, highest = (outcome.device_label(analysis, ordered[at]) for at in (0, -1))
    return f"from {low} on {lowest} to {high} on {highest}"
