"""Lets a test's program wait for the profiler's heartbeat, in place of sleeping long enough."""

import threading


def wait_for_heartbeat():
    """Returns once a whole beat has begun and ended."""
    from memprof.runtime import profiler

    beats = threading.Semaphore(0)
    profiler._active.monitor.on_beat = beats.release
    for _ in range(2):
        assert beats.acquire(timeout=600)
