"""Memory that the program could give up at no cost."""

from collections.abc import Iterator

from memprof.capture.peak.what_ifs.step import Change, Replaced, Step
from memprof.sources.source import ALIVE


def unused_variables(step: Step) -> Iterator[Change]:
    for names, places in step.evidence.unused.items():
        blocks = step.at(places)
        old: Replaced = {block: [] for block in blocks if step.is_resident(block)}
        new = {block: step.backward for block in blocks if block.born > step.start}
        if sum(block.size for block in old) > sum(block.size for block in new):
            yield Change("unused_variable", old, names)
        else:
            yield Change("kept_outputs", step.freed_earlier(new), names)


def pinned_bases(step: Step) -> Iterator[Change]:
    """Large tensors that live on only for a small slice of them."""
    for holder, slices in step.evidence.slices.items():
        sizes = {b: size for place, size in slices.items() if (b := step.block_at(place))}
        old = {b: [b._replace(size=size)] for b, size in sizes.items() if step.is_resident(b)}
        new = {b: step.made_until(b) for b in sizes if b.born > step.start}
        if not (old and new):  # with both it grows, which is a leak
            yield Change("pinned_base", old or step.freed_earlier(new), holder)


def retained_graph(step: Step) -> Iterator[Change]:
    log = step.log
    if log.retains_graph and not log.reuses_graph and step.evidence.has_one_optimizer:
        deaths = {
            block: end
            for number, (_, end) in step.runs.items()
            for block in step.at([saved.place for saved in log.graph[number].saved])
            if block.born > step.start and not step.is_held(block)
        }
        yield Change("retain_graph", step.freed_earlier(deaths), sites=step.evidence.sites)


def late_zero_grad(step: Step) -> Iterator[Change]:
    """The last step's gradients, dropped only after this step's forward had begun."""
    if not step.evidence.has_one_optimizer:
        return
    stale = [b for b in step.blocks if b.born <= step.start < b.died <= step.backward]
    gradients = [block for block in stale if step.naming.label(block).category == "gradients"]
    yield Change("late_zero_grad", {b: [] for b in gradients}, sites=step.evidence.sites)


def zeroed_gradients(step: Step) -> Iterator[Change]:
    """Gradients that are never freed. If they were, each would come only with its node."""
    if not step.evidence.has_one_optimizer or step.log.backwards > 1:
        return
    replaced = {
        block: [block._replace(born=arrival[step.device] + 1, died=ALIVE)]
        for place, arrival in step.log.added_to_gradients.items()
        if place in step.evidence.trained_gradients
        and (block := step.block_at(place))
        and step.is_resident(block)
    }
    yield Change("zeroed_gradients", replaced, sites=step.evidence.sites)


def untrained_models(step: Step) -> Iterator[Change]:
    """Gradients that no optimizer applies and nothing clears, and the graph that leads to them."""
    for name, places in step.evidence.untrained_gradients.items():
        gradients = [block for block in step.at(places) if step.is_resident(block)]
        calls = [c for c in step.calls if step.evidence.untrained_calls.get(c.module) == name]
        saved = [b for call in calls if not step.passes_gradients(call) for b in step.kept_by(call)]
        if gradients:
            sites = step.sites_of(saved) or step.evidence.sites
            replaced = step.in_every_micro_batch({b: [] for b in (*gradients, *saved)})
            yield Change("untrained_gradients", replaced, module=name, sites=sites)
