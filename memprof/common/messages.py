"""What the profiler says while the user's program runs."""

import contextlib
import sys


def say(text: str) -> None:
    """Write to standard error, above any progress bar. `warnings` could be set to raise."""
    with contextlib.suppress(Exception):
        tqdm = sys.modules.get("tqdm")
        if tqdm is None:
            print(text, file=sys.stderr, flush=True)
        else:
            tqdm.tqdm.write(text, file=sys.stderr)


def warn(text: str) -> None:
    say(f"memprof: {text}")
