"""torch's CUDA calls, answered from the stand-in's devices.

The C bindings are replaced where possible, so that torch's own Python runs on top of them.
Libraries are still told that there is no GPU, since they would move tensors to it.
"""

import contextlib
import sys
import types

import torch

from memprof.allocator.blocks import DEFAULT_POOL
from standin.device import frame_entries


def _index(device=None, optional=False, allow_cpu=False):
    return device if isinstance(device, int) else torch.device(device or "cuda").index or 0


def _unless_a_library_asks(real, answer):
    def call():
        caller = sys._getframe(1).f_globals
        is_memprof = caller.get("__name__", "").startswith("memprof.")
        return answer() if is_memprof or "-packages" not in caller.get("__file__", "") else real()

    return call


def _memprof_is_calling():
    frame = sys._getframe()
    while frame.f_back is not None:
        module = frame.f_globals.get("__name__", "")
        passes_through = frame.f_code.co_name in ("reset", "stats", "history_call")
        if not (module.startswith(("torch", "standin", "contextlib")) or passes_through):
            return module.startswith("memprof.")
        frame = frame.f_back
    return False


class TorchCalls:
    def __init__(self, standin):
        self._standin = standin
        self.capturing = False
        self.has_uuid = True
        self.snapshots = 0

    def patches(self):
        standin, cuda = self._standin, torch.cuda
        bindings = {
            "_cuda_memoryStats": self._stats,
            "_cuda_resetPeakMemoryStats": self._reset_peaks,
            "_cuda_resetAccumulatedMemoryStats": self._reset_accumulated,
            "_cuda_emptyCache": self._empty_cache,
            "_cuda_memorySnapshot": self._snapshot,
            "_cuda_record_memory_history": self._record_history,
            "_cuda_record_memory_history_legacy": self._record_history_legacy,
            "_cuda_isHistoryEnabled": self._history_is_on,
            "_cuda_getAllocatorBackend": lambda: standin.backend,
            "_cuda_attach_out_of_memory_observer": self._attach_observer,
            "_cuda_setMemoryFraction": self._set_fraction,
            "_cuda_getMemoryFraction": lambda index: standin.devices[index].fraction or 1.0,
            "_cuda_hasPrimaryContext": self._has_context,
        }
        if hasattr(torch._C, "_accelerator_getDeviceStats"):
            bindings["_accelerator_getDeviceStats"] = self._stats
            bindings["_accelerator_resetPeakStats"] = self._reset_peaks
            bindings["_accelerator_isAllocatorInitialized"] = standin.is_initialized
            yield torch.accelerator.memory, "_get_device_index", _index
        for name, value in bindings.items():
            yield torch._C, name, value
        for owner, name, answer in [
            (cuda, "is_initialized", standin.is_initialized),
            (cuda, "device_count", lambda: len(standin.devices)),
            (torch.backends.cuda, "is_built", lambda: True),
        ]:
            yield owner, name, _unless_a_library_asks(getattr(owner, name), answer)
        yield cuda.memory, "is_initialized", standin.is_initialized
        yield cuda.memory, "_lazy_init", self._initialize
        yield cuda.memory, "_get_device_index", _index
        yield cuda.memory, "mem_get_info", self._mem_get_info
        yield cuda, "mem_get_info", self._mem_get_info
        yield cuda, "init", self._initialize
        yield cuda, "current_device", self._current_device
        yield cuda, "device", self._device_guard(cuda.device)
        yield cuda, "get_device_properties", self._properties
        yield cuda, "synchronize", self._synchronize
        yield cuda, "CUDAGraph", self._graph_class()

    def _forbid(self, what):
        if _memprof_is_calling():
            self._standin.violations.append(what)

    def _native_only(self, call):
        if self._standin.backend != "native":
            raise RuntimeError(f"{self._standin.backend} does not yet support {call}.")

    @contextlib.contextmanager
    def _device(self, index):
        with self._standin.current():
            if not (self._standin.initialized and 0 <= index < len(self._standin.devices)):
                raise RuntimeError("Invalid device argument")
            yield self._standin.devices[index]

    def _initialize(self):
        if not self._standin.is_initialized():
            self._forbid("initialized CUDA")
            self._standin.initialized = True

    def _use_context(self, device):
        if not device.has_context:
            self._forbid(f"created a context on cuda:{device.index}")
            device.has_context = True

    def _has_context(self, index):
        with self._standin.current():
            return self._standin.devices[index].has_context

    def _current_device(self):
        self._initialize()
        return 0

    def _device_guard(self, real):
        calls = self

        class Guard(real):
            def __init__(self, device):
                self.idx = _index(device)

            def __enter__(self):
                calls._initialize()
                with calls._device(self.idx) as device:
                    calls._use_context(device)

            def __exit__(self, *_):
                return False

        return Guard

    def _synchronize(self, device=None):
        self._forbid("synchronized")
        self._initialize()

    def _mem_get_info(self, index=None):
        self._initialize()
        with self._device(_index(index)) as device:
            self._use_context(device)
            return device.free_memory, device.total_memory

    def _properties(self, index=None):
        self._initialize()
        device = self._standin.devices[_index(index)]
        names = ("name", "total_memory", "uuid") if self.has_uuid else ("name", "total_memory")
        return types.SimpleNamespace(major=8, minor=0, **{n: getattr(device, n) for n in names})

    def _ask_driver(self, call):
        """cudaMallocAsync's counters are the driver's, and a pluggable allocator has none."""
        if self._standin.backend == "pluggable":
            self._native_only(call)
        if self._standin.backend != "native" and self.capturing:
            self._forbid("called the driver during graph capture")

    def _stats(self, index):
        self._ask_driver("getDeviceStats")
        with self._device(index) as device:
            return device.stats(self._standin.backend == "native")

    def _reset_peaks(self, index):
        self._ask_driver("resetPeakStats")
        with self._device(index) as device:
            if self._standin.backend != "native":
                self._use_context(device)
            device.reset_peaks()

    def _reset_accumulated(self, index):
        with self._device(index) as device:
            device.reset_accumulated()

    def _empty_cache(self):
        self._forbid("emptied the cache")
        with self._standin.current():
            for device in self._standin.devices:
                device.model.empty_cache()

    def _set_fraction(self, fraction, index):
        with self._device(index) as device:
            device.set_fraction(fraction)
        self._standin.update_hook()

    def _attach_observer(self, observer):
        self._initialize()
        self._native_only("attachOutOfMemoryObserver")
        self._standin.observers.append(observer)

    def _history_is_on(self):
        self._native_only("isHistoryEnabled")
        with self._device(0) as device:
            return device.trace is not None

    def _record_history(self, enabled, context, stacks, max_entries, *_):
        self._initialize()
        self._native_only("recordHistory")
        entries = {"all": max(max_entries, 1), "state": 1, None: 0}[enabled]
        with self._standin.current():
            for device in self._standin.devices:
                device.record_history(entries)
            self._standin.stacks = stacks if enabled and context else None
        self._standin.update_hook()

    def _record_history_legacy(self, enabled, context, max_entries, trace_context, cpp, *_):
        stacks = "all" if cpp else "python"
        self._record_history(
            "all" if enabled else None, context or trace_context, stacks, max_entries
        )

    def _snapshot(self, pool=None):
        self._native_only("snapshot")
        self.snapshots += 1
        with self._standin.current():
            devices = self._standin.devices
            traces = [d.trace if d.trace and (not pool or pool[-1]) else () for d in devices]
            return {
                "segments": [segment for device in devices for segment in device.segments()],
                "device_traces": [
                    [{**event, "frames": frame_entries(event["frames"])} for event in trace]
                    for trace in traces
                ],
                "allocator_settings": {"expandable_segments": devices[0].model.expandable},
            }

    def _graph_class(self):
        calls = self

        class CUDAGraph:
            """Capture runs the operators for real, in a private pool."""

            def capture_begin(self):
                with calls._device(0) as device:
                    calls.capturing, device.pool_id = True, (1, 0)

            def capture_end(self):
                with calls._device(0) as device:
                    calls.capturing, device.pool_id = False, DEFAULT_POOL

        return CUDAGraph
