"""Builds shim.cpp against the installed torch, once, and loads it."""

import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

import torch

SOURCE = Path(__file__).with_name("shim.cpp")
Hook = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64)


def compiler():
    return shutil.which(os.environ.get("CXX", "c++"))


@functools.cache
def load():
    library = ctypes.PyDLL(str(_built()))
    for name, result, arguments in [
        ("swap_device", ctypes.c_int64, [ctypes.c_int64]),
        ("set_hook", None, [Hook]),
        ("take", ctypes.POINTER(ctypes.c_int64), [ctypes.POINTER(ctypes.c_int64)]),
        ("copy_thread_state", ctypes.c_void_p, []),
        ("adopt_thread_state", None, [ctypes.c_void_p]),
    ]:
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def take_events():
    """(host address, size, device) of each allocation since the last call. A free has size 0."""
    count = ctypes.c_int64()
    log = load().take(count)
    numbers = iter(log[: 3 * count.value] if count.value else ())
    return zip(numbers, numbers, numbers, strict=True)


def _built():
    home = Path(torch.__file__).parent
    version = hashlib.sha256(SOURCE.read_bytes() + f"{home}{torch.__version__}".encode())
    target = SOURCE.parent / "__pycache__" / f"shim-{version.hexdigest()[:12]}.so"
    if not target.exists():
        target.parent.mkdir(exist_ok=True)
        unfinished = target.with_suffix(f".{os.getpid()}.so")
        abi = int(torch.compiled_with_cxx11_abi())
        options = ["-std=c++20", "-shared", "-fPIC", "-w", f"-D_GLIBCXX_USE_CXX11_ABI={abi}"]
        paths = [f"-I{home}/include", f"-L{home}/lib", f"-Wl,-rpath,{home}/lib"]
        command = [compiler(), *options, *paths, SOURCE, "-lc10", "-ltorch_cpu", "-o", unfinished]
        subprocess.run(command, check=True)
        unfinished.replace(target)
    return target
