"""Real Trainer runs under the profiler: `measured_job.py CASES`, in the terms of `memprof.plan`.

Prints each case's peaks. With RANK set, it is one rank of a job on the CPU.
"""

import gc
import json
import os
import sys

import torch
import transformers

import memprof


def train(case, folder):
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)  # an old Trainer leaves it set
    precision, options = case.get("precision", "fp32"), {"use_cpu": not torch.cuda.is_available()}
    config = transformers.AutoConfig.from_pretrained(case["model"])
    if strategy := case.get("strategy"):
        import ranks

        buckets = ["reduce_bucket_size"]
        if strategy == "zero3":
            buckets += ["stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"]
        engine = "fsdp2" if strategy == "fsdp" else strategy
        options = ranks.trainer_options(engine, **dict.fromkeys(buckets, "auto"))
        if "deepspeed" in options:
            options["deepspeed"]["gradient_clipping"] = "auto"
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=2,
        per_device_train_batch_size=case["batch_size"],
        per_device_eval_batch_size=case["eval_batch_size"],
        gradient_accumulation_steps=case.get("grad_accum", 1),
        gradient_checkpointing=case.get("checkpointing", False),
        bf16=precision == "bf16-mixed",
        fp16=precision == "fp16-mixed",
        save_strategy="no",
        disable_tqdm=True,
        **{"report_to": [], **options, "optim": case["optimizer"]},
    )
    # Filling a billion weights with random numbers takes a CPU most of a minute.
    with torch.device("cpu" if options["use_cpu"] else "meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation=case.get("attention")
        )
    if precision == "bf16-true":
        model = model.to(torch.bfloat16)
    if not options["use_cpu"]:
        model.to_empty(device="cuda").tie_weights()
        torch.cuda.empty_cache()
    if case.get("lora"):
        import peft

        model.enable_input_require_grads() if case.get("checkpointing") else None
        adapters = peft.LoraConfig(
            r=case["lora"], target_modules="all-linear", task_type="CAUSAL_LM"
        )
        model = peft.get_peft_model(model, adapters)
    count = 2 * case["eval_batch_size"] * case.get("gpus", 1)
    rows = [
        {"input_ids": row, "labels": row, "attention_mask": torch.ones_like(row)}
        for row in torch.randint(5, 500, (max(count, 32), case["seq_len"]))
    ]
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=rows,
        eval_dataset=rows[:count],
        callbacks=[memprof.MemProfCallback()],
    )
    trainer.train()
    trainer.evaluate()
    if strategy == "fsdp":
        assert type(model.model.layers[0].mlp.up_proj.weight).__name__ == "DTensor"
    if strategy == "zero3":
        assert hasattr(model.lm_head.weight, "ds_tensor")


peaks = {}
for name, case in json.loads(sys.argv[1]).items():
    folder = f"{name}-{os.environ.get('RANK', 0)}"
    with memprof.profile(output_dir=folder) as profiler:
        train(case, folder)
    peaks[name] = profiler.run.to_dict()["devices"][0]
    gc.collect()
    if torch.cuda.is_available():
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
print("\n" + json.dumps(peaks))
