"""For the tests' subprocesses: at exit, Python would spend over a second collecting torch."""

import atexit
import gc

atexit.register(gc.freeze)
