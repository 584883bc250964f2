"""A small Llama under Trainer on every rank: `trainer_job.py ENGINE [options]`."""

import argparse
import json

import ranks
import torch
import transformers

parser = argparse.ArgumentParser()
parser.add_argument("engine")
parser.add_argument("--steps", type=int, default=6)
parser.add_argument("--bf16", action="store_true")
parser.add_argument("--offload", action="store_true")
parser.add_argument("--leak-on", type=int, metavar="RANK")
job = parser.parse_args()


class KeepsSamples(transformers.TrainerCallback):
    def __init__(self):
        self.samples = []

    def on_step_end(self, args, state, control, **kwargs):
        if args.process_index == job.leak_on:
            self.samples.append(torch.zeros(16384))  # the leak


zero = {}
if job.offload:
    zero["offload_optimizer"] = {"device": "cpu"}
    if job.engine == "zero3":
        zero["offload_param"] = {"device": "cpu"}
options = ranks.trainer_options(job.engine, **zero)
if job.offload:  # DeepSpeed's own CPU Adam would have to be compiled
    options["deepspeed"]["zero_force_ds_cpu_optimizer"] = False
is_renamed = hasattr(transformers.TrainingArguments, "eval_strategy")  # in 4.41
options["eval_strategy" if is_renamed else "evaluation_strategy"] = "steps"
arguments = transformers.TrainingArguments(
    "out",
    max_steps=job.steps,
    per_device_train_batch_size=1,
    per_device_eval_batch_size=1,
    gradient_accumulation_steps=2,
    eval_steps=job.steps // 2,
    logging_steps=job.steps // 2,
    save_strategy="no",
    disable_tqdm=True,
    bf16=job.bf16,
    **options,
)
torch.manual_seed(0)
config = transformers.LlamaConfig(
    vocab_size=1000,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=4,
)
model = transformers.LlamaForCausalLM(config)
weights = sum(getattr(p, "ds_numel", p.numel()) for p in model.parameters())
rows = [{"input_ids": row, "labels": row} for row in torch.randint(1000, (256, 16))]
trainer = transformers.Trainer(
    model, arguments, train_dataset=rows, eval_dataset=rows[:8], callbacks=[KeepsSamples()]
)
loss = trainer.train().training_loss
print(
    json.dumps({"weights": weights, "loss": loss, "engine": type(trainer.model_wrapped).__name__})
)
torch.distributed.destroy_process_group()
