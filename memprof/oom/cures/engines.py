"""A full device under vLLM or SGLang: as a server, or as the rollout engine beside a trainer.

An engine takes a fixed share of the device, and fills what the weights leave of it with key-value
cache. So a failure inside that share wants it raised, and one outside wants it lowered.
"""

import math
from dataclasses import replace

from memprof.oom.facts import Advice, OomFacts, Remedy
from memprof.oom.refusals import Refusal

_LOWER_SHARE = Remedy("lower the engine's share of the GPU", "engine_share")
_RAISE_SHARE = Remedy("raise the engine's share of the GPU", "engine_share")
_SHORTER = Remedy("lower the context length", "engine_length")
_FEWER_SEQUENCES = Remedy("run fewer requests at once", "engine_sequences")
_FEWER_TOKENS = Remedy("prefill fewer tokens at once", "engine_tokens", if_spelled=True)
_FEWER_IMAGES = Remedy("allow fewer or smaller images in a prompt", "engine_media")
_SPLIT = Remedy("split the engine's model over more GPUs", "engine_parallel")
_EAGER = Remedy("turn CUDA graphs off", "eager", if_spelled=True)
_8BIT_CACHE = Remedy("keep the cache in 8 bits", "8bit_cache", if_spelled=True)
_QUANTIZE = Remedy("serve a quantized model", "quantized")
_STOP_OTHERS = Remedy("find what else holds the GPU with nvidia-smi, and stop it")
_SLEEP = Remedy("let the engine sleep while the model trains", "engine_sleep")
_APART = Remedy("give the engine GPUs of its own", "engine_server", if_spelled=True)
_TRAINER_OFF = (
    Remedy("offload the trainer's weights during rollouts", "weight_offload", if_spelled=True),
    Remedy("offload the optimizer's state", "offload"),
)
_HIGHEST_SHARE = 0.95  # the rest is for the CUDA context and graphs
_LOW_SHARE = 0.4  # below this, the weights leave a rollout engine little cache to give up


def for_serving(facts: OomFacts) -> Advice:
    job = facts.job
    if facts.refusal is not None:
        return Advice(_for_refusal(facts, facts.refusal))
    if facts.cause == "other_process":
        return Advice((_STOP_OTHERS, _LOWER_SHARE))
    if job.shows("engine_wake"):
        return Advice((Remedy("free what took the GPU while the engine slept"), _LOWER_SHARE))
    if job.shows("loading_weights") and job.is_in_engine and facts.allocation != "kv_cache":
        offload = Remedy("keep some weights in host RAM", "weight_offload", if_spelled=True)
        first = "The weights alone do not fit, so no setting of the cache can help."
        serves = job.kind == "serving"
        return Advice((_SPLIT, *(_QUANTIZE, offload) * serves), first=first if serves else None)
    images = (_FEWER_IMAGES,) * job.shows("vision")
    if job.shows("engine_profile"):  # a trial batch of the largest size, before there is a cache
        smaller: tuple[Remedy, ...] = (_SHORTER, _FEWER_TOKENS, _FEWER_SEQUENCES)
        if job.shows("engine_sampler") or facts.job.allocation == "logits":
            smaller = (_FEWER_SEQUENCES, _SHORTER, _FEWER_TOKENS)
        return Advice((*images, *smaller, _SPLIT))
    if job.shows("engine_sampler"):
        is_greedy = (job.amount("engine_share") or 0) > 0.9
        return Advice((*(_LOWER_SHARE,) * is_greedy, _FEWER_SEQUENCES, _LOWER_SHARE))
    if job.shows("engine_graphs"):
        return Advice((_LOWER_SHARE, _EAGER, _FEWER_SEQUENCES))
    if facts.allocation == "kv_cache":
        return Advice((_LOWER_SHARE, _SHORTER))
    return Advice((_LOWER_SHARE, *images, _FEWER_TOKENS, _FEWER_SEQUENCES))


def for_rollouts(facts: OomFacts, trainers_own: Advice) -> Advice:
    """`trainers_own` is the advice for the same failure, had there been no engine."""
    job = facts.job
    is_occupied = facts.refusal is not None and facts.refusal.kind == "occupied"
    if job.shows("engine_wake", "engine_sync") or is_occupied:
        lower = _fitting_share(facts.refusal) if facts.refusal else _LOWER_SHARE
        is_low = (job.amount("engine_share") or 1) <= _LOW_SHARE
        remedies: tuple[Remedy, ...]
        remedies = (*_TRAINER_OFF, lower) if is_low else (lower, *_TRAINER_OFF)
        first = "The engine needs its share while the trainer still holds the GPU."
        return Advice((*remedies, _SPLIT, _APART), first=first)
    if facts.refusal is not None or job.is_in_engine:
        own = for_serving(replace(facts, cause="capacity"))
        return replace(own, remedies=(*own.remedies, *_TRAINER_OFF))
    if not job.has("engine_sleep") or facts.cause == "other_process":
        first = "The rollout engine keeps its share of the GPU while the model trains."
        # No share that the engine could give up makes room for a tensor of this size.
        is_huge = (facts.figures.requested or 0) > (facts.figures.limit or math.inf) / 4
        ours, theirs = (_SLEEP, _LOWER_SHARE), trainers_own.remedies
        remedies = (*theirs[:2], *ours) if is_huge else (*ours, *theirs[:2])
        return Advice((*remedies, _APART), first=first)
    return trainers_own


def _for_refusal(facts: OomFacts, refusal: Refusal) -> tuple[Remedy, ...]:
    share = facts.job.amount("engine_share")
    more = (_RAISE_SHARE,) * (share is None or share < _HIGHEST_SHARE)
    if refusal.kind == "occupied":
        lower = _fitting_share(refusal)
        is_mostly_free = (refusal.free or 0) > (refusal.total or 0) / 2
        return (lower, _STOP_OTHERS) if is_mostly_free else (_STOP_OTHERS, lower)
    if refusal.kind == "full_cache":
        return _FEWER_SEQUENCES, _FEWER_TOKENS, *more, _8BIT_CACHE
    if refusal.kind == "short_cache":
        most = f" to {refusal.tokens} or less" if refusal.tokens else ""
        shorter = _SHORTER._replace(text=f"lower the context length{{}}{most}")
        return shorter, *more, _8BIT_CACHE, _SPLIT
    less = (_SHORTER, _FEWER_SEQUENCES, _SPLIT)
    return (*less, *more) if (share or 0) >= 0.9 else (*more, *less)


def _fitting_share(refusal: Refusal) -> Remedy:
    if not refusal.free or not refusal.total:
        return _LOWER_SHARE
    share = math.floor(100 * refusal.free / refusal.total) / 100
    text = f"{_LOWER_SHARE.text}{{}} to {share:g} or less"
    return _LOWER_SHARE._replace(text=text) if share else _LOWER_SHARE
