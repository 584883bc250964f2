"""Where DeepSpeed's optimizers keep their tensors, outside any `state` or `param_groups`.

The names are those of ZeRO 1-3 and of the bf16 and fp16 optimizers. A missing one is skipped, and
its memory then counts as "other".
"""

from typing import Any

from memprof.capture.core import tensors
from memprof.capture.core.attributes import class_vars, instance_dict

_MASTER_WEIGHTS = (
    "single_partition_of_fp32_groups",
    "fp32_partitioned_groups_flat",
    "fp32_groups_flat_partition",
    "fp32_groups_flat",
    "fp32_groups",
)
_GRADIENTS = (
    "averaged_gradients",
    "all_grad_tensors",
    "grads_in_partition",
    "grad_partitions_flat_buffer",
    "grad_partitions_flat_buffers",
    "accumulated_grads_in_cpu",
    "fp32_groups_gradients_flat",
    "ipg_buffer",
)


def is_wrapper(value: Any) -> bool:
    home = class_vars(type(value)).get("__module__")
    is_deepspeeds = type(home) is str and home.startswith("deepspeed.runtime.")
    return is_deepspeeds and not instance_dict(value).keys().isdisjoint(_MASTER_WEIGHTS)


def master_weights(optimizer: Any) -> list[Any]:
    return _tensors_under([instance_dict(optimizer).get(name) for name in _MASTER_WEIGHTS])


def gradient_buffers(optimizer: Any) -> list[Any]:
    attributes = instance_dict(optimizer)
    buckets = list((attributes.get("ipg_buckets") or {}).values())
    found = [attributes.get(name) for name in _GRADIENTS]
    return _tensors_under(found + [instance_dict(bucket).get("buffer") for bucket in buckets])


def inner_optimizer(optimizer: Any) -> Any:
    return instance_dict(optimizer).get("optimizer", optimizer)


def _tensors_under(value: Any) -> list[Any]:
    if type(value) is dict:
        value = list(value.values())
    if type(value) in (list, tuple):
        return [tensor for item in value for tensor in _tensors_under(item)]
    return [value] if tensors.is_tensor(value) else []
