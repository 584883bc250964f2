"""The Python entry points, and the gate that `memprof run` applies to their results."""
