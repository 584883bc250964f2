"""Sizes and counts as people read and type them."""

import re

from memprof.errors import InputError

KIB, MIB, GIB, TIB = 2**10, 2**20, 2**30, 2**40

_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(?:i?b|i)?|(b|bytes?))", re.IGNORECASE)
_SCALES = {"k": KIB, "m": MIB, "g": GIB, "t": TIB}


def format_size(size: float | None) -> str:
    """Three significant digits in binary units, such as `213 KiB` or `3.82 GiB`."""
    if size is None:
        return "unknown"
    for unit, scale in (("TiB", TIB), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if abs(size) >= scale:
            value = size / scale
            decimals = 0 if abs(value) >= 99.95 else 1 if abs(value) >= 9.995 else 2
            return f"{value:.{decimals}f} {unit}"
    return f"{size:.0f} B"


def parse_size(text: str) -> int:
    """Read `24GB`, `24 GiB` or `24g`. All are binary, as card makers and nvidia-smi mean them."""
    match = _SIZE.fullmatch(text.strip())
    if match is None:
        raise InputError(f"cannot read {text!r} as a size: give a number and a unit, such as 24GB")
    return round(float(match[1]) * _SCALES.get((match[2] or "").lower(), 1))


def count_of(number: int, noun: str) -> str:
    plural = noun + ("es" if noun.endswith(("ch", "s")) else "s")
    return f"{number:,} {noun if number == 1 else plural}"


def name_ranks(ranks: list[int]) -> str:
    """Such as `rank 3` or `ranks 0-5, 7`."""
    spans: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if spans and rank == spans[-1][1] + 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    listed = ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in spans)
    return f"rank {listed}" if len(set(ranks)) == 1 else f"ranks {listed}"
