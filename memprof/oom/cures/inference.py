"""A full device where nothing is being learned: evaluation, generation of text, and of images."""

from memprof.common.units import format_size
from memprof.oom.cures.training import for_attention, smaller_inputs
from memprof.oom.facts import Advice, OomFacts, Remedy

_LIGHTER_WEIGHTS = (
    Remedy("load the weights in 16 bits", "16bit_weights"),
    Remedy("quantize the weights", "quantized"),
)


def for_evaluation(facts: OomFacts) -> Advice:
    job, size = facts.job, facts.batch_size
    if facts.gradients_on:
        text = "evaluate under `torch.no_grad()`: gradients are on, so every activation is kept"
        return Advice((Remedy(text),), "is not needed")
    if facts.keeps_outputs or facts.allocation == "kept_predictions":
        return _for_kept_outputs(facts)
    if job.shows("generation") or facts.allocation == "kv_cache":
        return _for_generation(facts)
    attention, setting = for_attention(facts), job.amount("eval_batch")
    if (size or setting) == 1:
        remedy = Remedy("truncate or split the evaluation inputs", "length")
        return Advice((*attention, remedy), "cannot help", "it is already 1")
    name, remark = job.spelling("eval_batch"), None
    if name and (setting or not size):
        remedies = [Remedy(f"lower `{name}`" + (f" (it is {setting:.0f})" if setting else ""))]
        if job.spelling("batch") != name:
            remark = f"`{job.spelling('batch')}` has no effect here."
    elif size is not None:
        remedies = [Remedy(f"evaluate in smaller batches than {size:,}")]
    else:
        text = "lower the evaluation batch size (per_device_eval_batch_size in Trainer)"
        remedies = [Remedy(text), Remedy("keep no outputs on the GPU")]
        remark = "The training batch size has no effect here." if job.trains else None
    undecided = None
    if size is None and not job.tools:
        # Trainers turn gradients off themselves. In a loop of the user's, a small request on a
        # full device means that much is being kept, most often a graph.
        figures = facts.figures
        is_small = (figures.requested or 0) <= (figures.limit or 0) / 20
        no_grad = Remedy("evaluate under `torch.no_grad()` if the code does not yet")
        remedies.insert(0 if is_small else 1, no_grad)
        undecided = "whether gradients were on, or outputs are being kept"
    because = "if it is the evaluation batch"
    ordered = (*attention, *remedies) if size is None else (*remedies, *attention)
    return Advice(ordered, "can help", because, remark=remark, undecided=undecided)


def for_images(facts: OomFacts) -> Advice:
    offload = (
        Remedy("offload the models that are not running to host RAM", "weight_offload"),
        Remedy("offload layer by layer", "sequential_offload", if_spelled=True),
    )
    if facts.phase == "setup":
        return Advice((offload[0], *_LIGHTER_WEIGHTS, offload[1]))
    smaller = Remedy("lower the resolution, or the number of images or frames made at once")
    if facts.allocation == "decoded_image":
        return Advice((Remedy("run the VAE in tiles", "tiled_vae"), smaller, offload[0]))
    attention = for_attention(facts) if facts.allocation == "attention_scores" else ()
    requested, limit = facts.figures.requested, facts.figures.limit
    # Activations come in large requests. A small one fails on a device that is full of weights.
    if requested and limit and requested < limit / 20:
        return Advice((*attention, offload[0], smaller, *_LIGHTER_WEIGHTS, offload[1]))
    return Advice((*attention, smaller, offload[0], *_LIGHTER_WEIGHTS, offload[1]))


def _for_generation(facts: OomFacts) -> Advice:
    job = facts.job
    batch = Remedy("generate for fewer prompts or beams at once", "eval_batch")
    if job.shows("rl"):
        batch = Remedy("generate for fewer prompts at once", "batch")
    elif (facts.batch_size or job.amount("batch")) == 1 and not job.trains:
        batch = Remedy("generate with fewer beams, if there are several")
    if facts.allocation == "kv_cache":
        remedies: tuple[Remedy, ...] = (
            Remedy("generate fewer tokens, since the cache grows with each", "completion_length"),
            batch,
            Remedy('keep the key-value cache in host RAM (`cache_implementation="offloaded"`)'),
        )
    elif job.shows("vision"):
        remedies = (*smaller_inputs(facts), *for_attention(facts), batch)
    else:
        remedies = (*for_attention(facts), batch, Remedy("shorten the prompts"))
    return Advice(remedies if job.trains else (*remedies, *_LIGHTER_WEIGHTS))


def _for_kept_outputs(facts: OomFacts) -> Advice:
    amount = f"{format_size(facts.kept_bytes)} of " if facts.kept_bytes else ""
    because = f"{amount}earlier batches' outputs {'is' if amount else 'are'} being kept"
    is_trainers = "trainer_pt_utils" in facts.job.signs.get("kept_predictions", "")
    if not (is_trainers or facts.job.uses("Trainer")):
        remedy = Remedy("reduce each batch's output to what the metric needs before keeping it")
        return Advice((remedy,), "cannot help", because)
    remedies = (
        Remedy(
            "pass `preprocess_logits_for_metrics` to Trainer to keep less of each batch, such as "
            "the logits' argmax",
            "reduced_logits",
        ),
        Remedy("make `preprocess_logits_for_metrics` return less", needs="reduced_logits"),
        Remedy("use `batch_eval_metrics=True`", "batch_metrics"),
        Remedy("set `eval_accumulation_steps` to move the outputs to host RAM", "outputs_on_host"),
    )
    return Advice(remedies, "cannot help", because)
