"""The GPUs that `--gpu` knows by name."""

import difflib
import re
from dataclasses import dataclass

from memprof.common.errors import InputError
from memprof.common.units import GIB, format_size, parse_size
from memprof.oom.limits import TYPICAL_CONTEXT

AMPERE = (8, 0)


@dataclass(frozen=True)
class GpuSpec:
    name: str
    capacity: int
    capability: tuple[int, int] = AMPERE
    named: bool = True

    @property
    def has_bf16(self) -> bool:
        return self.capability >= AMPERE

    @property
    def has_flash_attention(self) -> bool:
        return self.capability >= AMPERE


# Compute capability, then the GiB that CUDA can use for each size the card is sold in.
_CARDS: dict[str, tuple[tuple[int, int], dict[int, float]]] = {
    "P100": ((6, 0), {16: 15.9}),
    "P40": ((6, 1), {24: 22.4}),
    "GTX1080Ti": ((6, 1), {11: 10.9}),
    "V100": ((7, 0), {16: 15.77, 32: 31.74}),
    "T4": ((7, 5), {16: 14.57}),
    "RTX2080Ti": ((7, 5), {11: 10.57}),
    "TitanRTX": ((7, 5), {24: 23.46}),
    "RTX8000": ((7, 5), {48: 44.48}),
    "A100": ((8, 0), {40: 39.39, 80: 79.15}),
    "A800": ((8, 0), {40: 39.39, 80: 79.15}),
    "A30": ((8, 0), {24: 23.5}),
    "A10": ((8, 6), {24: 21.98}),
    "A10G": ((8, 6), {24: 21.98}),
    "A40": ((8, 6), {48: 44.35}),
    "A4000": ((8, 6), {16: 15.6}),
    "A5000": ((8, 6), {24: 23.6}),
    "A6000": ((8, 6), {48: 47.4}),
    "RTX3060": ((8, 6), {12: 11.66}),
    "RTX3070": ((8, 6), {8: 7.66}),
    "RTX3080": ((8, 6), {10: 9.67, 12: 11.66}),
    "RTX3090": ((8, 6), {24: 23.57}),
    "RTX3090Ti": ((8, 6), {24: 23.57}),
    "L4": ((8, 9), {24: 21.96}),
    "L20": ((8, 9), {48: 44.4}),
    "L40": ((8, 9), {48: 44.4}),
    "L40S": ((8, 9), {48: 44.4}),
    "RTX6000Ada": ((8, 9), {48: 47.4}),
    "RTX4060": ((8, 9), {8: 7.6}),
    "RTX4060Ti": ((8, 9), {8: 7.6, 16: 15.6}),
    "RTX4070": ((8, 9), {12: 11.6}),
    "RTX4080": ((8, 9), {16: 15.6}),
    "RTX4090": ((8, 9), {24: 23.52}),
    "H100": ((9, 0), {80: 79.1}),
    "H100NVL": ((9, 0), {94: 93.0}),
    "H800": ((9, 0), {80: 79.1}),
    "H20": ((9, 0), {96: 95.0}),
    "GH200": ((9, 0), {96: 94.5}),
    "H200": ((9, 0), {141: 139.7}),
    "B200": ((10, 0), {180: 178.3}),
    "RTX5080": ((12, 0), {16: 15.46}),
    "RTX5090": ((12, 0), {32: 31.35}),
    "RTXPro6000": ((12, 0), {96: 94.97}),
}
_NOISE = re.compile(r"nvidia|tesla|geforce|quadro|generation|sxm\d?|pcie|hbm\d?e?")
_MEMORY = re.compile(r"[\s_-](\d{1,3})\s*(?:gi?b?)?[\s_-]*$")


def find_card(text: str | int) -> GpuSpec:
    """A name as people or nvidia-smi write it, or a size."""
    if isinstance(text, int) and not isinstance(text, bool):
        text = f"{text}B"
    words = _NOISE.sub("", str(text).lower()).strip()
    if _key(words) not in _NAMES and re.fullmatch(r"[\d.]+\s*[a-z]*", words):
        return _card_of_size(str(text))
    name, memory = _NAMES.get(_key(words)), None
    if name is None and (match := _MEMORY.search(words)):
        name, memory = _NAMES.get(_key(words[: match.start()])), int(match[1])
    if name is None:
        close = difflib.get_close_matches(_key(words), _NAMES, 3)
        examples = [_NAMES[key] for key in close] or ["A100-80GB", "H100", "RTX4090"]
        raise InputError(
            f"unknown GPU {text!r}: give its memory, such as 24GB, "
            f"or a name such as {', '.join(examples)}"
        )
    capability, sizes = _CARDS[name]
    if memory is None and len(sizes) == 1:
        (memory,) = sizes
    if memory not in sizes:
        choices = " or ".join(f"{name}-{size}GB" for size in sizes)
        raise InputError(f"say which {name}: {choices}; for any other card, give its memory")
    label = f"{name}-{memory}GB" if len(sizes) > 1 else name
    return GpuSpec(label, round(sizes[memory] * GIB), capability)


def _card_of_size(text: str) -> GpuSpec:
    size = parse_size(text)
    if size <= TYPICAL_CONTEXT:
        raise InputError(
            f"a GPU of {format_size(size)} cannot hold the CUDA context: give a size such as 24GB"
        )
    return GpuSpec(f"GPU of {format_size(size)}", size, named=False)


def _key(name: str) -> str:
    return re.sub(r"[\s_-]|rtx|gtx", "", name.lower())


_NAMES = {_key(name): name for name in _CARDS}
