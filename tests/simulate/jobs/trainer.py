"""100,000 steps of Trainer, on a model that has only a config. It would push and rotate saves."""

import json
import os

import torch
import transformers as hf

hf.LlamaConfig(
    vocab_size=8000,
    hidden_size=512,
    intermediate_size=1024,
    num_hidden_layers=2,
    num_attention_heads=8,
    num_key_value_heads=2,
).save_pretrained("model")
model = hf.AutoModelForCausalLM.from_pretrained(
    "model", dtype=torch.bfloat16, attn_implementation="flash_attention_2"
)


def kept_by_forward(tokens):
    ids = torch.ones(4, 1024, dtype=torch.long, device="cuda")
    mask = (torch.arange(1024, device="cuda") < tokens).long().expand(4, -1)
    before = torch.cuda.memory_allocated()
    output = model.model(ids, attention_mask=mask, use_cache=False)
    return output is not None and torch.cuda.memory_allocated() - before


model.cuda().forward(torch.ones(1, 8, dtype=torch.long, device="cuda"))
padded = {tokens: kept_by_forward(tokens) for tokens in (100, 1000)}
rows = [{"input_ids": row, "labels": row} for row in torch.randint(8000, (64, 256))]
arguments = hf.TrainingArguments(
    "out",
    max_steps=100_000,
    per_device_train_batch_size=2,
    eval_strategy="steps",
    eval_steps=5000,
    save_steps=5000,
    save_total_limit=1,
    load_best_model_at_end=True,
    report_to="tensorboard",
    push_to_hub=True,
    hub_model_id="me/model",
)
trainer = hf.Trainer(
    model, arguments, train_dataset=rows, eval_dataset=rows, compute_metrics=lambda _: {}
)
trainer.train(resume_from_checkpoint=True)
trainer.save_model()
generated = model.generate(rows[0]["input_ids"][None].cuda(), max_new_tokens=5)
print(json.dumps({"padded": padded, "saved": os.listdir("out"), "length": generated.shape[1]}))
