"""Guesses for values that only a real run would know."""

from typing import Any

import torch

from memprof.planning.dry.fake.tensors import Layout

CHOOSERS = {"topk", "sort", "argmax", "argmin", "max", "min", "multinomial", "kthvalue"}
_USUALLY_FALSE = {"isnan", "isinf", "isposinf", "isneginf", "eq", "any"}


def filled(name: str, layout: Layout) -> torch.Tensor:
    """Finite floats, valid indices, and checks that pass."""
    is_bool = layout.dtype == torch.bool
    value = name not in _USUALLY_FALSE if is_bool else int(layout.dtype.is_floating_point)
    count = layout.size // layout.dtype.itemsize
    whole = torch.full((count,), value, dtype=layout.dtype)
    return whole.as_strided(layout.shape, layout.stride, layout.offset)


def spread(name: str, args: Any, kwargs: dict[str, Any], layout: Layout) -> torch.Tensor:
    """Indices that favour no choice, so that a router gives each expert its share."""
    source = args[0]
    position = {"topk": 2, "kthvalue": 2, "multinomial": len(args)}.get(name, 1)
    dim = args[position] if len(args) > position else kwargs.get("dim")
    if dim is None and name in ("argmax", "argmin"):
        choices = source.numel()
    else:
        choices = source.shape[-1 if dim is None else dim] if source.dim() else 1
    indices = filled(name, layout)
    along = indices
    if dim is not None and indices.dim() == source.dim() > 0:
        along = indices.movedim(dim, -1)
    along.copy_((torch.arange(indices.numel()) % max(choices, 1)).view(along.shape))
    return indices


def stand_in(tensor: torch.Tensor, name: str) -> torch.Tensor:
    """For an operator whose result's size depends on values: the ones that make it largest."""
    if "unique" in name:
        return torch.arange(tensor.numel()).view(tensor.shape).to(tensor.dtype)
    is_index = tensor.dtype in (torch.int64, torch.int32) and name != "repeat_interleave"
    return torch.full(tensor.shape, int(not is_index), dtype=tensor.dtype)
