"""Each holder's history over a run's heap scans."""

from dataclasses import dataclass, field

from memprof.recording.model import DeviceSeries, Recording
from memprof.recording.schema import Holder, ScanEvent, Site


@dataclass
class Track:
    """Parallel lists, with an entry for each scan. An empty path is what no scan reached."""

    path: str
    scope: str
    rows: list[int] = field(default_factory=list)
    bytes: list[int] = field(default_factory=list)
    tensors: list[int] = field(default_factory=list)
    nodes: list[int] = field(default_factory=list)
    traits: list[str] = field(default_factory=list)
    fill: float | None = None
    sites: list[Site] = field(default_factory=list)
    phase: str | None = None

    def _add(self, row: int, size: int, tensors: int, nodes: int) -> None:
        if not self.rows or row > self.rows[-1]:
            self.rows.append(row)
            self.bytes.append(size)
            self.tensors.append(tensors)
            self.nodes.append(nodes)

    def _take(self, row: int, holder: Holder) -> None:
        has_grown = not self.rows or (holder.bytes, holder.nodes) > (self.bytes[-1], self.nodes[-1])
        self._add(row, holder.bytes, holder.tensors, holder.nodes)
        if has_grown:
            self.traits, self.fill = holder.traits, holder.fill
        self.sites, self.phase = holder.sites or self.sites, holder.phase or self.phase


def tracks_of(recording: Recording, series: DeviceSeries) -> list[Track]:
    tracks: dict[tuple[str, str], Track] = {}
    previous_row = None
    for scan in recording.all(ScanEvent, series.device.index):
        row = scan.row - 1
        if not 0 <= row < len(series):
            continue
        for holder in scan.holders:
            track = tracks.setdefault((holder.scope, holder.path), Track(holder.path, holder.scope))
            if previous_row is not None and holder.was and len(holder.was) == 3:
                track._add(previous_row, *holder.was)
            track._take(row, holder)
        previous_row = row
    return list(tracks.values())
