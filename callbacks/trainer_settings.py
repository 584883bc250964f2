"""The Trainer's settings that bear on memory, under the installed version's own names."""

from typing import Any

from memprof.capture.failures.measures import checkpoints

_ARGUMENTS = (
    "per_device_train_batch_size",
    "per_device_eval_batch_size",
    "gradient_accumulation_steps",
    "max_steps",
    "bf16",
    "fp16",
    "bf16_full_eval",
    "fp16_full_eval",
    "optim",
    "gradient_checkpointing",
    "activation_checkpointing",
    "eval_accumulation_steps",
    "eval_do_concat_batches",
    "batch_eval_metrics",
    "prediction_loss_only",
    "predict_with_generate",
    "auto_find_batch_size",
    "torch_compile",
    "fsdp",
)


def settings_of(trainer: Any) -> dict[str, Any]:
    args, model = trainer.args, trainer.model
    settings: dict[str, Any] = {"framework": "Trainer"}
    settings.update(
        {name: _plain(getattr(args, name)) for name in _ARGUMENTS if hasattr(args, name)}
    )
    settings["compute_metrics"] = trainer.compute_metrics is not None
    settings["preprocess_logits_for_metrics"] = trainer.preprocess_logits_for_metrics is not None
    if trainer.state.max_steps > 0:
        settings["max_steps"] = trainer.state.max_steps
    if getattr(args, "auto_find_batch_size", False) and trainer.state.train_batch_size:
        settings["per_device_train_batch_size"] = trainer.state.train_batch_size // max(
            args.n_gpu, 1
        )
    if model is not None:
        settings.update(_model_settings(model))
    return settings


def _model_settings(model: Any) -> dict[str, Any]:
    config = getattr(model, "config", None)
    weight = next(model.parameters(), None)
    adapters = getattr(model, "peft_config", None)
    adapter = next(iter(adapters.values()), None) if isinstance(adapters, dict) else None
    settings = {
        "model": getattr(config, "name_or_path", None) or None,
        "model_class": type(model).__name__,
        "weight_dtype": None if weight is None else str(weight.dtype).removeprefix("torch."),
        "attention": getattr(config, "_attn_implementation", None),
        "lora_rank": getattr(adapter, "r", None),
        "model_checkpoints": any(map(checkpoints, model.modules())) or None,
        "quantized_4bit": getattr(model, "is_loaded_in_4bit", None) or None,
    }
    return {name: _plain(value) for name, value in settings.items() if value is not None}


def _plain(value: Any) -> Any:
    value = getattr(value, "value", value)  # an enum
    if isinstance(value, (list, tuple)):
        return " ".join(str(_plain(item)) for item in value) or None
    return value if isinstance(value, (bool, int, float, str, type(None))) else str(value)[:200]
