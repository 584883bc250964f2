"""Every private torch name that the profiler uses, each with a fallback for when it is gone."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])


@functools.cache
def _find(path: str) -> Any:
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), torch)


# Autograd


def backward_entries() -> list[tuple[Any, str]]:
    """Where every backward pass goes through; failing that, the public ways in."""
    if _find("autograd._engine_run_backward"):
        return [(torch.autograd, "_engine_run_backward")]
    return [(torch.autograd, "backward"), (torch.autograd, "grad")]


def node_order(node: Any) -> int:
    """Rises with each autograd node made."""
    try:
        return node._sequence_nr()
    except (AttributeError, RuntimeError):
        return 0


@functools.cache
def _saved_names(node_type: type) -> tuple[str, ...]:
    return tuple(name for name in dir(node_type) if name.startswith("_raw_saved_"))


def saved_by(node: Any) -> Iterator[Any]:
    """What a node saved, still packed: unpacking would run hooks and recompute checkpoints."""
    for name in _saved_names(type(node)):  # type: ignore[arg-type]
        try:
            saved = getattr(node, name)
        except RuntimeError:  # freed by backward
            continue
        for item in saved if isinstance(saved, tuple) else (saved,):
            yield from contents_of_saved(item)


def is_saved_tensor(kind: type) -> bool:
    return kind is _find("_C._autograd.SavedTensor")


def contents_of_saved(saved: Any) -> Iterator[Any]:
    with contextlib.suppress(AttributeError, RuntimeError):
        yield saved.data
        yield saved.unpack_hook


def profiler_sees_python() -> bool:
    """Whether `torch.profiler` is recording every Python call, as with `with_stack=True`."""
    is_on = _find("autograd._profiler_enabled")
    return sys.getprofile() is not None and is_on is not None and is_on()


# Tensors and modules


def no_torch_function() -> contextlib.AbstractContextManager[Any]:
    """Keeps tensor subclasses and modes from seeing, or answering, memprof's questions."""
    return (_find("_C.DisableTorchFunction") or contextlib.nullcontext)()


def version_of(tensor: Any) -> int | None:
    """Rises with each change in place."""
    with no_torch_function():
        return getattr(tensor, "_version", None)


def tensor_hooks(tensor: Any) -> Any:
    descriptor = _find("Tensor._backward_hooks")
    return descriptor.__get__(tensor) if descriptor else None


def local_shard(attributes: dict[str, Any]) -> Any:
    """From a tensor's own attributes: this rank's part of a DTensor, else None."""
    return attributes.get("_local_tensor")


SPARSE_COO_PARTS = ("_indices", "_values")  # the public ones refuse an uncoalesced tensor
MODULE_TABLES = ("_modules", "_parameters", "_buffers")  # their keys read as attributes
MODULE_CALL = "_call_impl"  # the function whose frame has a running module as `self`


# torch.compile

_COMPILED_CHILD = "_orig_mod"


def inside_compiled(module: Any) -> Any:
    """The module that `torch.compile` wrapped, or this one if it is no such wrapper."""
    return dict(torch.nn.Module.named_children(module)).get(_COMPILED_CHILD, module)


def without_compiled_wrappers(path: str) -> str:
    return ".".join(part for part in path.split(".") if part != _COMPILED_CHILD)


def never_compiled(function: F) -> F:
    """Dynamo leaves this function's own frame alone, without the graph break of `disable`."""
    frames = _find("_C._dynamo.eval_frame")
    with contextlib.suppress(AttributeError, TypeError):
        if hasattr(frames, "set_code_exec_strategy"):
            strategy = frames._FrameExecStrategy(
                frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
            )
            frames.set_code_exec_strategy(function.__code__, strategy)
        else:
            frames.skip_code(function.__code__)
    return function


# Takes Dynamo's frame callback (None turns it off) and returns the one before.
swap_compile_callback: Callable[[Any], Any] = _find(
    "_C._dynamo.eval_frame.set_eval_frame"
) or never_compiled(lambda callback: None)


# CUDA


def cuda_peak_calls() -> list[tuple[Any, str, str]]:
    """The (owner, stats, reset) calls behind torch.cuda's peaks, then torch.accelerator's."""
    pairs = [
        (torch._C, "_cuda_memoryStats", "_cuda_resetPeakMemoryStats"),
        (torch._C, "_accelerator_getDeviceStats", "_accelerator_resetPeakStats"),
    ]
    present = [pair for pair in pairs if all(hasattr(pair[0], name) for name in pair[1:])]
    return present if pairs[0] in present else []


def cuda_history_is_on() -> bool:
    """True also when torch cannot say, since the user's history must never be displaced."""
    try:
        return torch._C._cuda_isHistoryEnabled()
    except (AttributeError, RuntimeError):
        return True


def cuda_history_calls() -> list[tuple[Any, str]]:
    names = (
        "_cuda_record_memory_history",
        "_cuda_record_memory_history_legacy",
        "_cuda_isHistoryEnabled",
    )
    return [(torch._C, name) for name in names if hasattr(torch._C, name)]


def set_cuda_history(on: bool) -> bool:
    try:
        record = torch.cuda.memory._record_memory_history
        if on:
            record(enabled="state", context="state", stacks="python", max_entries=1)
        else:
            record(enabled=None, context=None, stacks="python")
    except (AttributeError, RuntimeError, TypeError):
        return False
    return True


def cuda_segments() -> list[dict[str, Any]]:
    try:
        try:
            return torch.cuda.memory_snapshot(include_traces=False)
        except TypeError:
            return torch.cuda.memory_snapshot()
    except (AttributeError, RuntimeError):
        return []


def cuda_snapshot() -> dict[str, Any] | None:
    """What `_dump_snapshot` would pickle."""
    try:
        return torch.cuda.memory._snapshot()
    except (AttributeError, RuntimeError):
        return None
