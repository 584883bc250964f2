"""A tiny language model under Trainer."""

import dataclasses

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import memprof

VOCABULARY, LENGTH = 256, 16
ARGUMENT_NAMES = {field.name for field in dataclasses.fields(TrainingArguments)}


def tiny_model(layers=2):
    torch.manual_seed(0)
    shape = {"n_positions": 64, "n_embd": 32, "n_layer": layers, "n_head": 2}
    return GPT2LMHeadModel(
        GPT2Config(vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0, use_cache=False, **shape)
    )


def sentences(count):
    rows = torch.randint(3, VOCABULARY, (count, LENGTH), generator=torch.Generator().manual_seed(1))
    return [{"input_ids": row, "labels": row} for row in rows.tolist()]


def arguments(folder, kind=TrainingArguments, **changes):
    options = {
        "output_dir": str(folder),
        "max_steps": 6,
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "logging_steps": 2,
        "eval_strategy": "steps",
        "eval_steps": 3,
        "save_steps": 3,
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
        "dataloader_pin_memory": False,
        **changes,
    }
    if "eval_strategy" not in ARGUMENT_NAMES:
        options["evaluation_strategy"] = options.pop("eval_strategy")
    return kind(**options)


def make_trainer(folder, callbacks=None, model=None, kind=Trainer, extra=None, **changes):
    parts = {"train_dataset": sentences(64), "eval_dataset": sentences(12), **(extra or {})}
    return kind(
        model=model or tiny_model(),
        args=arguments(folder, **changes),
        callbacks=[memprof.MemProfCallback()] if callbacks is None else callbacks,
        **parts,
    )
