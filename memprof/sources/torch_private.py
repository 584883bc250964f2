"""Every private torch name that the profiler uses, each with a fallback for when it is gone."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])
_MOST_PRUNED = 256  # a larger cache is mostly alive, and torch prunes it now and then


@functools.cache
def _find(path: str) -> Any:
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), torch)


# Autograd


def backward_entries() -> list[tuple[Any, str]]:
    """Returns where every backward pass goes through; failing that, the public ways in."""
    if _find("autograd._engine_run_backward"):
        return [(torch.autograd, "_engine_run_backward")]
    return [(torch.autograd, "backward"), (torch.autograd, "grad")]


def node_order(node: Any) -> int:
    """Rises with each autograd node made."""
    try:
        return node._sequence_nr()
    except (AttributeError, RuntimeError):
        return 0


def next_node_order() -> int:
    """Returns what `node_order` will give for this thread's next node."""
    peek = _find("autograd._get_sequence_nr")
    return peek() if peek else 0


@functools.cache
def _saved_names(node_type: type) -> tuple[str, ...]:
    return tuple(name for name in dir(node_type) if name.startswith("_raw_saved_"))


def saved_by(node: Any) -> Iterator[Any]:
    """Yields what a node saved, still packed: unpacking would run hooks and recompute
    checkpoints.
    """
    for _, contents in saved_by_name(node):
        yield from contents


def saved_by_name(node: Any) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """Yields what a node saved: the operator's name for it, its data and its unpacking hook."""
    for name in _saved_names(type(node)):  # type: ignore[arg-type]
        try:
            saved = getattr(node, name)
        except RuntimeError:  # freed by backward
            continue
        for item in saved if isinstance(saved, tuple) else (saved,):
            yield name.removeprefix("_raw_saved_"), (*contents_of_saved(item), None, None)[:2]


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


def unwaited_collectives() -> int:
    """Returns how many functional collectives c10d keeps, with their tensors, until a wait."""
    count = _find("_C._distributed_c10d._get_work_registry_size")
    return count() if count else 0


# Tensors and modules


# Keeps tensor subclasses and modes from seeing, or answering, memprof's questions.
no_torch_function: Callable[[], contextlib.AbstractContextManager[Any]] = (
    _find("_C.DisableTorchFunction") or contextlib.nullcontext
)


def no_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    """Keeps a `TorchDispatchMode` from seeing the few operators that memprof runs."""
    return (_find("_C._DisableTorchDispatch") or contextlib.nullcontext)()


def forget_freed_shared_storages() -> None:
    """Prunes torch's cache of the storages that came from other processes.

    In older torch its weak references keep ours from being told that one was freed.
    """
    cache = _find("multiprocessing.reductions.shared_cache")
    if cache is not None and len(cache) < _MOST_PRUNED and cache.lock.acquire(blocking=False):
        try:
            cache.free_dead_references()
        finally:
            cache.lock.release()


def version_of(tensor: Any) -> int | None:
    """Rises with each change in place."""
    descriptor = _find("Tensor._version")
    with no_torch_function():
        return descriptor.__get__(tensor) if descriptor and tensor is not None else None


def alone_keeps_storage(tensor: Any) -> bool:
    """Whether no other tensor, variable or graph keeps this one's storage. False if unknown."""
    if _find("_C._storage_Use_Count") is None:
        return False
    # The counts differ between versions, so they are compared with those of a fresh tensor.
    with torch.inference_mode(False), no_dispatch_modes():
        fresh = torch.empty(2, device="meta")
        fresh = fresh if tensor._base is None else fresh[:1]
    return _references(tensor) == _references(fresh)


def is_held_natively(tensor: Any) -> bool:
    """Whether a graph, or other C++ code, refers to this very tensor. True if unknown."""
    count = _find("Tensor._use_count")
    return count is None or count(tensor) > 1


def _references(tensor: Any) -> tuple[int, ...]:
    storage, base = tensor.untyped_storage(), tensor._base
    to_base = () if base is None else (base._use_count(), sys.getrefcount(base))
    return _find("_C._storage_Use_Count")(storage._cdata), *to_base


def tensor_hooks(tensor: Any) -> Any:
    descriptor = _find("Tensor._backward_hooks")
    return descriptor.__get__(tensor) if descriptor else None


LOCAL_SHARD = "_local_tensor"  # the attribute with this rank's part of a DTensor
LEGACY_SAVE = "torch.serialization", ("_legacy_save",)
SAVE_FUNCTIONS = {  # by module
    "torch.serialization": ("_save",),
    "torch.distributed.checkpoint.state_dict_saver": (
        "_stateful_to_state_dict",
        "_save_state_dict",
    ),
}
FLAT_PARAMETER_SHARD = "_local_shard"  # and of FSDP1's flat parameter
PARAMETER_MARK = "_is_param"
SPARSE_COO_PARTS = ("_indices", "_values")  # the public ones refuse an uncoalesced tensor
MODULE_TABLES = ("_modules", "_parameters", "_buffers")  # their keys read as attributes
MODULE_CALL = "_call_impl"  # the function whose frame has a running module as `self`
MODULE_MOVE = "_apply"  # behind `to()`, `cuda()` and `half()`, once for each submodule


def only_picks_call(call: Any) -> bool:
    """Whether a module's `__call__` does no more than pick the compiled or the plain call."""
    names = getattr(getattr(call, "__code__", None), "co_names", None)
    is_torchs = call is _find("nn.Module._wrapped_call_impl")
    return is_torchs and names == ("_compiled_call_impl", MODULE_CALL)


# torch.compile

WRAPPED_CHILDREN = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def autograd_is_compiled() -> bool:
    """Whether compiled autograd is on, under which Dynamo would trace a hook on a node."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(getattr(module, "compiled_autograd_enabled", False))


def without_wrappers(path: str) -> str:
    """Returns a module's path as the user wrote it, before compiling, FSDP1 or checkpointing."""
    return ".".join(part for part in path.split(".") if part not in WRAPPED_CHILDREN)


def never_compiled(function: F) -> F:
    """Has Dynamo leave this function's own frame alone, without the graph break of `disable`."""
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


_FAKE_MODE, _active_mode = _find("_C._TorchDispatchModeKey.FAKE"), _find("_C._get_dispatch_mode")
_count_modes = _find("_C._len_torch_dispatch_stack") or (lambda: 1)
_is_tracing = _find("_C._is_tracing") or torch.jit.is_tracing


@never_compiled
def is_being_traced() -> bool:
    """Whether code runs under TorchScript's tracer or on fake tensors, as in an export."""
    if _is_tracing():
        return True
    can_ask = _FAKE_MODE is not None and _active_mode is not None
    return can_ask and _count_modes() > 0 and _active_mode(_FAKE_MODE) is not None


# Takes Dynamo's frame callback (None turns it off) and returns the one before.
swap_compile_callback: Callable[[Any], Any] = _find(
    "_C._dynamo.eval_frame.set_eval_frame"
) or never_compiled(lambda callback: None)


# Allocators


def _bindings(*names: str) -> list[tuple[Any, str]]:
    return [(torch._C, name) for name in names if hasattr(torch._C, name)]


def peak_calls(kind: str, generic_first: bool = False) -> list[tuple[Any, str, str]]:
    """Returns the (owner, stats, reset) calls behind the peaks of `torch.<kind>` and
    torch.accelerator.

    memprof uses the first. There are none if the user could reach a peak by an unknown call.
    """
    own = (torch._C, f"_{kind}_memoryStats", f"_{kind}_resetPeakMemoryStats")
    generic = (torch._C, "_accelerator_getDeviceStats", "_accelerator_resetPeakStats")
    pairs = (generic, own) if generic_first else (own, generic)
    present = [pair for pair in pairs if len(_bindings(*pair[1:])) == 2]
    has_own_peaks = hasattr(getattr(torch, kind, None), "reset_peak_memory_stats")
    return present if own in present or not has_own_peaks else []


def empty_cache_calls() -> list[tuple[Any, str]]:
    return _bindings("_cuda_emptyCache", "_accelerator_emptyCache")


# The calls with which graph trees start to allocate in their private pool.
POOL_ENTRIES = (
    "torch._C",
    ("_cuda_beginAllocateCurrentThreadToPool", "_cuda_beginAllocateCurrentStreamToPool"),
)

# `torch.backends.cudnn.benchmark`, without the Python calls in front of it.
cudnn_benchmarks: Callable[[], bool] = _find("_C._get_cudnn_benchmark") or (
    lambda: torch.backends.cudnn.benchmark
)


def cublas_workspace_sizes() -> tuple[int, ...]:
    getters = _bindings("_cuda_getCublasWorkspaceSize", "_cuda_getCublasLtWorkspaceSize")
    return tuple(getattr(*getter)() for getter in getters)


def cuda_history_is_on() -> bool:
    """Whether history is on, or torch cannot say: the user's must never be displaced."""
    try:
        return torch._C._cuda_isHistoryEnabled()
    except (AttributeError, RuntimeError):
        return True


def cuda_history_calls() -> list[tuple[Any, str]]:
    return _bindings(
        "_cuda_record_memory_history",
        "_cuda_record_memory_history_legacy",
        "_cuda_isHistoryEnabled",
    )


def start_cuda_history(events: int) -> bool:
    """Keeps each new block's Python stack, and the last so many allocator events."""
    return _record_history(
        enabled="all" if events else "state",
        context="alloc" if events else "state",
        max_entries=max(events, 1),
    )


def stop_cuda_history() -> bool:
    return _record_history(enabled=None, context=None)


def _record_history(**options: Any) -> bool:
    try:
        record = torch.cuda.memory._record_memory_history
        if options["enabled"] and _records_pinned_memory(record):
            options["record_pinned_host_memory"] = True
        record(stacks="python", **options)
    except (AttributeError, RuntimeError, TypeError):
        return False
    return True


@functools.cache
def _records_pinned_memory(record: Callable[..., None]) -> bool:
    return "record_pinned_host_memory" in inspect.signature(record).parameters


def cuda_snapshot(with_events: bool) -> dict[str, Any] | None:
    """Returns what `_dump_snapshot` would pickle. Older versions cannot leave the events out."""
    try:
        if not with_events and _can_skip_events():
            return torch._C._cuda_memorySnapshot((0, 0, False))
        return torch.cuda.memory._snapshot()
    except (AttributeError, RuntimeError, TypeError):
        return None


@functools.cache
def _can_skip_events() -> bool:
    return "include_traces" in inspect.signature(torch.cuda.memory_snapshot).parameters


def cuda_block_frames(address: int) -> list[dict[str, Any]]:
    """Returns one block's stack, innermost first, without a snapshot.

    Older versions cannot tell it.
    """
    try:
        return torch.cuda.memory._allocation_traceback(address) or []
    except (AttributeError, RuntimeError):
        return []
