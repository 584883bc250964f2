"""What one object refers to, with the code that would reach each thing.

No property, `__getattr__`, `__iter__`, `__repr__` or `__hash__` of the user's is ever run.
"""

import dis
import functools
import gc
import re
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from memprof.capture.core.attributes import attributes_of, class_name, class_vars, instance_dict
from memprof.capture.core.tensors import is_atom, is_tensor
from memprof.sources import torch_private

# What a reference says of all that it leads to: a trait, or how full a bounded container is.
Mark = str | float | None
Edge = tuple[str, Any, Mark]

EACH = "[*]"
_NAMED_KEYS = 32
_NAMED_POSITIONS = 3
_LARGE = 256
_FIELD = re.compile(r"[A-Za-z_][A-Za-z_ -]{0,39}")  # with digits or dots, a key is data
_BOUND = re.compile(
    r"_?(capacity|limit|maxlen|max_?(size|items|entries|samples|history)"
    r"|(buffer|memory|queue|bank|cache|window|pool|history)_?(size|capacity|limit))"
)
_OPTIMIZED = 0x1  # inspect.CO_OPTIMIZED
_traceback_of = vars(BaseException)["__traceback__"].__get__
_LruCache = type(functools.lru_cache(len))
_EMPTIABLE = (dict, set, OrderedDict)
_CONTAINERS = (list, tuple, deque, set, frozenset)


def locals_of(frame: types.FrameType) -> list[tuple[str, Any]]:
    """A function's variables, leaving nothing behind.

    Before Python 3.13, `f_locals` is a copy that stays on the frame and keeps its values alive.
    It is also what `locals()` returns, so a function that uses that is left alone.
    """
    code = frame.f_code
    if not code.co_flags & _OPTIMIZED:
        return []
    if sys.version_info >= (3, 13):
        return list(frame.f_locals.items())
    if "locals" in code.co_names and _calls_locals(code):
        return []
    snapshot = frame.f_locals
    variables = list(snapshot.items())
    if sys.getrefcount(snapshot) <= 3:  # else a debugger holds it
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return variables


@functools.lru_cache(maxsize=256)
def _calls_locals(code: types.CodeType) -> bool:
    return any(
        (i.opname, i.argval) == ("LOAD_GLOBAL", "locals") for i in dis.get_instructions(code)
    )


def edges_of(value: Any) -> Iterable[Edge]:
    kind = type(value)
    if kind is dict:
        return _dict_edges(value)
    if kind is list or kind is tuple:
        return _item_edges(value, kind)
    if issubclass(kind, torch.nn.Module):
        return _module_edges(value)
    if kind is types.FunctionType:
        return _function_edges(value)
    if kind is types.MethodType:
        return [(".__self__", value.__self__, None), ("", value.__func__, None)]
    if issubclass(kind, type):
        return [(f".{name}", item, None) for name, item in list(class_vars(value).items())]
    if kind is types.FrameType:
        return [(f'.f_locals["{name}"]', item, None) for name, item in locals_of(value)]
    if kind is types.TracebackType:
        return [(".tb_frame", value.tb_frame, None), ("", value.tb_next, None)]
    if kind is types.GeneratorType and value.gi_frame is not None and not value.gi_running:
        return [(".gi_frame", value.gi_frame, None)]
    if kind is _LruCache:
        info = value.cache_info()
        mark = info.currsize / info.maxsize if info.maxsize else "lru_cache"
        return [(".<cache>", item, mark) for item in gc.get_referents(value)]
    if torch_private.is_saved_tensor(kind):
        return [("", item, None) for item in torch_private.contents_of_saved(value)]
    if issubclass(kind, np.ndarray):
        return [("", np.ndarray.base.__get__(value), "numpy")]
    return _object_edges(value, kind)


def _object_edges(value: Any, kind: type) -> list[Edge]:
    attributes = attributes_of(value)
    edges = _attribute_edges(attributes)
    if issubclass(kind, dict):
        return [*_dict_edges(value), *edges]
    for base in _CONTAINERS:
        if issubclass(kind, base):
            return [*_item_edges(value, base), *edges]
    if issubclass(kind, BaseException):
        edges.append((".__traceback__", _traceback_of(value), "traceback"))
    if issubclass(kind, (BaseException, functools.partial)) or not attributes:
        # Written in C: only the collector knows what it holds.
        edges += [("", item, None) for item in gc.get_referents(value) if item is not kind]
    return edges


def _attribute_edges(attributes: list[tuple[str, Any]], mark: Mark = None) -> list[Edge]:
    bound = max((v for n, v in attributes if type(v) is int and _BOUND.fullmatch(n)), default=0)
    return [
        (f".{name}", item, (bound and _fill(item, bound)) or mark)
        for name, item in attributes
        if not is_atom(item)
    ]


def _fill(container: Any, bound: int) -> float | None:
    """A container beside an attribute such as `capacity` is taken to stop growing there."""
    for base in (dict, list, deque):
        if issubclass(type(container), base) and (size := base.__len__(container)) <= bound:
            return size / bound
    return None


def _module_edges(module: Any) -> list[Edge]:
    tables = instance_dict(module)
    is_metric = "_update_count" in tables  # torchmetrics
    edges: list[Edge] = []
    plain = []
    for name, item in list(tables.items()):
        if type(item) is int:
            plain.append((name, item))
        elif is_atom(item) or (type(item) in _EMPTIABLE and not item):
            continue
        elif name in torch_private.MODULE_TABLES and issubclass(type(item), dict):
            for key, child in list(dict.items(item)):
                edges.append((f"[{key}]" if key.isdigit() else f".{key}", child, None))
        elif name.endswith("_hooks"):
            edges.append((f".{name}", item, "hook"))
        else:
            plain.append((name, item))
    return edges + _attribute_edges(plain, "metric" if is_metric else None)


def _function_edges(function: types.FunctionType) -> list[Edge]:
    edges: list[Edge] = [
        (f".<closure {name}>", item, None)
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        )
        for item in gc.get_referents(cell)
    ]
    if function.__defaults__:
        names = function.__code__.co_varnames[: function.__code__.co_argcount]
        defaults = zip(reversed(names), reversed(function.__defaults__), strict=False)
        edges += [(f".<default {name}>", item, "default") for name, item in defaults]
    for name, item in (function.__kwdefaults__ or {}).items():
        edges.append((f".<default {name}>", item, "default"))
    return edges + _attribute_edges(list(function.__dict__.items()))


def _dict_edges(mapping: Any) -> list[Edge]:
    items = list(dict.items(mapping))
    if len(items) > _LARGE and not _may_hold_tensors(items):
        return []
    is_record = len(items) <= _NAMED_KEYS
    edges: list[Edge] = []
    for key, item in items:
        if not is_atom(key):
            edges.append((EACH, key, "keyed"))
        if not is_atom(item):
            is_field = is_record and type(key) is str and _FIELD.fullmatch(key)
            edges.append((f'["{key}"]', item, None) if is_field else (EACH, item, "keyed"))
    return edges


def _item_edges(container: Any, base: Any) -> list[Edge]:
    items = container if type(container) in (list, tuple) else list(base.__iter__(container))
    if len(items) > _LARGE and not _may_hold_tensors(items):
        return []
    if base is tuple and len(items) <= _NAMED_POSITIONS:
        return [(f"[{at}]", item, None) for at, item in enumerate(items) if not is_atom(item)]
    mark: Mark = None
    if base is deque and (bound := deque.maxlen.__get__(container)):  # type: ignore[attr-defined]
        mark = len(items) / bound
    elif base is list and len(items) > 8 and items[-1] is None and items[-2] is None:
        mark = sum(item is not None for item in items) / len(items)  # made at its full length
    return [(EACH, item, mark) for item in list(items) if not is_atom(item)]


def _may_hold_tensors(items: Any) -> bool:
    """Probe a large container, so that a dataset of plain Python values costs nothing."""
    stride = len(items) // 8
    return any(_leads_on(item, 4) for item in (*items[::stride], *items[-2:]))


def _leads_on(value: Any, depth: int) -> bool:
    if is_atom(value):
        return False
    kind = type(value)
    if kind is np.ndarray:
        return is_tensor(value.base)
    if not depth or not (kind is dict or kind is list or kind is tuple):
        return True
    parts = list(value.values())[:16] if kind is dict else (*value[:8], *value[-1:])
    return any(_leads_on(part, depth - 1) for part in parts)


def label_of(value: Any) -> str:
    """A name for an object that no variable refers to."""
    if type(value) is types.FunctionType:
        return value.__name__
    if type(value) is types.FrameType:
        return f"{value.f_code.co_name}()"
    return class_name(value if issubclass(type(value), type) else type(value))
