"""The models and optimizers that the program has used, held weakly, and the state they own."""

import gc
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from memprof import torch_private
from memprof.capture import tensors
from memprof.capture.attributes import instance_dict

IDLE_STEPS = 16  # after this long unused, a model is just more tensors that someone holds


@dataclass(eq=False)
class Known:
    """A module that was called from outside any other, or an optimizer that stepped."""

    ref: "weakref.ref[Any]"
    last_row: int = 0
    has_weights: bool = False
    trainable: bool = False
    ran_in_train_mode: bool = False
    backpropagated: bool = False


@dataclass
class State:
    """Bytes by device name, with each storage counted once."""

    parameters: Counter[str] = field(default_factory=Counter)
    gradients: Counter[str] = field(default_factory=Counter)
    optimizer_state: Counter[str] = field(default_factory=Counter)
    storages: dict[tensors.StorageKey, int] = field(default_factory=dict)
    weight_shapes: set[tuple[int, ...]] = field(default_factory=set)

    def count(self, category: Counter[str], found: Iterable[Any]) -> None:
        for tensor in found:
            for storage in tensors.storages_of(tensor):
                key = tensors.key_of(storage)
                if key not in self.storages:
                    self.storages[key] = storage.nbytes()
                    category[key[0]] += storage.nbytes()


def parameters_of(module: Any) -> Iterator[Any]:
    return torch.nn.Module.parameters(module)


def local_parts(parameter: Any) -> list[Any]:
    """A parameter, and the shard that DeepSpeed ZeRO-3 keeps in place of its data."""
    shard = instance_dict(parameter).get("ds_tensor")
    return [parameter, shard] if tensors.is_tensor(shard) else [parameter]


class Models:
    def __init__(self) -> None:
        # By id: a user's class may define __eq__ or __hash__.
        self._modules: dict[int, Known] = {}
        self._optimizers: dict[int, Known] = {}

    def find(self, module: Any) -> Known | None:
        return self._modules.get(id(module))

    def add(self, module: Any) -> Known:
        known = _register(self._modules, module)
        _read_weights(known, module)
        return known

    def stepped(self, optimizer: Any, row: int) -> None:
        known = self._optimizers.get(id(optimizer)) or _register(self._optimizers, optimizer)
        known.last_row = row

    def refresh(self) -> None:
        """Layers may have been unfrozen."""
        for known in list(self._modules.values()):
            if (module := known.ref()) is not None:
                _read_weights(known, module)

    def modules(self, row: int) -> list[Any]:
        return _in_use(self._modules, row)

    def optimizers(self, row: int) -> list[Any]:
        return _in_use(self._optimizers, row)

    def waiting_optimizers(self) -> list[Any]:
        """Optimizers that exist for these models, whether or not they have stepped."""
        ours = {id(p) for module in self.modules(0) for p in parameters_of(module)}
        everything = (o for o in gc.get_objects() if issubclass(type(o), torch.optim.Optimizer))
        return [o for o in everything if any(id(p) in ours for p in _optimized(o))]

    def state(self, row: int) -> State:
        state = State()
        with torch_private.no_torch_function():
            optimizers = self.optimizers(row)
            optimized = [p for optimizer in optimizers for p in _optimized(optimizer)]
            weights = [p for module in self.modules(row) for p in parameters_of(module)]
            weights += [p for p in optimized if issubclass(type(p), torch.nn.Parameter)]
            state.weight_shapes = {tuple(tensors.shape_of(p)) for p in weights if _has_shape(p)}
            state.count(state.parameters, (part for p in weights for part in local_parts(p)))
            grads = map(tensors.grad_of, weights + optimized)
            state.count(state.gradients, (grad for grad in grads if grad is not None))
            # What an optimizer updates in place of the model's own weights is a master copy.
            state.count(state.optimizer_state, optimized)
            for optimizer in optimizers:
                for entry in list(instance_dict(optimizer).get("state", {}).values()):
                    found = tensors.tensors_in(entry, "")
                    state.count(state.optimizer_state, (tensor for _, tensor in found))
        return state


def _has_shape(parameter: Any) -> bool:
    return not torch.nn.parameter.is_lazy(parameter)


def _optimized(optimizer: Any) -> list[Any]:
    groups = instance_dict(optimizer).get("param_groups", [])
    return [p for group in groups for p in group.get("params", ()) if tensors.is_tensor(p)]


def _register(table: dict[int, Known], thing: Any) -> Known:
    key = id(thing)
    table[key] = Known(weakref.ref(thing, lambda _: table.pop(key, None)))
    return table[key]


def _read_weights(known: Known, module: Any) -> None:
    with torch_private.no_torch_function():
        trains = [tensors.requires_grad(p) for p in parameters_of(module)]
    known.has_weights, known.trainable = bool(trains), any(trains)


def _in_use(table: dict[int, Known], row: int) -> list[Any]:
    recent = (k.ref() for k in list(table.values()) if row - k.last_row <= IDLE_STEPS)
    return [thing for thing in recent if thing is not None]
