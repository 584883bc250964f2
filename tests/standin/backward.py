"""Runs backward on a thread of its own, as CUDA's autograd does."""

import queue
import threading

from standin import shim


class ThreadedEngine:
    def __init__(self, engine, before_first):
        self._engine = engine
        self._before_first = before_first
        self._jobs = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="autograd", daemon=True)
        self._thread.start()

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def close(self):
        self._jobs.put(None)
        self._thread.join()

    def run_backward(self, *args, **kwargs):
        if threading.current_thread() is self._thread or not self._thread.is_alive():
            return self._engine.run_backward(*args, **kwargs)  # reentrant, or in a forked child
        # Lists that the reader empties, so that no frame keeps a tensor or an exception alive.
        call, results, errors = [(args, kwargs)], [], []
        done = threading.Event()
        self._jobs.put((shim.load().copy_thread_state(), call, results, errors, done))
        done.wait()
        if errors:
            raise errors.pop()
        return results.pop()

    def _serve(self):
        for state, call, results, errors, done in iter(self._jobs.get, None):
            idle = shim.load().copy_thread_state()
            shim.load().adopt_thread_state(state)
            try:
                self._before_first()
                self._before_first = lambda: None
                results.append(self._engine.run_backward(*call[0][0], **call[0][1]))
            except BaseException as error:
                errors.append(error.with_traceback(error.__traceback__.tb_next))
            shim.load().adopt_thread_state(idle)
            call.clear()
            done.set()


SERVING = ThreadedEngine._serve.__code__
