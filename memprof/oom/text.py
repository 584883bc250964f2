"""What an out-of-memory finding says alike for a recording, a log and a snapshot."""

from memprof.common.units import format_size
from memprof.oom.cause import reason
from memprof.oom.context.job import Job
from memprof.oom.context.options import MEASURE_NAMES
from memprof.oom.facts import Advice, OomFacts, Remedy
from memprof.oom.message import OomSizes

_CAUSE_NAMES = {"host_oom": "host RAM", "other_process": "another process"}
_JOBS = {
    "rl": "RL, with a rollout engine on the same GPU",
    "images": "image generation",
    "loading": "loading a model",
    "saving": "saving a model",
}
_ALLOCATIONS = {
    "received_object": "room for an object that another rank sends",
    "kept_predictions": "the predictions kept so far, joined with the next batch's",
    "gathered_state": "a whole state dict, gathered from the ranks' shards",
    "restored_checkpoint": "a checkpoint, restored beside the live state",
    "kv_cache": "a key-value cache",
    "logits": "the logits, or the loss's copy of them: batch x length x vocabulary",
    "attention_mask": "an attention mask, which grows with the square of the length",
    "attention_scores": "attention scores, which grow with the square of the length",
    "decoded_image": "the VAE's activations, at the full resolution",
    "upcast_weights": "fp32 copies of the weights that are not quantized",
    "gathered_outputs": "every GPU's outputs, gathered by DataParallel",
}


def ran_out(figures: OomSizes, device: str | None, when: str, library: str | None) -> str:
    """Such as `cuda:0 ran out of memory in backward, on a request for 2.00 GiB.`"""
    place = "The host" if figures.backend == "cpu" else device or "The GPU"
    inside = f", inside {library}" if library else ""
    return f"{place} ran out of memory{when}{on_request(figures)}{inside}."


def on_request(figures: OomSizes) -> str:
    return (
        "" if figures.requested is None else f", on a request for {format_size(figures.requested)}"
    )


def cause_row(cause: str, evidence: str) -> tuple[str, str]:
    return "cause", f"{_CAUSE_NAMES.get(cause, cause)}. {evidence}"


def evidence_for(facts: OomFacts) -> str:
    """Why the cause is what it is."""
    if facts.is_absurd:
        return "No memory would be enough: the size is garbage, far beyond any tensor's."
    return facts.refusal.reason if facts.refusal else reason(facts.cause, facts.figures)


def job_rows(facts: OomFacts) -> list[tuple[str, str]]:
    job = facts.job
    # Sharded weights include the optimizer's state.
    implied = "sharded_optimizer" if job.has("sharded_weights") else None
    taken = [
        name
        for option, name in MEASURE_NAMES.items()
        if job.has(option) and job.settings[option].is_sure and option != implied
    ]
    rows = [
        ("job", _job_text(job)),
        ("already on", ", ".join(taken)),
        ("allocating", _ALLOCATIONS.get(facts.allocation or "", "")),
    ]
    return [row for row in rows if row[1]]


def _job_text(job: Job) -> str:
    if job.kind is None:
        return ""
    tools = dict.fromkeys(tool.name for tool in (*job.tools[:1], job.engine) if tool)
    return _JOBS.get(job.kind, job.kind) + (f" ({', '.join(tools)})" if tools else "")


def memory_text(figures: OomSizes) -> str:
    named = {
        "in all": figures.capacity,
        "allowed": figures.allowed,
        "allocated": figures.allocated,
        "reserved": figures.reserved,
        "resident": figures.process if figures.backend == "cpu" else None,
        "free": figures.free,
    }
    return ", ".join(f"{format_size(v)} {name}" for name, v in named.items() if v is not None)


def fix_text(advice: Advice, with_batch_verdict: bool = False) -> str:
    """`with_batch_verdict` is for a finding that has no row of its own for that."""
    warns = with_batch_verdict and advice.smaller_batch == "cannot help"
    choice, others = advice.remedies[0].text, advice.remedies[1:]
    sentences = (
        advice.first,
        warns and f"A smaller batch {smaller_batch_text(advice)}",
        f"{choice[0].upper()}{choice[1:]}.",
        others and f"If that is not enough, {_alternatives(others)}.",
        advice.otherwise and f"If batch size 1 fails too, {_alternatives(advice.otherwise)}.",
        advice.remark,
    )
    return " ".join(sentence for sentence in sentences if isinstance(sentence, str))


def smaller_batch_text(advice: Advice) -> str | None:
    if advice.smaller_batch is None:
        return None
    joint = ", " if advice.smaller_batch == "can help" else ": "
    return f"{joint.join(filter(None, (advice.smaller_batch, advice.because)))}."


def _alternatives(remedies: tuple[Remedy, ...]) -> str:
    *earlier, last = (remedy.text for remedy in remedies)
    joint = "; " if any("," in text for text in (*earlier, last)) else ", "
    return f"{joint.join(earlier)}{joint}or {last}" if earlier else last
