"""NVML, answered from the stand-in's devices, behind the real pynvml's names and errors."""

import os
import types
from dataclasses import dataclass

import pynvml

MIB = 1 << 20
RESERVED = 600 * MIB  # the driver's own share of each card, which CUDA's total leaves out
FOREIGN_PID = 1 << 23  # above any real process id


@dataclass
class Handle:
    uuid: str
    device: object  # None for a card that CUDA_VISIBLE_DEVICES hides
    is_mig_parent: bool = False


class Driver:
    """Set these attributes to make it behave as some machines do."""

    def __init__(self, standin):
        self.errors = {}  # the NVML error code that a function fails with, by its name
        self.hidden_cards = 1
        self.mig = False
        self.mig_uuid_is_parents = False  # what CUDA reports for an instance depends on its version
        self.pids = "own"  # or "host" or "zero", as in containers, or "withheld", as on WSL
        self.has_v2 = True
        self.unified = False
        self.users = 0
        self._standin = standin

    def patches(self):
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
            yield pynvml, name, self._checked(name, function)

    def _checked(self, name, function):
        def call(*args, **kwargs):
            if name in self.errors:
                raise pynvml.NVMLError(self.errors[name])
            if not self.users and name != "nvmlInit":
                raise pynvml.NVMLError(pynvml.NVML_ERROR_UNINITIALIZED)
            with self._standin.current():
                return function(*args, **kwargs)

        return call

    def _init(self):
        self.users += 1

    def _shutdown(self):
        self.users -= 1

    def _cards(self):
        """Never in CUDA's order."""
        hidden = [Handle(f"GPU-hidden-{at}", None) for at in range(self.hidden_cards)]
        has_own_uuid = self.mig and not self.mig_uuid_is_parents
        return hidden + [
            Handle(f"GPU-{'parent-' * has_own_uuid}{device.uuid}", device, self.mig)
            for device in reversed(self._standin.devices)
        ]

    def _instance(self, card, index):
        if index != 2:  # the other slots are empty, or another container's
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return Handle(f"MIG-{'part-' * self.mig_uuid_is_parents}{card.device.uuid}", card.device)

    def _by_uuid(self, uuid):
        cards = self._cards()
        for handle in cards + [self._instance(card, 2) for card in cards if card.is_mig_parent]:
            if uuid in (handle.uuid, handle.uuid.encode()):
                return handle
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)

    def _mig_mode(self, handle):
        if not handle.is_mig_parent:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return [pynvml.NVML_DEVICE_MIG_ENABLE] * 2

    def _memory(self, handle, version=None):
        if version and not self.has_v2:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
        if self.unified:
            return types.SimpleNamespace(total=0, free=0, used=0, reserved=0)
        if handle.device is None or handle.is_mig_parent:
            total, free = 640 << 30, 1 << 30
        else:
            total, free = handle.device.total_memory + RESERVED, handle.device.free_memory
        if not version:
            return types.SimpleNamespace(total=total, free=free, used=total - free)
        used = total - free - RESERVED
        return types.SimpleNamespace(total=total, free=free, used=used, reserved=RESERVED)

    def _processes(self, handle):
        device = handle.device
        rows = [(FOREIGN_PID, device.others if device else 1 << 30)]
        rows = [row for row in rows if row[1]]
        if device is not None and device.has_context:
            pid = FOREIGN_PID + 1 if self.pids == "host" else os.getpid()
            rows.append((pid, {"zero": 0, "withheld": None}.get(self.pids, device.own)))
        return [types.SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in rows]
