"""A full device while a model is being loaded, restored or saved."""

from memprof.oom.cures.training import MORE_GPUS, SHARD
from memprof.oom.facts import Advice, OomFacts, Remedy

ON_THE_CPU = Remedy(
    'load the checkpoint with `map_location="cpu"`, and delete it once it is restored'
)
_HALVE = Remedy("load the weights in 16 bits", "16bit_weights")
_QUANTIZE = Remedy("quantize the weights", "quantized")


def for_loading(facts: OomFacts) -> Advice:
    job = facts.job
    remedies: tuple[Remedy, ...]
    if facts.refusal is not None:
        remedies = (
            Remedy("use more GPUs, or a smaller model"),
            Remedy("leave the rest on the CPU (`llm_int8_enable_fp32_cpu_offload=True`)"),
        )
    elif facts.allocation == "restored_checkpoint":
        remedies = (ON_THE_CPU, Remedy("restore it before the model moves to the GPU"))
    elif facts.allocation == "upcast_weights":
        text = "skip `prepare_model_for_kbit_training`, which copies unquantized weights to fp32"
        remedies = (Remedy(text), MORE_GPUS)
    elif job.has("sharded_weights"):
        text = "load the weights straight into their shards, not whole on each GPU"
        offload = Remedy("offload the weights", "weight_offload")
        remedies = (Remedy(text, "lean_loading"), _HALVE, MORE_GPUS, offload)
    elif job.trains:
        # ZeRO-1 and ZeRO-2 have cast the weights already, but keep them whole on each GPU.
        shard_first = (SHARD,) * job.has("sharded_optimizer")
        remedies = (*shard_first, _HALVE, SHARD, _QUANTIZE)
    else:
        spread = Remedy(
            'spread the layers over the GPUs and the CPU (`device_map="auto"`)', "device_map"
        )
        remedies = (_HALVE, _QUANTIZE, *(spread,) * job.shows("loading_weights", "language_model"))
        remedies += (Remedy('load checkpoints with map_location="cpu"'),) * (not job.signs)
    return Advice(remedies, "cannot help", "no batch has run yet")


def for_saving(facts: OomFacts) -> Advice:
    job = facts.job
    sharded = Remedy("save sharded checkpoints", "sharded_save")
    gather = "gather the full state dict on the CPU of rank 0 only"
    remedies: tuple[Remedy, ...] = (sharded, Remedy(gather))
    if facts.allocation == "gathered_state" and not job.uses("DeepSpeed"):
        call = "FullStateDictConfig(offload_to_cpu=True, rank0_only=True)"
        if "checkpoint/state_dict.py" in job.signs["gathered_state"]:
            call = "StateDictOptions(full_state_dict=True, cpu_offload=True)"
        remedies = (Remedy(f"{gather} (`{call}`)"), sharded)
    elif facts.allocation is None and job.signs and not job.has("sharded_optimizer"):
        remedies = (Remedy("move the state dict to the CPU before copying or saving it"),)
    remark = None
    if "failed to clone" in job.signs.get("gathered_state", "").lower():
        remark = "Do not trust the file that was saved: FSDP went on without that tensor's copy."
    return Advice(remedies, "cannot help", "no batch is in memory while saving", remark=remark)
