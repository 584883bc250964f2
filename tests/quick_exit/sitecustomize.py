"""For the tests' subprocesses: an exit that is quick, and that torch cannot abort."""

import atexit
import contextlib
import gc
import glob
import time


def wait_for_autograd():
    """Lets autograd's device threads finish, which on a busy host may be long after `backward()`.

    They take the GIL to free the last graph. Python may end a thread that does so during
    shutdown, and inside a C++ destructor that aborts the process.
    """
    deadline = time.monotonic() + 5
    while any(map(is_busy_autograd_thread, glob.glob("/proc/self/task/*/stat"))):
        if time.monotonic() > deadline:
            return
        time.sleep(0.001)


def is_busy_autograd_thread(stat):
    # Reading releases the GIL, so a thread that waited for it shows as running.
    with contextlib.suppress(OSError), open(stat, "rb") as file:
        name, state = file.read().split()[1:3]
        return name.startswith(b"(pt_autograd") and state != b"S"
    return False


atexit.register(wait_for_autograd)
atexit.register(gc.freeze)  # or Python would spend over a second collecting torch
