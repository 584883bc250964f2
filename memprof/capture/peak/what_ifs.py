"""Replays a traced step with one thing changed, to see how far each phase's peak would fall."""

import bisect
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from memprof.capture.peak.naming import Naming
from memprof.capture.peak.step_log import Call, Place, StepLog
from memprof.capture.peak.timeline import alive_at, levels
from memprof.recording.schema import Site, WhatIf
from memprof.sources.source import ALIVE, Block

LEAST_SHARE = 0.02  # of the peak
LOSS_CHUNKS = 8


@dataclass
class Evidence:
    """What the program's objects showed as the step's first backward began, and at its update."""

    moments: dict[str, int] = field(default_factory=dict)
    sites: list[Site] = field(default_factory=list)  # the call of backward
    unused: dict[str, list[Place]] = field(default_factory=dict)  # by the variables to delete
    held: set[Place] = field(default_factory=set)  # by anything but a graph
    untrained_gradients: dict[str, list[Place]] = field(default_factory=dict)  # by model
    untrained_calls: dict[int, str] = field(default_factory=dict)  # models, by id
    unfused_optimizer: str | None = None
    has_one_optimizer: bool = False  # with two, a graph or a gradient can serve the other's step


@dataclass
class _Change:
    cause: str
    replaced: dict[Block, list[Block]]
    holder: str | None = None
    module: str | None = None
    sites: list[Site] | None = None  # by default, the lines that made the blocks


def what_ifs(naming: Naming, evidence: Evidence) -> Iterator[WhatIf]:
    if naming.log is None or naming.device not in evidence.moments:
        return
    step = _Step(naming, naming.log, evidence)
    before = step.peaks(naming.trace.blocks)
    for rule in _RULES:
        for change in rule(step):
            size = sum(block.size for block in change.replaced)
            if size < LEAST_SHARE * max(before.values()):
                continue
            after = step.peaks(
                [n for b in naming.trace.blocks for n in change.replaced.get(b, [b])]
            )
            resident = [b.size for b in change.replaced if step.is_resident(b)]
            is_resident = bool(resident) and not any(change.replaced.values())
            yield WhatIf(
                change.cause,
                {phase: before[phase] - after[phase] for phase in before},
                sum(resident) if is_resident else step.most_at_once(list(change.replaced)),
                is_resident,
                step.sites_of(list(change.replaced)) if change.sites is None else change.sites,
                change.holder,
                change.module,
            )


class _Step:
    """One device's blocks in the traced step, and the questions that rules ask of them."""

    def __init__(self, naming: Naming, log: StepLog, evidence: Evidence) -> None:
        self.naming, self.log, self.evidence = naming, log, evidence
        self.device, self.blocks, self.phases = naming.device, naming.trace.blocks, naming.phases
        self.start, self.end = naming.start, naming.trace.now
        self.backward = evidence.moments[self.device]  # when the first one began
        self._at_backward = {b.address: b for b in alive_at(self.blocks, self.backward)}
        self._by_birth = sorted(self.blocks, key=lambda block: block.born)
        self._births = [block.born for block in self._by_birth]
        self.calls = [call for call in log.calls if self.device in call.start and call.end]

    def peaks(self, blocks: list[Block]) -> dict[str, int]:
        used, peaks = levels(blocks, self.start, self.end), defaultdict[str, int](int)
        for phase, first, last in self.phases.stretches(self.start, self.end):
            stretch = used[min(first + 1, last) - self.start : last - self.start + 1]
            peaks[phase] = max(peaks[phase], *stretch)
        return dict(peaks)

    def most_at_once(self, blocks: list[Block]) -> int:
        own = [block for block in blocks if block.born > self.start] or blocks
        return max(levels(own, self.start, self.end))

    def is_resident(self, block: Block) -> bool:
        return block.born <= self.start and block.died == ALIVE

    def at(self, places: list[Place]) -> list[Block]:
        """The blocks that were at these places when backward began."""
        addresses = {address for device, address in places if device == self.device}
        return [self._at_backward[a] for a in addresses if a in self._at_backward]

    def born_between(self, start: int, end: int) -> list[Block]:
        first, last = (bisect.bisect_right(self._births, moment) for moment in (start, end))
        return self._by_birth[first:last]

    def kept_by(self, call: Call) -> list[Block]:
        """What a call made and left for backward, apart from its outputs."""
        made = self.born_between(call.start[self.device], call.end[self.device])
        return [
            block
            for block in made
            if self.backward <= block.died < ALIVE
            and (self.device, block.address) not in call.outputs
        ]

    def passes_gradients(self, call: Call) -> bool:
        """Whether its inputs need gradients, as those of a perceptual loss do."""
        nodes = range(call.first_node, call.last_node)
        return any(self.log.oldest_parents.get(node, node) < call.first_node for node in nodes)

    def freed_earlier(self, deaths: dict[Block, int]) -> dict[Block, list[Block]]:
        """Also drops their like from the step before, which lingered into this one."""
        kinds = {(block.stack, block.size) for block in deaths}
        replaced = {b: [b._replace(died=min(died, b.died))] for b, died in deaths.items()}
        for block in self.blocks:
            if block in replaced or not block.stack or (block.stack, block.size) not in kinds:
                continue
            if block.born <= self.start:
                if block.died < ALIVE:
                    replaced[block] = []
            elif block.born > self.backward:  # of a later micro-batch
                backward = self.phases.next_of("backward", block.born)
                if backward < ALIVE and block.died > self.phases.end_of(backward + 1):
                    replaced[block] = [block._replace(died=backward)]
        return replaced

    def sites_of(self, blocks: list[Block]) -> list[Site]:
        shares: dict[tuple[str, int], tuple[int, Site]] = {}
        for block in blocks:
            if site := self.naming.site(block):
                size, first = shares.get((site.file, site.line), (0, site))
                shares[site.file, site.line] = size + block.size, first
        return [site for _, site in sorted(shares.values(), key=lambda share: -share[0])[:3]]


def _unused_variables(step: _Step) -> Iterator[_Change]:
    for names, places in step.evidence.unused.items():
        blocks = step.at(places)
        old: dict[Block, list[Block]] = {b: [] for b in blocks if step.is_resident(b)}
        new = {block: step.backward for block in blocks if block.born > step.start}
        if sum(block.size for block in old) > sum(block.size for block in new):
            yield _Change("unused_variable", old, names)
        else:
            yield _Change("kept_outputs", step.freed_earlier(new), names)


def _retained_graph(step: _Step) -> Iterator[_Change]:
    log = step.log
    if (
        not log.retains_graph
        or log.reuses_graph
        or not (log.nodes and step.evidence.has_one_optimizer)
    ):
        return
    starts = [node.start[step.device] for node in log.nodes]
    ends = [*starts[1:], step.phases.end_of(starts[-1] + 1)]
    deaths = {
        block: end
        for node, end in zip(log.nodes, ends, strict=True)
        for block in step.at([place for place in node.saved if place not in step.evidence.held])
        if block.born > step.start
    }
    yield _Change("retain_graph", step.freed_earlier(deaths), sites=step.evidence.sites)


def _late_zero_grad(step: _Step) -> Iterator[_Change]:
    """The last step's gradients, dropped only after this step's forward had begun."""
    if not step.evidence.has_one_optimizer:
        return
    stale = [b for b in step.blocks if b.born <= step.start < b.died <= step.backward]
    gradients = [block for block in stale if step.naming.label(block).category == "gradients"]
    yield _Change("late_zero_grad", {b: [] for b in gradients}, sites=step.evidence.sites)


def _untrained_models(step: _Step) -> Iterator[_Change]:
    """Gradients that no optimizer applies and nothing clears, and the graph that leads to them."""
    for name, places in step.evidence.untrained_gradients.items():
        gradients = [block for block in step.at(places) if step.is_resident(block)]
        calls = [c for c in step.calls if step.evidence.untrained_calls.get(c.module) == name]
        saved = [b for call in calls if not step.passes_gradients(call) for b in step.kept_by(call)]
        if gradients:
            sites = step.sites_of(saved) or step.evidence.sites
            replaced: dict[Block, list[Block]] = {b: [] for b in (*gradients, *saved)}
            yield _Change("untrained_gradients", replaced, module=name, sites=sites)


def _checkpointing(step: _Step) -> Iterator[_Change]:
    """Of the repeated layers that keep most. Each is run again when backward reaches it."""
    if step.log.backwards > 1:
        return  # only the first micro-batch's calls are known
    layers: dict[str, list[Call]] = defaultdict(list)
    for call in step.calls:
        if (name := step.naming.module_names.get(call.module, "")).endswith(".*"):
            layers[name].append(call)
    kept = {
        name: [(call, step.kept_by(call)) for call in calls]
        for name, calls in layers.items()
        if len(calls) > 1
    }
    name = max(kept, key=lambda n: sum(b.size for _, bs in kept[n] for b in bs), default="")
    replaced = {}
    for call, blocks in kept.get(name, []):
        runs = (n for n in step.log.nodes if call.first_node <= n.number < call.last_node)
        if (first := next(runs, None)) is not None:
            again = first.start[step.device] + 1
            for block in blocks:
                if (step.device, block.address) not in step.evidence.held:
                    first_time = block._replace(died=call.end[step.device])
                    replaced[block] = [first_time, block._replace(born=again)]
    yield _Change("checkpointing", replaced, module=name)


def _chunked_loss(step: _Step) -> Iterator[_Change]:
    """The logits, their fp32 copy, the softmax and their gradients all have one number of items."""
    if step.log.logits is None or step.log.logits[0][0] != step.device:
        return
    if step.log.calls_with_logits > 2:  # more than a policy and its reference: chunks already
        return
    batch, length, width = step.log.logits[1]
    counts = (batch * length * width, batch * (length - 1) * width)  # labels are shifted by one
    sizes = {count * item_bytes for count in counts for item_bytes in (2, 4)}
    replaced = {
        block: [block._replace(size=math.ceil(block.size / LOSS_CHUNKS))]
        for block in step.blocks
        if block.size in sizes
        and (block.born <= step.start or step.phases.at(block.born) in ("forward", "backward"))
        and step.naming.label(block).category not in ("parameters", "gradients", "optimizer_state")
    }
    # A chunk is gone before the next is made, so none stays for backward or after it.
    for block, parts in replaced.items():
        if block.died > step.phases.end_of(max(block.born, step.backward + 1)):
            parts.clear()
    yield _Change("chunked_loss", replaced)


def _fused_optimizer(step: _Step) -> Iterator[_Change]:
    if step.evidence.unfused_optimizer:
        temporaries: dict[Block, list[Block]] = {
            block: []
            for phase, first, last in step.phases.stretches(step.start, step.end)
            if phase.startswith("optimizer")
            for block in step.born_between(first, last)
            if block.died <= last
        }
        yield _Change("fused_optimizer", temporaries, module=step.evidence.unfused_optimizer)


_RULES: tuple[Callable[[_Step], Iterator[_Change]], ...] = (
    _unused_variables,
    _retained_graph,
    _late_zero_grad,
    _untrained_models,
    _checkpointing,
    _chunked_loss,
    _fused_optimizer,
)
