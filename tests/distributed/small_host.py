"""A container with little memory, for a script to run in: cgroup files, and their OOM killer."""

import os
import signal
import threading
import time
from pathlib import Path

import psutil
from heartbeats import wait_for_heartbeat

from memprof.capture.core.monitor import FASTEST_BEAT_SECONDS
from memprof.runtime import profiler
from memprof.sources.host import Host


def enter(folder, room, is_victim=True):
    """From now on the process is killed once it has grown by `room` bytes.

    A process that is no victim only reads the files that the victim keeps up to date.
    """
    root = Path(folder).absolute()
    group = root / "sys/fs/cgroup/job"
    Host.__init__.__defaults__ = (root,)
    if not is_victim:
        return
    process = psutil.Process()
    limit = process.memory_info().rss + room
    group.mkdir(parents=True)
    (root / "proc/self").mkdir(parents=True)
    (root / "proc/self/cgroup").write_text("0::/job\n")

    def write(name, text):
        (group / "next").write_text(f"{text}\n")
        os.replace(group / "next", group / name)

    def account():
        used = process.memory_info().rss
        write("memory.current", min(used, limit))
        if used >= limit:
            write("memory.events", "oom_kill 1")
            os.kill(os.getpid(), signal.SIGKILL)

    def watch():
        while True:
            time.sleep(0.01)
            account()

    write("memory.max", limit)
    write("memory.events", "oom_kill 0")
    account()
    threading.Thread(target=watch, daemon=True).start()


def fill_up():
    """Take host memory until the end comes."""
    taken = []
    for _ in range(1000):
        taken.append(b"x" * 2**23)
        wait_for_heartbeat()
        assert profiler._active.monitor._pause == FASTEST_BEAT_SECONDS  # so near the limit
    raise AssertionError("nothing killed this process")
