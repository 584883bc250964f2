"""Trainer under ZeRO, at its true size. Arguments: MODEL STAGE BATCH fp32|bf16 [offload]."""

import sys

import torch
import transformers as hf

name, stage, batch, precision, *offload = sys.argv[1:]
zero = {"stage": int(stage), "reduce_bucket_size": "auto"}
if stage == "3":
    zero |= {"stage3_prefetch_bucket_size": "auto", "stage3_param_persistence_threshold": "auto"}
if offload:
    zero |= {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
arguments = hf.TrainingArguments(
    "out",
    max_steps=100_000,
    per_device_train_batch_size=int(batch),
    bf16=precision == "bf16",
    gradient_checkpointing=True,
    save_strategy="no",
    deepspeed={
        "zero_optimization": zero,
        "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
        "bf16": {"enabled": "auto"},
        "train_micro_batch_size_per_gpu": "auto",
    },
)
kind = getattr(hf, hf.AutoConfig.from_pretrained(name).architectures[0])
model = kind.from_pretrained(name, dtype=torch.bfloat16 if arguments.bf16 else torch.float32)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(1000, (256, 2048))]
if vision := getattr(model.config, "vision_config", None):
    model.config.text_config.use_cache = False
    image = torch.zeros(3, vision.image_size, vision.image_size)
    for row in rows:
        row["input_ids"][1 : 1 + (vision.image_size // vision.patch_size) ** 2] = (
            model.config.image_token_id
        )
        row["pixel_values"] = image
hf.Trainer(model, arguments, train_dataset=rows).train()
