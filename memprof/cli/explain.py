"""`memprof explain`."""

import argparse
import json
import sys

EXAMPLE = "memprof explain slurm-4211.out --model checkpoints/llama-7b"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", metavar="FILE", help="an error log or a memory snapshot; - reads standard input"
    )
    parser.add_argument(
        "--model",
        help="a hub name, a folder or a config.json: names the tensors that match the request",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of the summary")


def execute(args: argparse.Namespace) -> int:
    from memprof.explain.model import load_model
    from memprof.explain.reader import explain_path

    model = None if args.model is None else load_model(args.model)
    explanation = explain_path(args.file, model)
    if args.json:
        print(json.dumps(explanation.to_dict(), indent=2), flush=True)
    else:
        from memprof.report.explanation import print_explanation

        print_explanation(explanation, sys.stdout)
    return 0
