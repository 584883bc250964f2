"""Feeds the process's real CPU allocations to modelled GPUs, and patches torch to show them."""

import contextlib
import ctypes
import gc
import os
import sys
import threading

import torch

import memprof
from memprof import torch_private
from memprof.allocator import OutOfMemory
from memprof.capture import stacks, tensors
from memprof.sources import cuda as cuda_source
from memprof.sources.cuda_peaks import PEAKS
from memprof.sources.host import Host
from standin import shim
from standin.backward import SERVING, ThreadedEngine
from standin.calls import TorchCalls
from standin.device import Device
from standin.driver import Driver

HERE = os.path.dirname(__file__)
HOST = -1
ROOMY = 80 << 30
_CPP_FRAMES = (("??", 0, "torch::unwind::unwind()"), ("CUDACachingAllocator.cpp", 0, "malloc"))


class StandIn:
    """While it is entered, each new CPU tensor is a block on `cuda:0`.

    capacity:   bytes that each device's allocator can reserve before torch.OutOfMemoryError
    others:     bytes that another process holds on each device
    workspace:  bytes that cuBLAS takes once for forward and once for backward
    missing:    names to leave out of `torch._C`
    """

    def __init__(
        self,
        capacity=None,
        *,
        devices=1,
        others=0,
        backend="native",
        expandable=False,
        workspace=0,
        missing=(),
    ):
        self.devices = [Device(i, capacity or ROOMY, others, expandable) for i in range(devices)]
        self.backend = backend
        self.driver = Driver(self)
        self.calls = TorchCalls(self)
        self.violations = []  # what memprof did that a profiler must not
        self.observers = []
        self.stacks = None  # "python" or "all" while history keeps stacks
        self.initialized = False
        self._limited = capacity is not None
        self._workspace = workspace
        self._missing = missing
        self._process = os.getpid()
        self._blocks = {}  # by host address: the device and its block
        self._lock = threading.RLock()
        self._busy = False
        self._hook = shim.Hook(self._allocating)
        self._refusal = None
        self._undo = contextlib.ExitStack()

    def __enter__(self):
        engine = ThreadedEngine(torch.autograd.Variable._execution_engine, self._take_workspace)
        self._undo.callback(engine.close)
        self._patch(torch.autograd.Variable, "_execution_engine", engine)
        for owner, name, value in (*self.calls.patches(), *self.driver.patches()):
            self._patch(owner, name, value)
        for name in self._missing:
            delattr(torch._C, name)
        self._show_to_memprof()
        shim.load().start()
        self._undo.callback(shim.load().stop)
        self.update_hook()
        return self

    def __exit__(self, error_type, *_):
        PEAKS.__init__()  # the carried peaks end with their devices
        self._undo.close()
        assert error_type or not self.violations, self.violations

    @contextlib.contextmanager
    def device(self, index):
        """Where new tensors go: a device's index, or HOST for real CPU tensors."""
        before = shim.load().swap_device(index)
        try:
            yield
        finally:
            shim.load().swap_device(before)

    @contextlib.contextmanager
    def current(self, frames=(), address=None):
        """Brings the devices up to date, and gives the refusal if `address` found no room."""
        with self._lock:
            if self._busy:  # a signal handler
                yield None
                return
            # A collection would call memprof, and so us, with the model half updated.
            collects, self._busy = gc.isenabled(), True
            gc.disable()
            try:
                yield self._catch_up(frames, address)
            finally:
                self._busy = False
                if collects:
                    gc.enable()

    def is_initialized(self):
        if os.getpid() != self._process:
            return False
        with self.current():
            return self.initialized

    def update_hook(self):
        """Allocations are applied late and in bulk, unless one can fail or needs its stack."""
        limited = self._limited or any(device.fraction is not None for device in self.devices)
        shim.load().set_hook(self._hook if limited or self.stacks else shim.Hook())

    def _catch_up(self, frames, wanted):
        refusal, events = None, list(shim.take_events())
        newest = max((at for at, event in enumerate(events) if event[0] == wanted), default=None)
        for at, (address, size, index) in enumerate(events):
            if not size:
                if placed := self._blocks.pop(address, None):
                    placed[0].free(placed[1])
                continue
            device = self.devices[index]
            try:
                self.initialized = True
                if self._workspace and not device.model.allocations:
                    device.malloc(self._workspace)
                self._blocks[address] = device, device.malloc(size, frames if at == newest else ())
            except OutOfMemory:
                if at == newest:
                    refusal = device.refuse(size, frames)
        return refusal

    @torch_private.never_compiled
    def _allocating(self, address):
        compile_callback = torch_private.swap_compile_callback(None)
        try:
            with self.current(self._frames() if self.stacks else (), address) as refusal:
                if refusal is None:
                    return None
            text, details = refusal
            for observer in self.observers:
                try:
                    observer(*details)
                except Exception as error:
                    self.violations.append(f"an observer replaced the error with {error!r}")
            self._refusal = ctypes.create_string_buffer(text.encode())
            return ctypes.addressof(self._refusal)
        finally:
            torch_private.swap_compile_callback(compile_callback)

    def _frames(self):
        """Innermost first. Backward's thread has none, but for hooks and recomputation."""
        frames = list(_CPP_FRAMES) if self.stacks == "all" else []
        frame = sys._getframe()
        while frame is not None and frame.f_code is not SERVING:
            code = frame.f_code
            if not code.co_filename.startswith(HERE):
                frames.append((code.co_filename, frame.f_lineno, code.co_name))
            frame = frame.f_back
        return tuple(frames)

    def _take_workspace(self):
        if self._workspace:
            with self.current():
                self.devices[0].malloc(self._workspace)

    def _show_to_memprof(self):
        real_key, real_name = tensors.key_of, tensors.device_name

        def key_of(storage):
            key = real_key(storage)
            with self.current():
                device, block = self._blocks.get(key[1], (None, None))
                return (f"cuda:{device.index}", block.address) if block else key

        def device_name(tensor):
            with torch_private.no_torch_function():
                storages = tensors.storages_of(tensor)
            return key_of(storages[0])[0] if storages else real_name(tensor)

        def without_devices(real_rss):
            def rss(host):
                with self.current():
                    return max(real_rss(host) - sum(d.model.requested for d in self.devices), 0)

            return rss

        self._patch(cuda_source, "DRIVER_FILES", (HERE,))
        self._patch(tensors, "key_of", key_of)
        self._patch(tensors, "device_name", device_name)
        self._patch(Host, "rss", without_devices(Host.rss))
        self._patch(Host, "private_rss", without_devices(Host.private_rss))
        # As memprof's own, these files are never taken for the user's code.
        self._patch(memprof, "__path__", [*memprof.__path__, HERE])
        stacks.is_own.cache_clear()
        stacks.is_users.cache_clear()

    def _patch(self, owner, name, value):
        if hasattr(owner, name):
            self._undo.callback(setattr, owner, name, getattr(owner, name))
        else:
            self._undo.callback(vars(owner).pop, name, None)
        setattr(owner, name, value)
