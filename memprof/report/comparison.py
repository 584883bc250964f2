"""Two runs side by side, in the terminal."""

from typing import TextIO

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from memprof.analysis.analyze import Analysis
from memprof.analysis.compare import Comparison, PhaseChange
from memprof.analysis.finding import Finding
from memprof.analysis.finding_text import printable, site_place
from memprof.analysis.tensor_changes import TensorChange, highest_peak
from memprof.common.units import count_of, format_size
from memprof.recording.schema import Tensors
from memprof.report import outcome
from memprof.report.console import finding_block, indented, labelled, open_console, plain, show
from memprof.report.figures import PHASE_COLUMNS, in_step_order

TENSORS_SHOWN = 8


def print_comparison(comparison: Comparison, names: tuple[str, str], file: TextIO) -> None:
    before, after = comparison.before, comparison.after
    rows = [("before", _described(names[0], before)), ("after", _described(names[1], after))]
    rows += [("caution", caveat) for caveat in comparison.caveats]
    parts: list[RenderableType] = [_verdict(comparison), labelled(rows)]
    for figure in _figures_shown(comparison):
        parts += [Text(), _phase_table(comparison, figure)]
    parts += _tensors(comparison) + _settings(comparison)
    parts += _listed("Gone", "green", comparison.gone, before, in_full=False)
    parts += _listed("Still there", "yellow", comparison.remaining, after, in_full=False)
    parts += _listed("New", "red", comparison.new, after, in_full=True)
    show(open_console(file), Group(*parts))


def _verdict(comparison: Comparison) -> Text:
    counts = {"gone": comparison.gone, "new": comparison.new, "still there": comparison.remaining}
    said = [f"{count_of(len(found), 'finding')} {word}" for word, found in counts.items() if found]
    if comparison.unchanged:
        title, style = "; ".join(["Unchanged", *said]), ""
    elif comparison.new or comparison.gone:
        proved = not (comparison.remaining or comparison.caveats)
        title, style = ", ".join(said), "red" if comparison.new else "green" if proved else ""
    else:
        title, style = "; ".join(["Changed, with no finding new or gone", *said]), ""
    return Text.assemble(("memprof: ", "bold"), (f"{title}.", f"bold {style}"))


def _described(name: str, analysis: Analysis) -> str:
    facts = [outcome.STATUS_WORDS[analysis.status], count_of(analysis.steps, "step")]
    facts += ["simulated"] * bool(analysis.simulated)
    if len(analysis.devices) > 1:
        facts.append(f"highest of {len(analysis.devices)} devices")
    return f"{name} ({', '.join(facts)})"


def _figures_shown(comparison: Comparison) -> list[str]:
    """Peaks where both runs have them; the other figures only if they add something."""
    phases = comparison.phases.values()
    if not phases:
        return []
    peaks_known = any(phase.change("peak_allocated") is not None for phase in phases)
    shown = ["peak_allocated" if peaks_known else "end_allocated"]
    if any(phase.moved("peak_reserved") for phase in phases):
        shown.append("peak_reserved")
    if not any(phase.moved(shown[0]) for phase in phases):
        shown += ["end_allocated"] * any(phase.moved("end_allocated") for phase in phases)
    return shown


def _phase_table(comparison: Comparison, figure: str) -> RenderableType:
    table = Table(box=None, padding=(0, 1), pad_edge=False, header_style="dim")
    table.add_column(PHASE_COLUMNS[figure], no_wrap=True, min_width=16)
    for title in ("before", "after", "change", ""):
        table.add_column(title, justify="right", min_width=9 if title else 0)
    for name in in_step_order(comparison.phases):
        phase = comparison.phases[name]
        sizes = [
            format_size(getattr(side, figure)) if side else "-"
            for side in (phase.before, phase.after)
        ]
        table.add_row(plain(printable(name, 24)), *sizes, *_change(phase, figure))
    return indented(table)


def _change(phase: PhaseChange, figure: str) -> list[Text]:
    change, (before, _) = phase.change(figure), phase.sizes(figure)
    if not change:
        return [plain("same" if change == 0 else "", "dim")]
    style = "dim" if not phase.moved(figure) else "red" if change > 0 else "green"
    share = f"{change / before:+.0%}" if before and phase.moved(figure) else ""
    return [plain("+" * (change > 0) + format_size(change), style), plain(share, style)]


def _tensors(comparison: Comparison) -> list[RenderableType]:
    if not comparison.tensors:
        return []
    peaks = (highest_peak(comparison.before), highest_peak(comparison.after))
    phases = dict.fromkeys(printable(peak.phase, 24) for peak in peaks if peak)
    table = Table(box=None, padding=(0, 1), pad_edge=False, header_style="dim")
    for title in ("before", "after", "change"):
        table.add_column(title, justify="right", min_width=9, no_wrap=True)
    table.add_column("allocated at", overflow="fold")
    for change in comparison.tensors[:TENSORS_SHOWN]:
        grown = change.after - change.before
        root = (comparison.after if change.rows_after else comparison.before).root
        table.add_row(
            *(format_size(size) if size else "-" for size in (change.before, change.after)),
            plain("+" * (grown > 0) + format_size(grown), "red" if grown > 0 else "green"),
            _origin(change, root),
        )
    heading = plain(f"Tensors at the peak (in {', then in '.join(phases)})", "bold")
    parts: list[RenderableType] = [Text(), heading, indented(table)]
    if (more := len(comparison.tensors) - TENSORS_SHOWN) > 0:
        parts.append(indented(plain(f"and {count_of(more, 'smaller change')}", "dim")))
    return parts


def _origin(change: TensorChange, root: str) -> Text:
    if not change.sites:
        return plain(f"{change.largest.category.replace('_', ' ')}, with no line")
    site = change.sites[0]
    sides = (rows[0] for rows in (change.rows_before, change.rows_after) if rows)
    shapes = " -> ".join(dict.fromkeys(filter(None, map(_shape, sides))))
    line = f"{site_place(site, root)}  {printable(site.code, 60)}".rstrip()
    return Text.assemble(plain(line), plain(f"  ({shapes})" if shapes else "", "dim"))


def _shape(row: Tensors) -> str:
    return " ".join(filter(None, [row.dtype, " x ".join(map(str, row.shape or ()))]))


def _settings(comparison: Comparison) -> list[RenderableType]:
    rows = [
        (
            printable(name, 40),
            " -> ".join("not set" if v is None else printable(v, 200) for v in pair),
        )
        for name, pair in comparison.settings.items()
    ]
    return [Text(), plain("Versions and settings", "bold"), labelled(rows)] if rows else []


def _listed(
    title: str, style: str, findings: list[Finding], analysis: Analysis, in_full: bool
) -> list[RenderableType]:
    parts: list[RenderableType] = [Text(), plain(title, f"bold {style}")] if findings else []
    for finding in findings:
        if in_full:
            place = outcome.finding_place(analysis, finding)
            parts.append(indented(finding_block(finding, analysis.root, place)))
        else:
            holder = f" Held by {finding.holder}" if finding.holder else ""
            parts.append(indented(plain(finding.summary + holder)))
    return parts
