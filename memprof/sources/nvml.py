"""What nvidia-smi sees. Every failure reads as unknown."""

import contextlib
import os
from typing import Any, NamedTuple


class DriverReading(NamedTuple):
    total: int
    used: int
    own: int | None


class Nvml:
    def __init__(self) -> None:
        self._library: Any = None
        self._handles: dict[str, Any] = {}
        # Not only NVMLError: the import fails in its own ways where `pynvml` is shadowed.
        with contextlib.suppress(Exception):
            import pynvml

            pynvml.nvmlInit()
            self._library = pynvml

    def read(self, uuid: str | None) -> DriverReading | None:
        if self._library is None or uuid is None:
            return None
        try:
            handle = self._handle(uuid)
            memory = self._library.nvmlDeviceGetMemoryInfo(handle)
        except self._library.NVMLError:
            return None
        if not memory.total:  # unified memory
            return None
        return DriverReading(memory.total, memory.total - memory.free, self._own_use(handle))

    def close(self) -> None:
        library, self._library = self._library, None
        if library is not None:
            with contextlib.suppress(library.NVMLError):
                library.nvmlShutdown()

    def _handle(self, uuid: str) -> Any:
        """By UUID, since NVML's indices ignore CUDA_VISIBLE_DEVICES and CUDA's ordering."""
        if uuid not in self._handles:
            bare = uuid.removeprefix("GPU-").removeprefix("MIG-")
            try:
                self._handles[uuid] = self._library.nvmlDeviceGetHandleByUUID(f"GPU-{bare}")
            except self._library.NVMLError:
                self._handles[uuid] = self._library.nvmlDeviceGetHandleByUUID(f"MIG-{bare}")
        return self._handles[uuid]

    def _own_use(self, handle: Any) -> int | None:
        """In a container NVML may list the host's process ids, or ours with no memory."""
        try:
            processes = self._library.nvmlDeviceGetComputeRunningProcesses(handle)
        except self._library.NVMLError:
            return None
        return next((p.usedGpuMemory or None for p in processes if p.pid == os.getpid()), None)
