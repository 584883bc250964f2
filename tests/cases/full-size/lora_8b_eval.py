"""Situation 1 at its true size. On an 80 GB card it runs out of memory in its first evaluation."""

import peft
import torch
import transformers as hf

config = hf.LlamaConfig(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
)
with torch.device("cuda"):
    model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model = peft.get_peft_model(
        model, peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    )
rows = [{"input_ids": row, "labels": row} for row in torch.randint(1000, (64, 2048))]
arguments = hf.TrainingArguments(
    "out",
    max_steps=12,
    per_device_train_batch_size=1,
    per_device_eval_batch_size=2,
    bf16=True,
    gradient_checkpointing=True,
    eval_strategy="steps",
    eval_steps=10,
    save_strategy="no",
    report_to=[],
)
hf.Trainer(
    model, arguments, train_dataset=rows, eval_dataset=rows, compute_metrics=lambda _: {}
).train()
