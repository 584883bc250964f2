"""The backward search: from an object that no walk reaches, to the nearest root or cycle.

It asks the collector who refers to what, and never runs it.
"""

import gc
import itertools
import sys
import time
import types
from collections import Counter, deque
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Any

from memprof.capture.core import tensors
from memprof.capture.core.attributes import (
    class_name,
    class_vars,
    instance_dict,
    referred_instances,
)
from memprof.capture.heap import kinds, roots
from memprof.capture.heap.anchors import Anchor, global_anchor, object_anchor, unnamed_anchor
from memprof.capture.heap.bulk import Many
from memprof.capture.heap.references import edges_of, label_of
from memprof.common.budget import time_limit
from memprof.sources import torch_private

SECONDS_ALLOWED = 1.0
MOST_BLOCKS = 10_000_000  # of Python's; one pass over more objects would be too long a pause
MOST_LEVELS = 24
WIDEST_LEVEL = 8
MOST_OBJECTS = 2000  # in a search for a loop
MOST_TENSORS = 20_000  # among which a sample is chosen
_ALIVE = (type, types.ModuleType, types.CodeType)
_PLUMBING = (dict, list, tuple, types.CellType, types.TracebackType, types.MethodType)


@dataclass
class Keeper:
    """What keeps an object alive. Both are empty if the search gave up."""

    anchors: list[Anchor] = field(default_factory=list)  # from which a walk reaches it
    cycle: str | None = None  # as code, such as `View.partner.partner`


def new_deadline() -> float:
    return time.thread_time() + time_limit(SECONDS_ALLOWED)


def keeper_of_unreached(
    device: str,
    reached: Container[tensors.StorageKey],
    recent: Container[int],
    attempt: int,
    is_garbage: bool,
) -> Keeper | None:
    """Searches from a tensor that a scan has not `reached`. Returns None if none is left to try.

    Each `attempt` takes another size of tensor, the one that adds up to most first. Those at
    addresses that are known to be `recent` go before the others.
    """
    if sys.getallocatedblocks() > MOST_BLOCKS:
        return None
    with torch_private.no_torch_function():
        deadline = new_deadline()
        samples, recent_samples = _unreached_samples(device, reached, recent)
        samples = samples[attempt : attempt + 1]
        keeper = keeper_of(samples, deadline, is_garbage) if samples else None
    if keeper is not None and recent and attempt >= recent_samples:
        keeper.cycle = None  # old garbage explains no growth
    return keeper


def keeper_of(box: list[Any], deadline: float, is_garbage: bool = False) -> Keeper:
    """Searches from the one object in `box`. No other container of the caller's may hold it.

    If the collector has shown that there `is_garbage`, a loop may also lead away from the object.
    """
    graph = _Referrers(box.pop())
    graph.search(deadline)
    if graph.variable is not None:
        return Keeper(_anchors_along(graph.chain(), global_anchor(*graph.variable)))
    if graph.top is None or is_garbage:
        for among in (graph.found, None) if is_garbage else (graph.found,):
            loops = (_loop_from(value, among) for value in _best_names_first(graph.found))
            if loop := next(filter(None, loops), None):
                return Keeper(cycle=loop)
    chain = graph.chain()
    return Keeper(_anchors_along(chain, unnamed_anchor(chain[0])) if chain else [])


class _Referrers:
    """What refers to one object, level by level. Only `found` refers to the program's objects."""

    def __init__(self, start: Any) -> None:
        self.found = {id(start): start}
        self.top: int | None = None  # a module's global, or else one that nothing refers to
        self.variable: tuple[str, str] | None = None  # that global's module and name
        self._below: dict[int, int] = {}  # for each, the one that it was found to refer to

    def search(self, deadline: float) -> None:
        namespaces = {id(namespace): namespace for namespace in roots.module_namespaces()}
        level = list(self.found)
        for _ in range(MOST_LEVELS):
            referrers = self._referrers_of(level)
            modules = [namespaces[key] for key in referrers if key in namespaces]
            if self._find_variable(modules, level) or self._find_class_attribute(level):
                return
            referred, above = set[int](), list[int]()
            for key, referrer in referrers.items():
                its = set(level).intersection(map(id, gc.get_referents(referrer)))
                referred |= its
                is_new = its and key not in self.found and key not in namespaces
                if is_new and len(above) < WIDEST_LEVEL and not kinds.is_a_tools(type(referrer)):
                    self.found[key], self._below[key] = referrer, min(its, key=level.index)
                    above.append(key)
            referrers.clear()
            if self.top is None:
                self.top = next((key for key in level if key not in referred), None)
            level = above
            if not level or time.thread_time() > deadline:
                return

    def chain(self) -> list[Any]:
        """Returns the objects from the top down to the first."""
        chain, key = [], self.top
        while key is not None:
            chain.append(self.found[key])
            key = self._below.get(key)
        return chain

    def _referrers_of(self, level: list[int]) -> dict[int, Any]:
        targets = tuple(map(self.found.__getitem__, level))
        ours = {id(targets), id(self.found), *map(id, roots.running_frames())}
        return {id(each): each for each in gc.get_referrers(*targets) if id(each) not in ours}

    def _find_variable(self, modules: list[dict[str, Any]], level: list[int]) -> bool:
        """Looks for a module's global that refers to it.

        Of several modules that import one thing, the shortest name is the public one.
        """
        names = [
            (module["__name__"], name, id(value))
            for module in modules
            if type(module.get("__name__")) is str and module["__name__"] in sys.modules
            for name, value in list(module.items())
            if id(value) in level and type(name) is str
        ]
        if names:
            module, name, self.top = min(names, key=lambda entry: (len(entry[0]), entry))
            self.variable = module, name
        return bool(names)

    def _find_class_attribute(self, level: list[int]) -> bool:
        """Looks for a class that holds it, in the module that defines its type.

        Many libraries may point at one registry, as all loggers do. This name blames none of them.
        """
        for key in level:
            home = class_vars(type(self.found[key])).get("__module__")
            module = sys.modules.get(home) if type(home) is str else None
            for name, value in list(instance_dict(module).items()):
                if issubclass(type(value), type) and key in map(id, class_vars(value).values()):
                    self.top, self.variable = id(value), (str(home), name)
                    self.found[id(value)], self._below[id(value)] = value, key
                    return True
        return False


def _anchors_along(chain: list[Any], top: Anchor) -> list[Anchor]:
    """Returns `top`, and one more wherever a walk would not find the next link by itself."""
    anchors, path, at = [top], top.name, 0
    while at + 1 < len(chain):
        later = {id(value): position for position, value in enumerate(chain) if position > at}
        links = [(later[id(c)], text) for text, c in _children_of(chain[at]) if id(c) in later]
        if links and kinds.kind_of(type(chain[at])) != kinds.SKIP:
            at, text = max(links)
            path += text
        else:
            at += 1
            path += f".<{class_name(type(chain[at]))}>"
            anchors.append(object_anchor(top.scope, path, chain[at]))
    return anchors


def _unreached_samples(
    device: str, reached: Container[tensors.StorageKey], recent: Container[int]
) -> tuple[list[Any], int]:
    """Returns a tensor of each of the sizes that add up to most, and how many are `recent`."""
    shares: Counter[tuple[bool, int]] = Counter()
    examples: dict[tuple[bool, int], list[Any]] = {}
    found = referred_instances(tensors.Tensor)
    for value in found[:: len(found) // MOST_TENSORS + 1]:
        for key, size in tensors.sizes_of([value]).items():
            if key[0] == device and key not in reached:
                group = (key[1] in recent, size.bit_length())
                shares[group] += size
                examples.setdefault(group, []).append(value)
    groups = sorted(shares, key=lambda group: (group[0], shares[group]), reverse=True)[:3]
    # One from the middle: the newest may still be on its way, and the oldest may be another's.
    samples = [examples[group][len(examples[group]) // 2] for group in groups]
    return samples, sum(is_recent for is_recent, _ in groups)


def _best_names_first(found: dict[int, Any]) -> list[Any]:
    values = list(itertools.islice(found.values(), 64))
    return sorted(
        values,
        key=lambda v: (type(v) in _PLUMBING, type(v) is types.FrameType, tensors.is_tensor(v)),
    )


def _loop_from(start: Any, among: dict[int, Any] | None) -> str | None:
    queue = deque([(start, label_of(start))])
    seen = set(map(id, roots.module_namespaces())) if among is None else set()
    limit = len(seen) + MOST_OBJECTS
    while queue and len(seen) < limit:
        value, path = queue.popleft()
        for text, child in _children_of(value):
            if child is start:
                return path + text
            leads_on = not issubclass(type(child), _ALIVE) if among is None else id(child) in among
            if leads_on and id(child) not in seen:
                seen.add(id(child))
                queue.append((child, path + text))
    return None


def _children_of(value: Any) -> Iterator[tuple[str, Any]]:
    for text, child, _ in edges_of(value):
        for item in child.items() if type(child) is Many else (child,):
            yield text, item
