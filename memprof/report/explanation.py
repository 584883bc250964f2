"""An explanation, for a person to read."""

from typing import TextIO

from rich.console import Console

from memprof.analysis.finding_text import site_place
from memprof.common.units import count_of, format_size, name_ranks
from memprof.explain.log import LogExplanation
from memprof.explain.reader import Explanation
from memprof.explain.snapshot import SnapshotDevice, SnapshotHolder
from memprof.report.console import finding_block, indented, labelled, open_console, plain, show


def print_explanation(explanation: Explanation, file: TextIO) -> None:
    console = open_console(file)
    if isinstance(explanation, LogExplanation):
        if not explanation.findings:
            show(console, plain("No memory error in this log."))
        ended_otherwise = all(finding.severity == "note" for finding in explanation.findings)
        if explanation.other_error and ended_otherwise:
            show(console, labelled([("It ends with", explanation.other_error)]))
    else:
        for device in explanation.devices:
            _print_device(console, device)
        if not explanation.devices:
            show(console, plain("The snapshot is empty: nothing was allocated on any device."))
        elif not any(device.oom for device in explanation.devices):
            show(console, plain("The snapshot records no out-of-memory event."))
    for at, finding in enumerate(explanation.findings):
        if at:
            show(console, plain(" "))
        place = name_ranks(finding.ranks) if finding.ranks else None
        show(console, finding_block(finding, "", place))


def _print_device(console: Console, device: SnapshotDevice) -> None:
    peak = "unknown: the snapshot has no trace (see torch.cuda.memory._record_memory_history)"
    if device.peak_allocated is not None:
        peak = _usage(device.peak_allocated, device.peak_reserved)
        peak += f", in {device.peak_phase}" if device.peak_phase else ""
    gaps = f"{format_size(device.stranded)} free between live blocks at the end"
    if device.expandable and not device.stranded:
        gaps = "expandable segments give free pages back when needed"
    rows = [
        ("peak", peak),
        ("at the end", _usage(device.final_allocated, device.final_reserved)),
        ("fragmentation", f"{gaps}; largest free block {format_size(device.largest_free_block)}"),
    ]
    if device.private_pools:
        rows.append(("private pools", f"{format_size(device.private_pools)} of the reserve"))
    total = device.peak_allocated or device.final_allocated or 1
    title = "held at the end" if device.peak_allocated is None else "held at the peak"
    holders = [holder for holder in device.holders if holder.size >= total / 200]
    show(console, plain(device.device, "bold"))
    show(console, labelled(rows))
    if holders:
        show(console, indented(plain(title, "dim")))
        show(console, indented(labelled([_holder_row(holder, total) for holder in holders])))
    show(console, plain(" "))


def _usage(allocated: int, reserved: int | None) -> str:
    return f"{format_size(allocated)} allocated, {format_size(reserved)} reserved"


def _holder_row(holder: SnapshotHolder, total: int) -> tuple[str, str]:
    where = holder.label
    if holder.site is not None:
        where = f"{site_place(holder.site, '')} in {where}"
        where += f", via {holder.site.library}" if holder.site.library else ""
    share = f"{format_size(holder.size):>8} {holder.size / total:>4.0%}"
    return share, f"{where} ({count_of(holder.blocks, 'block')})"
