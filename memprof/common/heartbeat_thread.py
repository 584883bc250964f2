"""Tells memprof's own background thread from the program's threads.

That thread holds the GIL, which training needs, so it must never wait for a lock of torch's.
"""

import threading

_this_thread = threading.local()


def mark_heartbeat_thread() -> None:
    _this_thread.is_heartbeat = True


def on_heartbeat_thread() -> bool:
    return "is_heartbeat" in vars(_this_thread)
