"""Replays a traced step with one thing changed, to see how far each phase's peak would fall."""

from collections.abc import Callable, Iterator

from memprof.capture.peak.naming import Naming
from memprof.capture.peak.what_ifs import attention, autocast, trade_offs, waste
from memprof.capture.peak.what_ifs.evidence import Evidence
from memprof.capture.peak.what_ifs.step import Change, Step
from memprof.recording.schema import WhatIf

LEAST_SHARE = 0.02  # of the peak
_RULES: tuple[Callable[[Step], Iterator[Change]], ...] = (
    waste.unused_variables,
    waste.pinned_bases,
    waste.retained_graph,
    waste.late_zero_grad,
    waste.zeroed_gradients,
    waste.untrained_models,
    trade_offs.checkpointing,
    trade_offs.chunked_loss,
    trade_offs.fused_optimizer,
    trade_offs.eight_bit_optimizer,
    attention.scores,
    attention.masks,
    autocast.mixed_precision,
)


def what_ifs(naming: Naming, evidence: Evidence) -> Iterator[WhatIf]:
    if naming.log is None or naming.device not in evidence.moments:
        return
    step = Step(naming, naming.log, evidence)
    before = step.peaks({})
    for change in (change for rule in _RULES for change in rule(step)):
        blocks = list(change.replaced)
        if sum(block.size for block in blocks) < LEAST_SHARE * max(before.values()):
            continue
        after, between_steps = step.peaks(change.replaced), _fall_between_steps(step, change)
        yield WhatIf(
            change.cause,
            {phase: before[phase] - after[phase] for phase in before},
            between_steps or change.size or step.most_at_once(blocks),
            between_steps > 0,
            step.sites_of(blocks) if change.sites is None else change.sites,
            change.holder,
            change.module,
        )


def _fall_between_steps(step: Step, change: Change) -> int:
    before = filter(step.is_resident, change.replaced)
    after = (part for parts in change.replaced.values() for part in parts if step.is_resident(part))
    return max(sum(block.size for block in before) - sum(block.size for block in after), 0)
