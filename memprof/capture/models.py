"""The models and optimizers that the program has used, held weakly, and the state they own."""

import gc
import threading
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from memprof import torch_private
from memprof.capture import tensors, zero
from memprof.capture.attributes import all_instances, class_name, instance_dict

IDLE_STEPS = 16  # after this long unused, a model is just more tensors that someone holds
_ADAM_HOMES = ("torch.optim.adam", "torch.optim.adamw", "deepspeed.ops.adam.")


@dataclass(eq=False)
class Known:
    """A module that was called from outside any other, or an optimizer that stepped."""

    ref: "weakref.ref[Any]"
    last_row: int = 0
    has_weights: bool = False
    trainable: bool = False
    ran_in_train_mode: bool = False
    backpropagated: bool = False
    thread: threading.Thread | None = None  # where an optimizer last stepped


@dataclass
class State:
    """Bytes by device name, with each storage counted once."""

    parameters: Counter[str] = field(default_factory=Counter)
    gradients: Counter[str] = field(default_factory=Counter)
    optimizer_state: Counter[str] = field(default_factory=Counter)
    storages: dict[tensors.StorageKey, int] = field(default_factory=dict)
    weight_shapes: set[tuple[int, ...]] = field(default_factory=set)
    may_leak: set[tensors.StorageKey] = field(default_factory=set)  # among the storages
    # The ids of weights that another thread trains. It may be freeing their gradients just now.
    foreign: set[int] = field(default_factory=set)
    # Only after a search: the parameters that get a gradient, and state that is yet to be created.
    trainable: Counter[str] = field(default_factory=Counter)
    to_come: Counter[str] = field(default_factory=Counter)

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
        self._zero: dict[int, Known] = {}

    def find(self, module: Any) -> Known | None:
        return self._modules.get(id(module))

    def add(self, module: Any) -> Known:
        known = _register(self._modules, module)
        _read_weights(known, module)
        return known

    def stepped(self, optimizer: Any, row: int) -> None:
        known = self._optimizers.get(id(optimizer))
        if known is None:
            self._retire_those_replaced_by(optimizer)
            known = _register(self._optimizers, optimizer)
        known.last_row, known.thread = row, threading.current_thread()

    def uses_zero(self, wrapper: Any, row: int) -> None:
        """`wrapper` is what DeepSpeed puts around the real optimizer."""
        if wrapper is not None:
            (self._zero.get(id(wrapper)) or _register(self._zero, wrapper)).last_row = row
            self.stepped(zero.inner_optimizer(wrapper), row)

    def _retire_those_replaced_by(self, optimizer: Any) -> None:
        weights = list(map(id, _optimized(optimizer)))
        for known in list(self._optimizers.values()):
            if (older := known.ref()) is not None and list(map(id, _optimized(older))) == weights:
                known.last_row = -IDLE_STEPS - 1

    def refresh(self) -> None:
        """Layers may have been unfrozen."""
        for known in list(self._modules.values()):
            if (module := known.ref()) is not None:
                _read_weights(known, module)

    def modules(self, row: int) -> list[Any]:
        return _in_use(self._modules, row)

    def optimizers(self, row: int) -> list[Any]:
        return _in_use(self._optimizers, row)

    def _trained_elsewhere(self) -> set[int]:
        others = set(threading.enumerate()) - {threading.current_thread()}
        found = (known.ref() for known in list(self._optimizers.values()) if known.thread in others)
        return {
            id(p) for optimizer in found if optimizer is not None for p in _optimized(optimizer)
        }

    def state(self, row: int, search: bool = False) -> State:
        """With `search`, also what has not run yet, which takes a pass over every object."""
        state = State(foreign=self._trained_elsewhere())
        with torch_private.no_torch_function():
            modules, wrappers = self.modules(row), _in_use(self._zero, row)
            optimizers = self.optimizers(row)
            weights = [p for module in modules for p in parameters_of(module)]
            if search:
                unused = all_instances(torch.nn.Parameter) + all_instances(torch.optim.Optimizer)
                weights += filter(tensors.is_tensor, unused)
                optimizers += [o for o in unused if "param_groups" in instance_dict(o)]
                wrappers += [o for o in gc.get_objects() if zero.is_wrapper(o)]
            optimized = [p for optimizer in optimizers for p in _optimized(optimizer)]
            masters = [p for wrapper in wrappers for p in zero.master_weights(wrapper)]
            weights += [p for p in optimized if issubclass(type(p), torch.nn.Parameter)]
            weights = list({id(p): p for p in weights}.values())
            optimized += masters
            state.weight_shapes = {tuple(tensors.shape_of(p)) for p in weights if _has_shape(p)}
            state.count(state.parameters, (part for p in weights for part in local_parts(p)))
            grads = (tensors.grad_of(p) for p in weights + optimized if id(p) not in state.foreign)
            state.count(state.gradients, (grad for grad in grads if grad is not None))
            for wrapper in wrappers:
                state.count(state.gradients, zero.gradient_buffers(wrapper))
            for module in filter(_copies_gradients, modules):
                state.gradients += _local_bytes(
                    filter(tensors.requires_grad, parameters_of(module))
                )
            # What an optimizer updates in place of the model's own weights is a master copy.
            state.count(state.optimizer_state, optimized)
            for optimizer in optimizers:
                _count_state_of(optimizer, state)
            if search:
                # A reference model may require gradients and never get any. ZeRO's are in buffers.
                learning = {id(p): p for p in optimized if tensors.requires_grad(p)}
                state.trainable = _local_bytes([] if masters else learning.values())
                state.to_come = _moments_to_come(optimizers, masters)
        return state


def _count_state_of(optimizer: Any, state: State) -> None:
    """A list in an optimizer's state can grow for ever, unless it is bounded as L-BFGS's is."""
    attributes = instance_dict(optimizer)
    is_bounded = "history_size" in attributes.get("defaults", {})
    for entry in list(attributes.get("state", {}).values()):
        for name, tensor in tensors.tensors_in(entry, ""):
            state.count(state.optimizer_state, [tensor])
            if name.endswith("]") and not is_bounded:
                state.may_leak.update(map(tensors.key_of, tensors.storages_of(tensor)))


def _copies_gradients(module: Any) -> bool:
    """DDP keeps a second copy of every gradient in its buckets, which Python cannot reach."""
    is_ddp = issubclass(type(module), torch.nn.parallel.DistributedDataParallel)
    return is_ddp and not instance_dict(module).get("gradient_as_bucket_view", True)


def _local_bytes(weights: Iterable[Any]) -> Counter[str]:
    """By elements, since many weights may be views into one buffer."""
    sizes: Counter[str] = Counter()
    for weight in filter(_has_shape, weights):
        local = instance_dict(weight).get("_local_tensor", local_parts(weight)[-1])
        sizes[tensors.device_name(local)] += local.numel() * local.element_size()
    return sizes


def _moments_to_come(optimizers: list[Any], masters: list[Any]) -> Counter[str]:
    """The two moments that plain Adam has yet to create. Other optimizers' state is not guessed."""
    waiting = {}
    for optimizer in optimizers:
        if not _is_adam(optimizer):
            continue
        state = {id(p): entry for p, entry in instance_dict(optimizer).get("state", {}).items()}
        for weight in masters or filter(tensors.requires_grad, _optimized(optimizer)):
            entry = state.get(id(weight), {})
            for moment in ("exp_avg", "exp_avg_sq"):
                if moment not in entry:
                    waiting[id(weight), moment] = weight
    return _local_bytes(waiting.values())


def _is_adam(optimizer: Any) -> bool:
    kind = type(optimizer)
    return kind.__module__.startswith(_ADAM_HOMES) and class_name(kind).endswith(("Adam", "AdamW"))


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
