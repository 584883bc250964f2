"""`memprof run`: profile an unchanged program."""

import argparse
import sys

from memprof.common.errors import InputError

EXAMPLE = "memprof run --fail-on leak,eval_spike train.py --epochs 3"
GATE_TRIPPED = 3


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s [-o DIR] [--fail-on KIND,...] [--max-memory SIZE] (SCRIPT | -m MODULE) [ARGS]"
    )
    parser.add_argument("-o", dest="folder", metavar="DIR", help="default: memprof-runs")
    parser.add_argument(
        "--fail-on",
        metavar="KIND,...",
        help="exit with status 3 on a warning or error of these kinds, such as leak,eval_spike",
    )
    parser.add_argument(
        "--max-memory",
        metavar="SIZE",
        help="exit with status 3 if peak reserved memory (allocated, on a CPU) is above SIZE",
    )
    add = parser.add_argument_group(
        "to rehearse the job at its true size, with no GPU"
    ).add_argument
    add("--simulate", metavar="GPU", help="a name or a size, such as A100-80GB, RTX4090 or 24GB")
    add("--gpus", type=int, metavar="N", help="run as rank 0 of N; default: as the job is launched")
    add("--steps", type=int, metavar="N", help="stop after N steps; default: when enough are seen")
    # DeepSpeed's launcher puts this before the program's own arguments.
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does"
    )
    parser.add_argument(
        "program", metavar="SCRIPT", nargs=argparse.REMAINDER, help="and the script's arguments"
    )


def execute(args: argparse.Namespace) -> int:
    from memprof.api.gate import Gate
    from memprof.common.run_script import Program
    from memprof.launch.run import run_profiled
    from memprof.simulate.command import rehearse

    gate = Gate.parse(args.fail_on, args.max_memory)
    if (status := rehearse(args)) is not None:
        return status
    words = (args.module or []) + args.program
    if args.module is None and words[:1] == ["--"]:
        words = words[1:]
    if not words:
        raise InputError("nothing to run: give a script or -m MODULE, as in `memprof run train.py`")
    target, *arguments = words
    local_rank = args.local_rank if args.local_rank is not None else args.launcher_rank
    if local_rank is not None:
        arguments.insert(0, f"--local_rank={local_rank}")
    program = Program(target, arguments, is_module=args.module is not None)
    outcome = run_profiled(program, args.folder)
    if outcome.status == 0:
        reasons = [reason for run in outcome.recordings for reason in gate.reasons_to_fail(run)]
        for reason in reasons:
            print(f"memprof: {reason}", file=sys.stderr)
        if reasons:
            return GATE_TRIPPED
    return outcome.status
