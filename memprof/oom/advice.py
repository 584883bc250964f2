"""What to change after a failed allocation: one rule for recordings, logs and snapshots.

The result is fields. `memprof.oom.text` turns them into sentences.
"""

from dataclasses import replace
from typing import get_args

from memprof.common.units import format_size
from memprof.oom.cause import is_capped, is_spilled
from memprof.oom.context.job import Job
from memprof.oom.context.options import Measure, Option
from memprof.oom.cures.checkpoints import ON_THE_CPU, for_loading, for_saving
from memprof.oom.cures.engines import for_rollouts, for_serving
from memprof.oom.cures.host import for_host
from memprof.oom.cures.inference import for_evaluation, for_images
from memprof.oom.cures.training import for_attention, for_training, for_unknown_job
from memprof.oom.facts import Advice, OomFacts, Remedy

__all__ = ["OomFacts", "advise", "expandable_segments_setting"]

MOST_REMEDIES = 5
_MEASURES = frozenset(get_args(Measure))
# An amount that is this low cannot be lowered.
_LOWEST: dict[Option, int] = {
    "batch": 1,
    "eval_batch": 1,
    "log_prob_batch": 1,
    "critic_batch": 1,
    "engine_sequences": 1,
    "map_workers": 1,
    "workers": 0,
}
_LAST_RESORT = Remedy("use a device with more memory")
_FIND_NEIGHBOUR = Remedy(
    "find the other process with nvidia-smi (or your vendor's tool) and stop it"
)
_OWN_DEVICE = Remedy(
    "call `torch.cuda.set_device(local_rank)` before any other GPU call, since the ranks share one"
    " GPU now"
)
_SPILL = (
    "More is allocated than the card has: under Windows and WSL the driver spills into shared "
    "system RAM, which is slow and has now run out too."
)


def advise(facts: OomFacts) -> Advice:
    """Nothing is advised that the job is known to do already."""
    advice, job = _by_cause(facts), facts.job
    remedies = _left(advice.remedies, job)[:MOST_REMEDIES] or [_LAST_RESORT]
    otherwise = [r for r in _left(advice.otherwise, job) if r not in remedies]
    return replace(
        advice,
        remedies=tuple(_spelled(remedy, job) for remedy in remedies),
        otherwise=tuple(_spelled(remedy, job) for remedy in otherwise),
        evidence=_evidence(advice, remedies[0], facts),
    )


def expandable_segments_setting(backend: str = "cuda", is_rocm: bool = False) -> str:
    """CUDA's old name wins over the new one, so it is the safe one to set."""
    prefix = "HIP_" if is_rocm else "CUDA_" if backend == "cuda" else ""
    return f"PYTORCH_{prefix}ALLOC_CONF=expandable_segments:True"


def _left(remedies: tuple[Remedy, ...], job: Job) -> list[Remedy]:
    def is_open(remedy: Remedy) -> bool:
        option = remedy.option
        if remedy.needs and not job.has(remedy.needs):
            return False
        if option is None:
            return True
        if remedy.if_spelled and not job.spelling(option):
            return False
        if option in _MEASURES:
            return not job.has(option)
        return option not in job.settings or job.settings[option].value > _LOWEST.get(option, -1)

    return [remedy for remedy in dict.fromkeys(remedies) if is_open(remedy)]


def _spelled(remedy: Remedy, job: Job) -> Remedy:
    """With the setting as its user would type it: at `{}` in the text, or else at the end."""
    option, parts = remedy.option, []
    if option is not None:
        setting = None if option in _MEASURES else job.settings.get(option)
        if name := (setting and setting.key) or job.spelling(option):
            parts.append(f"`{name}`")
        if setting and setting.is_sure:
            parts.append(f"now {setting.value:.10g}")
    before, _, after = remedy.text.partition("{}")
    how = f" ({', '.join(parts)})" if parts else ""
    return remedy._replace(text=f"{before}{how}{after}")


def _evidence(advice: Advice, choice: Remedy, facts: OomFacts) -> tuple[str, ...]:
    """What shows the job and the tensor, and the settings that ruled out or shaped a choice."""
    job = facts.job
    ahead = advice.remedies
    ahead = ahead[: ahead.index(choice) + 1] if choice in ahead else ahead
    options = [option for remedy in ahead for option in (remedy.option, remedy.needs) if option]
    if advice.because == "it is already 1" or facts.phase == "eval":
        options.insert(0, "eval_batch" if facts.phase == "eval" else "batch")
    stages = [quote for name, quote in job.signs.items() if name.startswith("engine_")]
    quotes: tuple[str | None, ...] = (
        *advice.evidence,
        job.signs.get(facts.allocation or ""),
        stages[0] if stages else job.quote,
        *(job.settings[option].quote for option in options if option in job.settings),
    )
    found = list(dict.fromkeys(filter(None, quotes)))
    return tuple(quote for quote in found if sum(quote in other for other in found) == 1)


def _by_cause(facts: OomFacts) -> Advice:
    job = facts.job
    if facts.is_absurd:
        return _for_garbage(facts)
    if facts.cause == "host_oom" and not facts.trains_on_host:
        return for_host(facts)
    if job.kind == "serving":
        return for_serving(facts)
    advice = _for_a_full_device(facts)
    if job.kind == "rl":
        # Expandable segments are no cure here: an engine that sleeps refuses to start with them.
        return for_rollouts(facts, advice)
    if facts.cause == "fragmentation" and _is_nearly_full(facts):
        own = _left(advice.remedies, job)
        return replace(advice, remedies=(*own[:1], _expandable_segments(facts), *own[1:]))
    if facts.cause in ("fragmentation", "other_process"):
        if facts.cause == "fragmentation":
            advice = _for_fragmentation(facts, advice)
        else:
            advice = _for_a_neighbour(facts)
        fit = "these tensors fit on the device"
        return replace(advice, smaller_batch="is not needed", because=fit)
    if facts.cause == "unknown":
        return _without_figures(facts, advice)
    if is_spilled(facts.figures):
        return replace(advice, first=_SPILL)
    return _under_a_cap(facts, advice)


def _for_a_full_device(facts: OomFacts) -> Advice:
    job, phase, size, limit = facts.job, facts.phase, facts.batch_size, facts.figures.limit
    if job.kind == "images":
        return for_images(facts)
    if phase == "setup" or facts.allocation == "restored_checkpoint":
        return for_loading(facts)
    if phase == "save":
        return for_saving(facts)
    if phase == "log":
        return Advice(
            (
                Remedy("log Python numbers (.item()) instead of tensors"),
                Remedy("compute metrics under torch.no_grad()"),
            )
        )
    in_pass = phase in ("forward", "backward", "eval", "generate") and not facts.keeps_outputs
    if in_pass and size and limit and (facts.figures.requested or 0) > size * limit:
        chunks = Remedy("compute that tensor in chunks")
        return Advice(
            (*for_attention(facts), Remedy("shorten the inputs"), chunks),
            "is unlikely to help",
            "one example's share of the request would not fit",
            first="Check the sizes on the failing line: a wrong one, or a broadcast such as "
            "[n, 1] against [n], makes such a tensor. They may also be right.",
        )
    if phase in ("eval", "generate") or job.shows("generation"):
        return for_evaluation(facts)
    if job.trains or phase in ("backward", "optimizer_init", "optimizer_step"):
        return for_training(facts)
    return for_unknown_job(facts)


def _for_garbage(facts: OomFacts) -> Advice:
    in_step = Remedy(
        "make all ranks call the same collectives in the same order: look for a save, a log or an "
        "evaluation that only some ranks run, and for ranks with fewer batches"
    )
    if facts.job.allocation == "received_object":
        debug = Remedy("set `TORCH_DISTRIBUTED_DEBUG=DETAIL` to have the mismatch named")
        first = "The ranks are out of step, so this one read another collective's data as a size."
        return Advice((in_step, debug), first=first)
    check = Remedy("check the sizes on the failing line for one that is negative or uninitialised")
    remark = "If a size comes from a collective, the ranks are probably out of step."
    return Advice((check,), remark=remark)


def _for_a_neighbour(facts: OomFacts) -> Advice:
    others = (_FIND_NEIGHBOUR, Remedy("choose a free device"))
    if facts.allocation == "restored_checkpoint":
        return Advice((ON_THE_CPU, *others))
    if facts.is_on_wrong_device:
        return Advice((_OWN_DEVICE, ON_THE_CPU, _FIND_NEIGHBOUR))
    remark = (
        "If it is a rank of this job, set each rank's device before any other GPU call, and "
        'load checkpoints with map_location="cpu".'
    )
    return Advice(others, remark=None if facts.job.kind == "images" else remark)


def _is_nearly_full(facts: OomFacts) -> bool:
    """With so little stranded, the rest of the step is likely to fail even if this request fits."""
    figures = facts.figures
    is_little = (figures.unused or 0) < (figures.reserved or 0) / 10
    return is_little and facts.job.kind is not None and not facts.library


def _expandable_segments(facts: OomFacts) -> Remedy:
    setting = expandable_segments_setting(facts.figures.backend, facts.is_rocm)
    return Remedy(f"set {setting} before the program starts", "expandable_segments")


def _for_fragmentation(facts: OomFacts, if_full: Advice) -> Advice:
    if facts.library:
        text = f"call torch.cuda.empty_cache() first: {facts.library} cannot use PyTorch's cache"
        return Advice((Remedy(text),))
    remedies = [_expandable_segments(facts)]
    if facts.job.kind in ("training", "evaluation", None):
        remedies.append(Remedy("pad batches to a few fixed shapes"))
    if facts.job.kind is not None:
        remedies += _left(if_full.remedies, facts.job)[:2]
    return Advice(tuple(remedies))


def _without_figures(facts: OomFacts, if_full: Advice) -> Advice:
    check = Remedy("check with nvidia-smi that no other process uses the device")
    remedies = _left(if_full.remedies, facts.job)
    # The driver and its libraries ask for little, so they fail on a card that is taken already.
    if facts.library and facts.allocation is None and facts.phase in ("setup", None):
        remedies = [*(_OWN_DEVICE,) * facts.is_on_wrong_device, check, *remedies]
    else:
        remedies = [*remedies[: MOST_REMEDIES - 2], check]
    if facts.library == "the driver" and facts.is_on_windows:
        remedies.insert(1, Remedy("enlarge the Windows paging file, which backs GPU memory too"))
    undecided = "whether this process or another fills the device"
    return replace(if_full, remedies=tuple(remedies), undecided=undecided)


def _under_a_cap(facts: OomFacts, if_full: Advice) -> Advice:
    figures = facts.figures
    # An evaluation batch that was measured is the more exact thing to change.
    if not is_capped(figures) or (facts.phase == "eval" and facts.batch_size):
        return if_full
    if figures.free is not None and figures.free < (figures.requested or 0):
        return if_full
    cap = Remedy(
        f"raise the cap of `set_per_process_memory_fraction`, which allows this process only "
        f"{format_size(figures.allowed)} of the {format_size(figures.capacity)}"
    )
    remedies = (cap, *_left(if_full.remedies, facts.job))
    return replace(if_full, remedies=remedies, undecided=None)
