"""Loads a model's linear layers in 4 bits, through bitsandbytes' own layers."""

from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from memprof.planning.dry.fake.allocation_log import AllocationLog
from memprof.planning.dry.fake.tensors import GPU


def load_in_4bit(model: Any, log: AllocationLog, compute_dtype: Any, **options: Any) -> None:
    """As `from_pretrained` does: one weight at a time, and the output head left as it is."""
    import bitsandbytes

    options = {"quant_type": "nf4", "compress_statistics": True, **options}
    head = model.get_output_embeddings() or list(model.children())[-1]
    kept = set(head.modules())
    kept_names = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    if any(weight.dim() == 3 and "expert" in name for name, weight in model.named_parameters()):
        log.assume("The experts are not linear layers, so bitsandbytes leaves them unquantized.")
    for name, layer in list(model.named_modules()):
        if type(layer) not in (torch.nn.Linear, Conv1D) or layer in kept:
            continue
        if kept_names.intersection(name.split(".")):
            continue
        weight = layer.weight.data.t() if isinstance(layer, Conv1D) else layer.weight.data
        rows, columns = weight.shape
        packed = bitsandbytes.nn.Linear4bit(
            columns, rows, False, compute_dtype, device="meta", **options
        )
        packed.weight = bitsandbytes.nn.Params4bit(weight, module=packed, **options)
        packed.bias = layer.bias
        packed.support_avx512bf16_for_cpu = False
        packed.requires_grad_(False).to(GPU)
        state = packed.weight.quant_state
        log.name([state.absmax, getattr(state.state2, "absmax", None)], "parameters")
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, packed)
    model.to(GPU)
    model.is_loaded_in_4bit = True
