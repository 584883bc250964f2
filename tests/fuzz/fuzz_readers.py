"""Fuzz one reader with atheris (`pip install atheris`), starting from a folder of samples.

    python tests/fuzz/fuzz_readers.py {log,snapshot,recording} COPY_OF_SAMPLES -max_total_time=180

Once the cause of a crash is fixed, make its input a test beside this file.
"""

import contextlib
import json
import pickle
import random
import re
import sys

import atheris

with atheris.instrument_imports(include=["memprof"]):
    from fuzz_targets import TARGETS

    from memprof.common.errors import InputError
    from memprof.explain.unpickle import load_plain

ODD_VALUES = [None, 0, -1, 1, 2**31, 2**63, 10**30, 0.5, 1e308, "", "x", [], {}, [[]], True]


def change_a_value(root, rng):
    """Random bytes rarely get past a format's syntax; a wrong value in the right place does."""
    places, pending = [], [root]
    while pending and len(places) < 20_000:
        node = pending.pop()
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            places.append((node, key))
            if isinstance(node[key], dict | list):
                pending.append(node[key])
    if not places:
        return
    node, key = rng.choice(places)
    other, other_key = rng.choice(places)
    if rng.random() < 0.2:
        del node[key]
    elif rng.random() < 0.3 and not isinstance(other[other_key], dict | list):
        node[key] = other[other_key]
    else:
        node[key] = rng.choice(ODD_VALUES)


def mutate_log(data, rng):
    number = rng.choice([b"0", b"0.00", b"1", b"9" * 19, b"9" * 5000])
    places = list(re.finditer(rb"\d+(?:\.\d+)?", data))
    at = rng.choice(places).span() if places else (0, 0)
    return data[: at[0]] + number + data[at[1] :]


def mutate_snapshot(data, rng):
    snapshot = [load_plain(data, "input")]
    change_a_value(snapshot, rng)
    return pickle.dumps(snapshot[0])


def mutate_recording(data, rng):
    lines = data.split(b"\n")
    # Rows far outnumber the other kinds of line.
    kinds = {re.sub(rb"\d+", b"", line[:16]): None for line in lines}
    kind = rng.choice(list(kinds))
    at = rng.choice([n for n, line in enumerate(lines) if re.sub(rb"\d+", b"", line[:16]) == kind])
    if rng.random() < 0.15:
        lines.insert(rng.randrange(1, len(lines) + 1), lines[at])
    elif rng.random() < 0.15:
        del lines[at : at + rng.choice([1, 1, 30])]
    else:
        record = json.loads(lines[at])
        change_a_value(record, rng)
        lines[at] = json.dumps(record, separators=(",", ":")).encode()
    return b"\n".join(lines)


def main():
    reader = sys.argv.pop(1)
    mutators = {"log": mutate_log, "snapshot": mutate_snapshot, "recording": mutate_recording}

    def mutate(data, most, seed):
        rng = random.Random(seed)
        if rng.random() < (0.2 if reader == "log" else 0.8):
            with contextlib.suppress(InputError, ValueError, TypeError, IndexError, RecursionError):
                return mutators[reader](data, rng)[:most]
        return atheris.Mutate(data, most)

    atheris.Setup(sys.argv, TARGETS[reader], custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
