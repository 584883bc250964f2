"""The host's RAM ran out."""

from memprof.oom.cures.training import LORA
from memprof.oom.facts import Advice, BatchVerdict, HostLimit, OomFacts, Remedy

_MORE_RAM: dict[HostLimit | None, Remedy] = {
    None: Remedy("give the job more RAM"),
    "slurm": Remedy("ask Slurm for more RAM (`--mem`)"),
    "kubernetes": Remedy("give the container more RAM (`resources.limits.memory`)"),
    "ray": Remedy("give the node more RAM, or run fewer Ray workers on it"),
    "windows": Remedy("enlarge the Windows paging file, or let the system manage its size"),
}
_FEWER_WORKERS = Remedy("use fewer DataLoader workers", "workers")
_NO_OFFLOAD = Remedy("turn offload off if the GPUs have room", needs="offload")
_HALVE = Remedy("load the model in 16 bits", "16bit_weights")
_WHY_NO_BATCH_HELPS: dict[str | None, str] = {
    "setup": "no batch has run yet",
    "optimizer_init": "optimizer state depends only on the trainable parameters",
    "optimizer_step": "activations are freed before the update",
    "save": "no batch is in memory while saving",
}
_UNITLESS_SLIP = 1000  # nobody asks for less than a gigabyte on purpose


def for_host(facts: OomFacts) -> Advice:
    job, more = facts.job, _MORE_RAM[facts.host_limit]
    if (asked := job.amount("slurm_megabytes")) and asked < _UNITLESS_SLIP:
        setting = job.settings["slurm_megabytes"]
        flag = "--mem" + setting.quote.partition("--mem")[2].replace("=", " ").partition(" ")[0]
        text = f"write `{flag}={asked:.0f}G`: without a unit, Slurm gives {asked:.0f} MB of RAM"
        return Advice((Remedy(text),), evidence=(setting.quote,))
    if facts.host_limit == "windows":
        remark = "Windows sets memory aside for each process that imports torch, used or not."
        return Advice((more, *(_FEWER_WORKERS,) * (job.kind != "images")), remark=remark)
    first, remedies = _by_activity(facts)
    undecided = None
    if not remedies:
        undecided = "whether host memory grows, or is too small from the start"
        batches = Remedy("use smaller batches", "batch")
        leak = Remedy("look for data that piles up in host RAM")
        remedies = (_FEWER_WORKERS, leak, batches)
        if not job.shows("data_loading"):  # nothing points at the workers
            remedies = (more, *remedies)
    because = _WHY_NO_BATCH_HELPS.get(facts.phase)
    verdict: BatchVerdict | None = "cannot help" if because else None
    return Advice((*remedies, more), verdict, because, first, undecided=undecided)


def _by_activity(facts: OomFacts) -> tuple[str | None, tuple[Remedy, ...]]:
    """What fills the host, and what to do about it."""
    job, phase = facts.job, facts.phase
    if job.shows("dataset_map"):
        return None, (
            Remedy("prepare the dataset in fewer processes", "map_workers"),
            Remedy("stream the dataset", "streaming"),
        )
    if job.shows("data_loading"):
        return None, ()
    if job.kind == "serving":
        return None, (Remedy("lower the engine's swap space and CPU offload"),)
    if job.kind == "images":
        return None, (_HALVE, Remedy("use smaller or quantized models"), Remedy("add swap space"))
    if phase == "setup":
        if not job.trains and job.signs and (job.amount("world_size") or 1) == 1:
            return None, (_HALVE, Remedy('load it straight onto the GPU (`device_map="auto"`)'))
        text = "load it on one rank only, or straight into shards"
        if not job.spelling("lean_loading"):
            text += " (FSDP's cpu_ram_efficient_loading, ZeRO-3's zero.Init)"
        first = "Each rank loads its own copy of the model into host RAM."
        return first, (_HALVE, Remedy(text, "lean_loading"), _NO_OFFLOAD)
    if phase == "save":
        text = "save sharded checkpoints instead of gathering the whole model in host RAM"
        return None, (Remedy(text, "sharded_save"),)
    if phase == "eval":
        text = "reduce predictions before they pile up in host RAM"
        return None, (
            Remedy(f"{text} (preprocess_logits_for_metrics in Trainer)", "reduced_logits"),
            Remedy("lower the evaluation batch size", "eval_batch"),
        )
    if job.has("offload") or job.has("weight_offload"):
        first = "With offload, host RAM holds what the GPUs do not."
        off = _NO_OFFLOAD._replace(needs=None)
        return first, (off, _MORE_RAM[facts.host_limit], Remedy("spread it over more nodes"), LORA)
    if phase == "optimizer_init":
        return "Each rank builds fp32 copies of the parameters in host RAM.", (
            Remedy("use ZeRO-3 or FSDP in 16 bits without offload", "sharded_weights"),
            Remedy("run fewer ranks on each node"),
            LORA,
        )
    return None, ()
