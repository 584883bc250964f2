"""A tiny language model under Trainer, with two common mistakes."""

import tempfile
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

VOCABULARY = 2048


class DriftReport(TrainerCallback):
    """Mistake 1: every log entry keeps a copy of the weights."""

    def __init__(self) -> None:
        self.history: list[dict[str, Any]] = []

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if "loss" in kwargs["logs"]:
            weights = torch.cat([p.detach().flatten() for p in kwargs["model"].parameters()])
            self.history.append({"step": state.global_step, "weights": weights})


def accuracy(prediction: Any) -> dict[str, float]:
    """Mistake 2: for this, Trainer gathers the logits of the whole evaluation set."""
    guesses = prediction.predictions.argmax(axis=-1)
    return {"accuracy": float((guesses[:, :-1] == prediction.label_ids[:, 1:]).mean())}


def sentences(count: int) -> list[dict[str, Any]]:
    return [{"input_ids": row, "labels": row} for row in torch.randint(VOCABULARY, (count, 32))]


def main() -> None:
    torch.manual_seed(0)
    shape = {"n_positions": 32, "n_embd": 64, "n_layer": 2, "n_head": 2}
    model = GPT2LMHeadModel(
        GPT2Config(vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0, **shape)
    )
    report = DriftReport()
    with tempfile.TemporaryDirectory() as checkpoints:
        args = TrainingArguments(
            output_dir=checkpoints,
            max_steps=200,
            per_device_train_batch_size=4,
            per_device_eval_batch_size=4,
            logging_steps=20,
            eval_steps=50,
            save_steps=100,
            report_to="none",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        args.eval_strategy = args.evaluation_strategy = type(args.logging_strategy)("steps")
        trainer = Trainer(
            model=model,
            args=args,
            train_dataset=sentences(400),
            eval_dataset=sentences(64),
            compute_metrics=accuracy,
            callbacks=[report],
        )
        trainer.train()


if __name__ == "__main__":
    main()
