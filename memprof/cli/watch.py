"""`memprof watch`."""

import argparse
import contextlib
import sys
from pathlib import Path

EXAMPLE = "memprof watch out/memprof-runs"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        metavar="DIR",
        type=Path,
        help="the folder that a job records into, or one recording; it need not exist yet",
    )


def execute(args: argparse.Namespace) -> int:
    with contextlib.suppress(KeyboardInterrupt):  # the usual way to leave
        from memprof.report.watch import watch

        watch(args.path, sys.stdout)
    return 0
