"""A dry run's weights are not real, so it must not save them or report on them."""

import builtins
import functools
import io
import os
import shutil
from collections.abc import Callable
from typing import Any
from unittest.mock import MagicMock

import torch

from memprof.common.imports import when_imported
from memprof.planning.dry.fake.allocation_log import AllocationLog

_CHECKPOINTS = (".pt", ".pth", ".ckpt", ".safetensors", ".pth.tar")
_SAVERS = {
    "torch": ["jit.save", "jit.ScriptModule.save", "jit.RecursiveScriptModule.save"],
    "torch.onnx": ["export"],
    "torch.export": ["save"],
    "torch.distributed.checkpoint": ["save", "async_save", "save_state_dict"],
    "safetensors.torch": ["save_file", "save_model"],
    "huggingface_hub.hub_mixin": ["ModelHubMixin.save_pretrained", "ModelHubMixin.push_to_hub"],
    "transformers.utils.hub": ["PushToHubMixin.push_to_hub"],
    "transformers.modeling_utils": [
        "PreTrainedModel.save_pretrained",
        "PreTrainedModel.push_to_hub",
    ],
    "transformers.trainer": [
        f"Trainer.{name}"
        for name in [
            "save_model",
            "_save_checkpoint",
            "_load_best_model",
            "save_state",
            "save_metrics",
            "init_hf_repo",
            "push_to_hub",
            "create_model_card",
        ]
    ],
    "peft.peft_model": ["PeftModel.save_pretrained"],
    "accelerate.accelerator": [
        "Accelerator.save",
        "Accelerator.save_state",
        "Accelerator.save_model",
    ],
    "deepspeed.runtime.engine": [
        "DeepSpeedEngine.save_checkpoint",
        "DeepSpeedEngine.save_16bit_model",
    ],
    **{
        f"{package}.{module}": names
        for package in ("lightning.pytorch", "pytorch_lightning")
        for module, names in {
            "trainer.trainer": ["Trainer.save_checkpoint"],
            "callbacks.model_checkpoint": [
                "ModelCheckpoint._save_checkpoint",
                "ModelCheckpoint._remove_checkpoint",
                "ModelCheckpoint._link_checkpoint",
            ],
        }.items()
    },
}
_TRACKERS = {
    "torch.utils.tensorboard.writer": ["SummaryWriter"],
    "tensorboardX.writer": ["SummaryWriter"],
    "comet_ml": ["start", "Experiment", "OfflineExperiment"],
    "neptune": ["init_run"],
    "clearml": ["Task"],
    "aim": ["Run"],
    "dvclive": ["Live"],
    "trackio": ["init", "log", "finish"],
    "swanlab": ["init", "log", "finish"],
}
_MLFLOW = ("log_", "set_", "start_run", "end_run", "autolog", "create_experiment", "MlflowClient")


def prevent_saving_and_tracking(log: AllocationLog) -> None:
    def skip(*args: Any, **kwargs: Any) -> None:
        log.assume("Nothing was saved, and the memory that saving takes is not counted.")

    for module, names in _SAVERS.items():
        when_imported(module, functools.partial(_replace, names, lambda: skip))
    for module, names in _TRACKERS.items():
        when_imported(module, functools.partial(_replace, names, lambda: _Silent))
    when_imported("wandb", _disable_wandb)
    when_imported("mlflow", _disable_mlflow)
    _protect_files(skip)


class _Silent(MagicMock):
    """Takes the place of a tracker's class or function, and of whatever that returns."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    init = classmethod(lambda cls, *args, **kwargs: cls())  # ClearML's way in


def _replace(paths: list[str], make: Callable[[], Any], module: Any) -> None:
    for path in paths:
        *parents, name = path.split(".")
        owner = functools.reduce(lambda owner, name: getattr(owner, name, None), parents, module)
        if hasattr(owner, name):
            setattr(owner, name, make())


def _disable_wandb(wandb: Any) -> None:
    """Its disabled mode still keeps `wandb.config`, which scripts read."""
    os.environ["WANDB_MODE"] = "disabled"
    init = wandb.init
    wandb.init = lambda *args, **kwargs: init(*args, **{**kwargs, "mode": "disabled"})
    wandb.login = lambda *args, **kwargs: True


def _disable_mlflow(mlflow: Any) -> None:
    names = [name for name in dir(mlflow) if name.startswith(_MLFLOW)]
    _replace(
        [*names, "pytorch.log_model", "pytorch.save_model", "pytorch.autolog"],
        lambda: _Silent,
        mlflow,
    )


def _protect_files(skip: Callable[[], None]) -> None:
    """Scripts also open a checkpoint themselves, or save to one name and rename it."""
    skipped: set[str] = set()
    save, real_open = torch.save, builtins.open

    def note(path: Any) -> None:
        skip()
        if isinstance(path, (str, os.PathLike)):
            skipped.add(os.path.abspath(path))

    def torch_save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(f, io.BytesIO):
            save(obj, f, *args, **kwargs)
        else:
            note(f)

    def guarded_open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if set(mode) & set("wax") and "b" in mode and _names_a_checkpoint(file):
            note(file)
            file, mode = os.devnull, "wb"
        return real_open(file, mode, *args, **kwargs)

    def moving(move: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(source: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(source, (str, os.PathLike)) and os.path.abspath(source) in skipped:
                return note(target)
            return move(source, target, *args, **kwargs)

        return guarded

    torch.save = torch.serialization.save = torch_save
    builtins.open = io.open = guarded_open
    os.replace, os.rename = moving(os.replace), moving(os.rename)
    for name in ("copy", "copy2", "copyfile"):
        setattr(shutil, name, moving(getattr(shutil, name)))


def _names_a_checkpoint(file: Any) -> bool:
    if not isinstance(file, (str, os.PathLike)):
        return False
    name = os.path.basename(str(os.fspath(file))).lower().removesuffix(".tmp")
    says_so = any(word in name for word in ("checkpoint", "ckpt", "model", "weights"))
    return name.endswith(_CHECKPOINTS) or (says_so and name.endswith((".bin", ".pkl", ".pickle")))
