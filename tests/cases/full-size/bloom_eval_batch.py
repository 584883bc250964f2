"""Bloom-1.1B in fp16 on a 32 GB V100. It trains at batch 1, and evaluates at the script's 16."""

from pathlib import Path

import torch
import transformers as hf

config = hf.AutoConfig.from_pretrained(Path(__file__).parents[1] / "models/bloom-1b1")
with torch.device("cuda"):
    model = hf.AutoModelForCausalLM.from_config(config)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(1000, (64, 512))]
arguments = hf.TrainingArguments(
    "out",
    max_steps=6,
    per_device_train_batch_size=1,
    per_device_eval_batch_size=16,
    fp16=True,
    eval_strategy="steps",
    eval_steps=4,
    save_strategy="no",
    report_to=[],
)
hf.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows).train()
