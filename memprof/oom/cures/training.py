"""A full device in a training step."""

from dataclasses import replace

from memprof.common.units import format_size
from memprof.oom.facts import Advice, BatchVerdict, OomFacts, Remedy

MORE_GPUS = Remedy("use more GPUs", needs="sharded_optimizer")
SHARD = Remedy("use FSDP or ZeRO-3 to shard the model", "sharded_weights")
LORA = Remedy("train fewer parameters with LoRA", "lora")
SHORTEN = Remedy("shorten the inputs' length", "length")
FEWER_PIXELS = Remedy("lower the images' resolution", "pixels")
_QUANTIZE = Remedy("quantize the frozen weights", "quantized", needs="lora")
_8BIT = Remedy("use an 8-bit optimizer", "8bit_optimizer")
_OFFLOAD = Remedy("offload the optimizer's state", "offload")
_OFFLOAD_WEIGHTS = Remedy("offload the weights", "weight_offload", needs="sharded_weights")
_CHECKPOINT = Remedy("turn on activation checkpointing", "checkpointing")
_OFFLOAD_ACTIVATIONS = Remedy("offload activations", "activation_offload", "checkpointing", True)
_SPLIT_SEQUENCES = Remedy("split each sequence over more GPUs", "sequence_parallel", None, True)
_HALVE = Remedy("compute in 16 bits", "16bit_compute")
_FUSE_LOSS = Remedy(
    "compute the loss in chunks or with a fused kernel, so that the logits are never whole",
    "fused_loss",
)
_FUSE_UPDATE = Remedy(
    "pass fused=True (or foreach=False) to the optimizer to avoid the update's temporary copies",
    "fused_optimizer",
)
_FREE_CHECKPOINT = Remedy(
    'load the checkpoint with `map_location="cpu"`, and delete it before training', needs="resumed"
)
_MANY_STEPS = 50
_WHY_NO_BATCH_HELPS: dict[str | None, str] = {
    "optimizer_init": "optimizer state depends only on the trainable parameters",
    "optimizer_step": "activations are freed before the update",
}


def for_training(facts: OomFacts) -> Advice:
    job, phase = facts.job, facts.phase
    if phase in _WHY_NO_BATCH_HELPS:
        fuse = (_FUSE_UPDATE,) * (phase == "optimizer_step")
        return Advice((*fuse, *_less_state(facts)), "cannot help", _WHY_NO_BATCH_HELPS[phase])
    if facts.state_cannot_fit:
        state = format_size(facts.state_bytes)
        because = f"weights, gradients and optimizer state alone need {state}"
        return Advice(_less_state(facts), "cannot help", because, evidence=_count_quote(facts))
    batch, specific = _smaller_batch(facts), _for_the_tensor(facts)
    shrink = smaller_inputs(facts)
    # Checkpointing frees a layer's activations, but not one large tensor that is needed whole.
    checkpoint = (_CHECKPOINT,) * (facts.allocation != "logits" and not job.shows("log_probs"))
    halve = (_HALVE,) * (not job.uses("DeepSpeed"))  # its own configuration says, seldom the log
    lighter = (*checkpoint, *shrink, *halve, _SPLIT_SEQUENCES, _OFFLOAD_ACTIVATIONS)
    size = facts.batch_size or job.amount(batch.option or "batch")
    if size == 1:
        more_room = _less_state(facts) if job.has("checkpointing") else ()
        advice = Advice((*specific, *lighter, *more_room), "cannot help", "it is already 1")
    elif phase in ("forward", "backward"):
        otherwise = _less_model(facts) if phase == "backward" else ()
        advice = Advice((*specific, batch, *checkpoint, *shrink), "can help", otherwise=otherwise)
    else:
        advice = Advice((*specific, batch, *checkpoint, *shrink), otherwise=_less_model(facts))
    if job.has("resumed") and facts.steps_before == 0 and not job.tools:
        # A trainer frees its checkpoint; a loop of the user's often keeps it on the GPU.
        return replace(advice, remedies=(_FREE_CHECKPOINT, *advice.remedies))
    if (facts.steps_before or 0) >= _MANY_STEPS:
        remark = "Many steps fitted before this one: it had a larger batch, or memory is leaking."
        advice = replace(advice, remark=remark)
    if specific or facts.state_bytes:
        return advice
    return replace(advice, undecided="whether activations, weights or a leak fill the device")


def for_unknown_job(facts: OomFacts) -> Advice:
    """Only what suits any job, or says which job it is for."""
    remedies = (
        *for_attention(facts),
        Remedy("lower the batch size", "batch"),
        *smaller_inputs(facts),
        Remedy("run under `torch.no_grad()` if the job only predicts"),
    )
    verdict: BatchVerdict | None = "can help" if facts.phase == "forward" else None
    return Advice(remedies, verdict, undecided="what kind of job this is, or what fills the device")


def smaller_inputs(facts: OomFacts) -> tuple[Remedy, ...]:
    job = facts.job
    if job.shows("vision") or job.has("pixels"):
        return (FEWER_PIXELS, SHORTEN) if job.has("length") else (FEWER_PIXELS,)
    if job.has("completion_length"):
        return (Remedy("shorten the completions' length", "completion_length"),)
    if job.shows("language_model") or job.has("length") or job.spelling("length"):
        return (SHORTEN,)
    return (Remedy("make the inputs smaller, in length or in resolution"),)


def for_attention(facts: OomFacts) -> tuple[Remedy, ...]:
    if facts.allocation == "attention_scores":
        text = "use scaled_dot_product_attention or flash attention, which never store the scores"
        return (Remedy(text, "efficient_attention"),)
    if facts.allocation == "attention_mask":
        text = "use flash attention, which needs no mask of length x length"
        return Remedy(text, "flash_attention"), *smaller_inputs(facts)
    # The fused kernels allocate only their output, so a request this large is the fallback's.
    is_huge = (facts.figures.requested or 0) > (facts.figures.limit or 2**62) / 10
    if facts.allocation == "attention_kernel" and is_huge:
        text = "use flash attention in 16 bits, since SDPA fell back to storing the scores"
        return Remedy(text, "flash_attention"), *smaller_inputs(facts)
    return ()


def _for_the_tensor(facts: OomFacts) -> tuple[Remedy, ...]:
    if facts.allocation == "logits":
        return (_FUSE_LOSS,)
    if facts.allocation == "gathered_outputs":
        return (Remedy("launch with torchrun, since DataParallel gathers all outputs on one GPU"),)
    return for_attention(facts) or (FEWER_PIXELS,) * facts.job.shows("vision")


def _smaller_batch(facts: OomFacts) -> Remedy:
    job = facts.job
    is_scoring = job.shows("log_probs") and job.spelling("log_prob_batch")
    if job.has("token_batches"):
        text = "lower the tokens in a micro-batch"
        return Remedy(text, "log_prob_token_budget" if is_scoring else "token_budget")
    if is_scoring:
        return Remedy("lower the micro-batch for log-probabilities", "log_prob_batch")
    if job.shows("critic") and job.spelling("critic_batch"):
        return Remedy("lower the critic's micro-batch", "critic_batch")
    if job.uses("verl") or job.uses("Megatron"):  # they work out the accumulation themselves
        return Remedy("lower the batch size on each GPU", "batch")
    return Remedy("lower the batch size{}, with gradient accumulation to make up for it", "batch")


def _less_model(facts: OomFacts) -> tuple[Remedy, ...]:
    if facts.job.spelling("model_parallel"):
        return (
            Remedy("spread the optimizer's state over the ranks", "sharded_optimizer"),
            Remedy("split each layer over more GPUs", "model_parallel"),
        )
    return MORE_GPUS, SHARD, LORA, _QUANTIZE


def _less_state(facts: OomFacts) -> tuple[Remedy, ...]:
    job = facts.job
    if job.spelling("model_parallel"):
        return *_less_model(facts), _OFFLOAD
    if job.has("lora"):  # the adapters' state is small, so the frozen weights are what is left
        return _QUANTIZE, SHARD, _OFFLOAD_WEIGHTS, MORE_GPUS
    if job.uses("DeepSpeed") or job.uses("verl"):  # they bring their own optimizers
        if job.amount("world_size") == 1:
            return _OFFLOAD, SHARD, _OFFLOAD_WEIGHTS, MORE_GPUS, LORA
        return SHARD, _OFFLOAD, _OFFLOAD_WEIGHTS, MORE_GPUS, LORA
    if (job.amount("world_size") or 1) > 1:
        return SHARD, MORE_GPUS, _8BIT, _OFFLOAD, LORA
    # An 8-bit optimizer removes less than half of the state.
    if facts.state_bytes > 2 * (facts.figures.limit or facts.state_bytes):
        return MORE_GPUS, LORA, SHARD, _OFFLOAD, _8BIT
    return MORE_GPUS, _8BIT, _OFFLOAD, SHARD, LORA


def _count_quote(facts: OomFacts) -> tuple[str, ...]:
    count = facts.job.settings.get("trainable")
    return (count.quote,) if count else ()
