"""A heap scan: a walk from the program's variables to every tensor's storage."""

import contextlib
import enum
import gc
import re
import sys
import time
import types
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from memprof.capture.core import tensors
from memprof.capture.core.attributes import class_vars, instance_dict
from memprof.capture.core.model_state import ModelState
from memprof.capture.core.stacks import is_users
from memprof.capture.holders import roots
from memprof.capture.holders.references import EACH, Mark, edges_of
from memprof.common.budget import time_limit
from memprof.recording.redact import redact_text
from memprof.sources import torch_private

SECONDS_ALLOWED = 2.0
LONGEST_PATH = 14
_NUMBER = re.compile(r"\d+")
_NUMBERED = re.compile(r"(?<=[.\[])\d+")  # layers and positions, which are listed as one
_NUMBERED_SIBLINGS = 4
_CARRIED_GRAPHS = 4  # so few graphs are carried state, such as an LSTM's, and no history
_OPAQUE = (
    types.ModuleType,
    types.CodeType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    types.WrapperDescriptorType,
    types.MethodDescriptorType,
    property,
    enum.Enum,
    re.Pattern,
    str,
    int,
    float,
)
_SKIP, _TENSOR, _CLASS, _FUNCTION, _OBJECT = range(5)


class Key(NamedTuple):
    scope: str
    path: str


@dataclass
class Held:
    """What one holder keeps alive on one device."""

    bytes: int = 0
    tensors: int = 0
    nodes: int = 0
    traits: set[str] = field(default_factory=set)
    fill: float | None = None
    addresses: list[int] = field(default_factory=list)
    shapes: Counter[tuple[int, ...]] = field(default_factory=Counter)  # bytes by shape
    path: str = ""
    graphs: int = 0  # tensors that have one
    graph_bytes: int = 0
    unused_bytes: int = 0  # of storages that only a small view keeps alive

    def add(self, other: "Held") -> None:
        for name in ("bytes", "tensors", "nodes", "graphs", "graph_bytes", "unused_bytes"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.traits |= other.traits
        self.addresses += other.addresses
        self.shapes += other.shapes


@dataclass
class HeapScan:
    """Numbers and names only: it refers to no object of the program's."""

    holders: dict[str, dict[Key, Held]]  # by device name
    reached: dict[tensors.StorageKey, int]  # with the models' own state
    library_modules: set[str]
    complete: bool
    only_in_graphs: set[tensors.StorageKey] = field(default_factory=set)
    only_in_unused: dict[tuple[str, str], list[tensors.StorageKey]] = field(default_factory=dict)


# (parent, text, mark, depth); a root's parent is its scope.
_Path = tuple[Any, str, Mark, int]


OnTensor = Callable[[tensors.StorageKey, Any, str | None], None]


def scan_heap(
    state: ModelState,
    library_modules: set[str] | None,
    on_tensor: OnTensor | None = None,
    unused: frozenset[tuple[str, str]] = frozenset(),
    finished: Iterable[types.FrameType] = (),
) -> HeapScan:
    """Library modules are many, so only the named ones are searched; None searches them all.

    `on_tensor` gets each storage's first tensor, and its holder unless that is a graph. The
    `unused` variables are searched last, so they get only what nothing else holds. `finished`
    frames are those that an exception has left.
    """
    walk = _Walk(state, on_tensor)
    frames = [*roots.running_frames(), *finished]
    walk.seen.update(map(id, [*frames, *roots.module_namespaces(), sys.modules]))
    with torch_private.no_torch_function():
        variables = list(roots.users_roots(frames))
        last = [root for root in variables if root[:2] in unused]
        walk.follow(root for root in variables if root[:2] not in unused)
        walk.follow(roots.framework_roots(frames))
        del frames[:]  # the innermost holds this very list
        known = {key.scope for held in walk.holders.values() for key in held}
        if library_modules is None or library_modules:
            walk.follow(roots.library_roots(library_modules), into_library_classes=True)
        found = {key.scope for held in walk.holders.values() for key in held} - known
        walk.follow_graphs()
        only_in_unused = {}
        for root in last:
            before = len(walk.reached)
            walk.follow([root])
            walk.follow_graphs()
            if len(walk.reached) > before:
                only_in_unused[root[:2]] = list(walk.reached)[before:]
    holders = {device: _finished(held, state) for device, held in walk.holders.items()}
    return HeapScan(holders, walk.reached, found, walk.complete, walk.in_graphs, only_in_unused)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Objects made by the scan would start a collection, and free what is being counted."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Walk:
    """One breadth-first walk over the program's objects."""

    def __init__(self, state: ModelState, on_tensor: OnTensor | None) -> None:
        self.in_graphs: set[tensors.StorageKey] = set()
        self._on_tensor = on_tensor
        self.holders: dict[str, dict[Key, Held]] = {}
        self.reached = {key: n for key, n in state.storages.items() if key not in state.may_leak}
        self.seen: set[int] = set()
        self.complete = True
        self._foreign = state.foreign
        self._alive: list[Any] = []  # so that no id in `seen` is reused
        self._kinds: dict[int, int] = {}
        self._graphs: list[tuple[int, Any, _Path, str]] = []
        self._into_library_classes = False
        self._moves = 0
        self._deadline = time.thread_time() + time_limit(SECONDS_ALLOWED)

    def follow(self, starts: Iterable[roots.Root], into_library_classes: bool = False) -> None:
        self._into_library_classes = into_library_classes
        named = ((value, (scope, name, None, 0)) for scope, name, value in starts)
        self._drain(deque(item for item in named if self._claim(item[0])))
        self._into_library_classes = False

    def follow_graphs(self) -> None:
        """Oldest graph first, so that a chain of steps is blamed on the variable carrying it."""
        self._graphs.sort(key=lambda graph: graph[0])
        for _, root, path, device in self._graphs:  # grows as graphs lead to more tensors
            held, pending = self._held(device, path), [root]
            held.graphs += id(root) not in self.seen
            while pending and self._has_time():
                node = pending.pop()
                if node is None or id(node) in self.seen:
                    continue
                self.seen.add(id(node))
                self._alive.append(node)
                held.nodes += 1
                pending += [parent for parent, _ in node.next_functions]
                kept = [*torch_private.saved_by(node), *instance_dict(node).values()]
                if tensors.writes_gradient(node):
                    kept.append(node.variable)
                self._drain(
                    deque((item, path) for item in kept if self._claim(item)), via_graph=True
                )
        self._graphs = []

    def _claim(self, value: Any) -> bool:
        """True, once, for an object that may lead to tensors."""
        kind = self._kinds.get(id(type(value)))
        if kind is None:
            kind = self._kinds[id(type(value))] = _kind_of(type(value))
        if kind == _SKIP or id(value) in self.seen:
            return False
        if kind == _FUNCTION and not _may_hold_state(value):
            return False
        if kind == _CLASS and not (self._into_library_classes or _is_users_class(value)):
            return False
        self.seen.add(id(value))
        self._alive.append(value)
        return True

    def _drain(self, queue: deque[Any], via_graph: bool = False) -> None:
        while queue and self._has_time():
            value, path = queue.popleft()
            try:
                is_tensor = self._kinds[id(type(value))] == _TENSOR
                edges = self._count(value, path, via_graph) if is_tensor else edges_of(value)
            except (RuntimeError, ReferenceError, TypeError, AttributeError, ValueError):
                continue  # changed by another thread, or not what its type promises
            last: tuple[Any, ...] = ()
            for text, child, mark in edges:
                if self._claim(child):
                    if not last or last[0] is not text or last[1] != mark:
                        last = (text, mark, path if via_graph else _extended(path, text, mark))
                    queue.append((child, last[2]))

    def _count(self, tensor: Any, path: _Path, via_graph: bool) -> list[tuple[str, Any, Mark]]:
        for storage in tensors.storages_of(tensor):
            key = tensors.key_of(storage)
            if key not in self.reached:
                size = self.reached[key] = storage.nbytes()
                held = self._held(key[0], path)
                held.bytes += size
                held.tensors += 1
                held.addresses.append(key[1])
                if self._on_tensor is not None:
                    self._on_tensor(key, tensor, None if via_graph else held.path)
                if via_graph:
                    held.graph_bytes += size
                    self.in_graphs.add(key)
                elif not tensor.is_nested:
                    held.shapes[tuple(tensors.shape_of(tensor))] += size
                    held.unused_bytes += max(size - tensors.own_bytes(tensor), 0)
        if (node := tensors.grad_fn_of(tensor)) is not None:
            order = torch_private.node_order(node)
            self._graphs.append((order, node, path, tensors.device_name(tensor)))
        edges: list[tuple[str, Any, Mark]] = [
            (".grad", None if id(tensor) in self._foreign else tensors.grad_of(tensor), None),
            (".<hooks>", torch_private.tensor_hooks(tensor), "tensor_hook"),
        ]
        return edges + [(f".{name}", item, None) for name, item in instance_dict(tensor).items()]

    def _held(self, device: str, path: Any) -> Held:
        texts, marks = [], []
        while type(path) is tuple:
            path, text, mark, _ = path
            texts.append(text)
            marks.append(mark)
        holders, key = self.holders.setdefault(device, {}), Key(path, "".join(reversed(texts)))
        if key not in holders:
            fill = next((mark for mark in marks if type(mark) is float), None)
            holders[key] = Held(traits={m for m in marks if type(m) is str}, fill=fill)
            if self._on_tensor is not None:
                holders[key].path = redact_text(_NUMBERED.sub("*", key.path)[:300])
        return holders[key]

    def _has_time(self) -> bool:
        self._moves += 1
        if self.complete and not self._moves % 256 and time.thread_time() > self._deadline:
            self.complete = False
        return self.complete


def _kind_of(kind: type) -> int:
    if issubclass(kind, tensors.Tensor):
        return _TENSOR
    if issubclass(kind, type):
        return _CLASS
    if kind is types.FunctionType:
        return _FUNCTION
    module = class_vars(kind).get("__module__")
    is_ours = type(module) is str and module.startswith("memprof.")
    return _SKIP if is_ours or kind is type(None) or issubclass(kind, _OPAQUE) else _OBJECT


def _may_hold_state(function: types.FunctionType) -> bool:
    """Most do not, and libraries have a hundred thousand of them."""
    has_defaults = function.__defaults__ or function.__kwdefaults__
    return bool(function.__closure__ or has_defaults or function.__dict__)


def _is_users_class(kind: type) -> bool:
    module = class_vars(kind).get("__module__")
    if type(module) is not str or module == "__main__":
        return module is not None
    file = instance_dict(sys.modules.get(module)).get("__file__")
    return type(file) is str and is_users(file)


def _extended(path: _Path, text: str, mark: Mark) -> _Path:
    """A linked list's nodes, and anything else that repeats, share one path."""
    if (not text and mark is None) or path[3] >= LONGEST_PATH:
        return path
    repeats, ancestor = 0, path
    while type(ancestor) is tuple and ancestor[1] == text:
        repeats, ancestor = repeats + 1, ancestor[0]
    if repeats >= (3 if text == EACH else 1):
        return path
    return (path, text, mark, path[3] + 1)


def _finished(holders: dict[Key, Held], state: ModelState) -> dict[Key, Held]:
    """Fold `cache_1`, `cache_2` and so on into `cache_*`, and name what the tensors look like."""
    patterns = {key: Key(key.scope, _NUMBER.sub("*", key.path)) for key in holders}
    siblings = Counter(patterns.values())
    folded: dict[Key, Held] = {}
    for key, held in holders.items():
        key = patterns[key] if siblings[patterns[key]] >= _NUMBERED_SIBLINGS else key
        if key in folded:
            folded[key].add(held)
        else:
            folded[key] = held
    for held in folded.values():
        if held.nodes and (2 * held.graph_bytes > held.bytes or held.nodes > held.tensors):
            held.traits.add("graph")
        if held.nodes and held.graphs <= _CARRIED_GRAPHS:
            held.traits.add("carried")
        if 2 * held.unused_bytes > held.bytes:
            held.traits.add("view")
        if _looks_like_weights(held, state):
            held.traits.add("weights")
    return {Key(key.scope, redact_text(key.path[:300])): held for key, held in folded.items()}


def _looks_like_weights(held: Held, state: ModelState) -> bool:
    matching = [size for shape, size in held.shapes.items() if shape in state.weight_shapes]
    return 2 * len(matching) > len(state.weight_shapes) > 1 and sum(matching) > 0.8 * held.bytes
