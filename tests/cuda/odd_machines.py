"""Makes the null driver's NVML behave as it does on some real machines."""

import functools
import os
import types
from dataclasses import dataclass

import pynvml

MIB = 1 << 20
DRIVERS_SHARE = 480 * MIB  # of each card, which CUDA's total leaves out
HOSTS_PID = (1 << 23) + 1


@dataclass
class Handle:
    uuid: str
    card: object  # the null driver's handle; None for a card that CUDA_VISIBLE_DEVICES hides
    is_mig_parent: bool = False


class OddMachine:
    """Wraps pynvml. Set these attributes before the run."""

    def __init__(self, monkeypatch):
        self.errors = {}  # the NVML error code that a function fails with, by its name
        self.hidden_cards = 1
        self.mig = False
        self.mig_uuid_is_parents = False  # what CUDA reports for an instance depends on its version
        self.pids = "own"  # or "host" or "zero", as in containers, or "withheld", as on WSL
        self.has_v2 = True
        self.unified = False
        self.users = 0
        self._real = types.SimpleNamespace(**vars(pynvml))
        for name, function in {
            "nvmlInit": self._init,
            "nvmlShutdown": self._shutdown,
            "nvmlDeviceGetCount": lambda: len(self._cards()),
            "nvmlDeviceGetHandleByIndex": lambda index: self._cards()[index],
            "nvmlDeviceGetHandleByUUID": self._by_uuid,
            "nvmlDeviceGetMigMode": self._mig_mode,
            "nvmlDeviceGetMaxMigDeviceCount": lambda card: 7,
            "nvmlDeviceGetMigDeviceHandleByIndex": self._instance,
            "nvmlDeviceGetMemoryInfo": self._memory,
            "nvmlDeviceGetComputeRunningProcesses": self._processes,
        }.items():
            monkeypatch.setattr(pynvml, name, functools.partial(self._call, name, function))

    def _call(self, name, function, *args, **kwargs):
        if name in self.errors:
            raise pynvml.NVMLError(self.errors[name])
        if not self.users and name != "nvmlInit":
            raise pynvml.NVMLError(pynvml.NVML_ERROR_UNINITIALIZED)
        return function(*args, **kwargs)

    def _init(self):
        self._real.nvmlInit()
        self.users += 1

    def _shutdown(self):
        self._real.nvmlShutdown()
        self.users -= 1

    def _cards(self):
        """Never in CUDA's order."""
        real = self._real
        cards = [real.nvmlDeviceGetHandleByIndex(at) for at in range(real.nvmlDeviceGetCount())]
        prefix = "GPU-parent-" if self.mig and not self.mig_uuid_is_parents else "GPU-"
        hidden = [Handle(f"GPU-hidden-{at}", None) for at in range(self.hidden_cards)]
        return hidden + [Handle(prefix + self._uuid(card), card, self.mig) for card in cards[::-1]]

    def _uuid(self, card):
        return self._real.nvmlDeviceGetUUID(card).removeprefix("GPU-")

    def _instance(self, parent, index):
        if index != 2:  # the other slots are empty, or another container's
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        prefix = "MIG-part-" if self.mig_uuid_is_parents else "MIG-"
        return Handle(prefix + self._uuid(parent.card), parent.card)

    def _by_uuid(self, uuid):
        cards = self._cards()
        for handle in cards + [self._instance(card, 2) for card in cards if card.is_mig_parent]:
            if uuid in (handle.uuid, handle.uuid.encode()):
                return handle
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)

    def _mig_mode(self, handle):
        if handle.is_mig_parent:
            return [pynvml.NVML_DEVICE_MIG_ENABLE] * 2
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    def _memory(self, handle, version=None):
        if version and not self.has_v2:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
        if self.unified:
            return types.SimpleNamespace(total=0, free=0, used=0, reserved=0)
        if handle.card is None or handle.is_mig_parent:
            return types.SimpleNamespace(total=640 << 30, free=1 << 30, reserved=0)
        return self._real.nvmlDeviceGetMemoryInfo(handle.card, version)

    def _processes(self, handle):
        if handle.card is None:
            return [types.SimpleNamespace(pid=HOSTS_PID, usedGpuMemory=1 << 30)]
        processes = self._real.nvmlDeviceGetComputeRunningProcesses(handle.card)
        for process in processes:
            if process.pid == os.getpid():
                process.pid = HOSTS_PID if self.pids == "host" else process.pid
                sizes = {"zero": 0, "withheld": None}
                process.usedGpuMemory = sizes.get(self.pids, process.usedGpuMemory)
        return processes
