"""A dry run's weights are not real, so it must not save them or report on them."""

import builtins
import functools
import io
import os
import shutil
from collections.abc import Callable
from typing import Any

import torch

from memprof.common.imports import when_imported
from memprof.planning.dry.fake.allocation_log import AllocationLog
from memprof.planning.guards import prevent_reporting, replace_in

_CHECKPOINTS = (".pt", ".pth", ".ckpt", ".safetensors", ".pth.tar")
_SAVERS = {
    "torch": ["jit.save", "jit.ScriptModule.save", "jit.RecursiveScriptModule.save"],
    "torch.onnx": ["export"],
    "torch.export": ["save"],
    "torch.distributed.checkpoint": ["save", "async_save", "save_state_dict"],
    "safetensors.torch": ["save_file", "save_model"],
    "huggingface_hub.hub_mixin": ["ModelHubMixin.save_pretrained"],
    "transformers.modeling_utils": ["PreTrainedModel.save_pretrained"],
    "transformers.trainer": [
        f"Trainer.{name}"
        for name in [
            "save_model",
            "_save_checkpoint",
            "_load_best_model",
            "save_state",
            "save_metrics",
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


def prevent_saving_and_tracking(log: AllocationLog) -> None:
    def skip(*args: Any, **kwargs: Any) -> None:
        log.assume("Nothing was saved, and the memory that saving takes is not counted.")

    for module, names in _SAVERS.items():
        when_imported(module, functools.partial(replace_in, names, lambda: skip))
    prevent_reporting(log.assumptions)
    _protect_files(skip)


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
