"""`memprof compare`."""

import argparse
import json
import sys
from pathlib import Path

EXAMPLE = "memprof compare runs/before runs/after"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "before", metavar="BEFORE", type=Path, help="a folder of recordings, or one recording"
    )
    parser.add_argument("after", metavar="AFTER", type=Path, help="the same, for the second run")
    parser.add_argument("--json", action="store_true", help="print JSON instead of the summary")


def execute(args: argparse.Namespace) -> int:
    from memprof.analysis.compare import compare
    from memprof.api.run import read_run

    comparison = compare(read_run(args.before), read_run(args.after))
    if args.json:
        print(json.dumps(comparison.to_dict(), indent=2), flush=True)
    else:
        from memprof.report.comparison import print_comparison

        print_comparison(comparison, (str(args.before), str(args.after)), sys.stdout)
    return 0
