"""Two runs side by side, in the terminal."""

from typing import TextIO

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from memprof.analysis.analyze import Analysis
from memprof.analysis.compare import Comparison, PhaseChange
from memprof.analysis.finding import Finding
from memprof.analysis.finding_text import printable
from memprof.common.units import count_of, format_size
from memprof.report import outcome
from memprof.report.console import finding_block, indented, labelled, open_console, plain, show
from memprof.report.figures import PHASE_COLUMNS, in_step_order


def print_comparison(comparison: Comparison, names: tuple[str, str], file: TextIO) -> None:
    before, after = comparison.before, comparison.after
    rows = [("before", _described(names[0], before)), ("after", _described(names[1], after))]
    rows += [("caution", caveat) for caveat in comparison.caveats]
    parts: list[RenderableType] = [_verdict(comparison), labelled(rows)]
    for figure in _figures_shown(comparison):
        parts += [Text(), _phase_table(comparison, figure)]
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
