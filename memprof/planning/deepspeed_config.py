"""DeepSpeed's JSON: the settings that a user's file implies, and the config for a dry run."""

import copy
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from memprof.common.errors import InputError

if TYPE_CHECKING:
    from memprof.planning.settings import TrainConfig

Config = dict[str, Any]
_OFFLOADS = ("offload_optimizer", "offload_param")
_ADAMS = ("adam", "adamw", "fusedadam", "cpuadam")
_COUNTS = {
    "batch_size": "train_micro_batch_size_per_gpu",
    "grad_accum": "gradient_accumulation_steps",
}


def read(path: str) -> Config:
    try:
        config = json.loads(Path(path).expanduser().read_text())
    except OSError as error:
        raise InputError(f"cannot read the DeepSpeed config {path}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"the DeepSpeed config {path} is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise InputError(f"the DeepSpeed config {path} must hold a JSON object")
    return config


def settings_in(config: Config, given: dict[str, Any]) -> dict[str, Any]:
    """Values of "auto" are left to the options, as Trainer leaves them to its arguments."""
    zero = _section(config, "zero_optimization")
    stage = zero.get("stage", 0)
    if stage not in (0, 1, 2, 3):
        raise InputError(f"the DeepSpeed config's stage must be 0, 1, 2 or 3, not {stage!r}")
    devices = {_section(zero, name).get("device", "none") for name in _OFFLOADS}
    if "nvme" in devices:
        raise InputError('offload to NVMe is not modelled: plan with "device": "cpu"')
    found: dict[str, Any] = {
        "strategy": f"zero{stage}" if stage else "ddp",
        "offload": bool(stage) and ("cpu" in devices or zero.get("cpu_offload") is True),
    }
    for name, key in _COUNTS.items():
        if isinstance(config.get(key), int):
            if config[key] < 1:
                raise InputError(f"the DeepSpeed config's {key} must be at least 1")
            found[name] = config[key]
    if isinstance(total := config.get("train_batch_size"), int):
        known = given | found
        each = max(total // given.get("gpus", 1), 1)
        if "batch_size" in known:
            found.setdefault("grad_accum", max(each // known["batch_size"], 1))
        else:
            found["batch_size"] = max(each // known.get("grad_accum", 1), 1)
    for half in ("bf16", "fp16"):
        enabled = _section(config, half).get("enabled", False)
        asked = given.get("precision", "").startswith(half)
        if enabled is True:
            found["precision"] = given["precision"] if asked else f"{half}-mixed"
        elif enabled is False and asked:
            found.setdefault("precision", "fp32")
    if kind := _section(config, "optimizer").get("type"):
        if str(kind).lower() not in _ADAMS:
            raise InputError(
                f"DeepSpeed's own {kind} is not modelled: remove it and use --optimizer"
            )
        found["optimizer"] = "adamw_torch_fused"  # DeepSpeed's Adam also works in place
    return found


def for_dry_run(user: Config | None, settings: "TrainConfig", width: int) -> Config:
    """Only what bears on memory is kept: no monitors, profilers or files."""
    stage, user = settings.zero_stage, user or {}
    automatic = {"reduce_bucket_size": width * width}
    if stage == 3:
        automatic["stage3_prefetch_bucket_size"] = int(0.9 * width * width)
        automatic["stage3_param_persistence_threshold"] = 10 * width
    zero: Config = copy.deepcopy(_section(user, "zero_optimization")) if user else dict(automatic)
    for key in [key for key, value in zero.items() if value == "auto"]:
        zero.pop(key)
        zero.update({key: automatic[key]} if key in automatic else {})
    zero["stage"] = stage
    offloaded = [name for name in _OFFLOADS if _section(zero, name).get("device") == "cpu"]
    for name in _OFFLOADS:
        zero.pop(name, None)
    if settings.offload:
        zero.update(
            {name: {"device": "cpu"} for name in offloaded or _OFFLOADS[: 1 + (stage == 3)]}
        )
    clipping = user.get("gradient_clipping", "auto")
    return {
        **{key: user[key] for key in ("data_types", "communication_data_type") if key in user},
        "zero_optimization": zero,
        "train_micro_batch_size_per_gpu": settings.batch_size,
        "gradient_accumulation_steps": min(settings.grad_accum, 2),
        "gradient_clipping": 1.0 if clipping == "auto" else clipping,
        "bf16": {"enabled": settings.precision.startswith("bf16")},
        "fp16": {"enabled": settings.precision.startswith("fp16")},
        "zero_force_ds_cpu_optimizer": False,
        "zero_allow_untested_optimizer": True,
    }


def _section(config: Config, name: str) -> Config:
    section = config.get(name) or {}
    if not isinstance(section, dict):
        raise InputError(f'"{name}" in the DeepSpeed config must be a JSON object')
    return section
