"""`memprof run` on the stand-in: python tests/standin/run.py [--capacity SIZE] -o DIR SCRIPT"""

import argparse
import os
import sys


def main(arguments):
    from memprof import cli
    from memprof.units import parse_size
    from standin.cuda import StandIn

    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    for size in ("--capacity", "--others", "--workspace"):
        parser.add_argument(size, type=parse_size, metavar="SIZE")
    parser.add_argument("--devices", type=int)
    parser.add_argument("--backend", choices=["native", "cudaMallocAsync", "pluggable"])
    parser.add_argument("--expandable", action="store_true")
    options, rest = parser.parse_known_args(arguments)
    with StandIn(**{name: value for name, value in vars(options).items() if value}):
        return cli.main(["run", *rest])


if __name__ == "__main__":
    sys.path[0] = os.path.dirname(sys.path[0])
    sys.exit(main(sys.argv[1:]))
