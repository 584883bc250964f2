"""A model's name and size, in words."""

from typing import Any


def parameter_count(model: Any) -> int:
    def count(weight: Any) -> int:
        packed = getattr(getattr(weight, "quant_state", None), "shape", None)
        return packed.numel() if packed else getattr(weight, "ds_numel", weight.numel())

    return sum(map(count, model.parameters()))


def describe(model: Any) -> str:
    count = parameter_count(model)
    while type(model).__name__ in ("DistributedDataParallel", "DataParallel", "DeepSpeedEngine"):
        model = model.module
    for scale, unit in ((1e9, "B"), (1e6, "M")):
        if count >= scale * 0.9995:
            return f"{type(model).__name__}, {count / scale:.3g}{unit} parameters"
    return f"{type(model).__name__}, {count:,} parameters"
