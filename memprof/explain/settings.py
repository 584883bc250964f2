"""Training settings that a log happens to mention. They only rank guesses about a tensor."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from memprof.explain.lines import Line


@dataclass
class LoggedSettings:
    train_batch: int | None = None
    eval_batch: int | None = None
    length: int | None = None
    world_size: int | None = None
    half: str | None = None  # fp16 or bf16
    zero_stage: int | None = None


_VALUE = r"""["']?[ =:.]{1,40}([1-9]\d{0,6})\b"""
_NUMBERS = {
    "train_batch": rf"(?:device_train_batch_size|size per device|micro_batch_size\w*){_VALUE}",
    "eval_batch": rf"(?:eval_batch_size|^\s*batch size(?= =)|>> +batch size(?= =)){_VALUE}",
    "length": rf"(?:block_size|seq(?:uence)?_len(?:gth)?|max_length|cutoff_len){_VALUE}",
    "world_size": rf"(?:world.size|nproc.per.node|num_processes|num_gpus){_VALUE}",
    "zero_stage": r"zero(?: stage |_stage[ =]|-)([123])\b",
}
_HALF = re.compile(
    r"""--(fp16|bf16)(?![\w=]| false)|\b(fp16|bf16)["']?[ =:]+true|precision[ =:]+(fp16|bf16)"""
)


def read_settings(stretches: Iterable[list[Line]]) -> LoggedSettings:
    lines = [line for lines in stretches for line in lines]
    text = "\n".join(line.text for line in lines).lower()
    settings = LoggedSettings()
    for name, pattern in _NUMBERS.items():
        if values := re.findall(pattern, text, re.MULTILINE):
            setattr(settings, name, int(values[-1]))
    if half := _HALF.search(text):
        settings.half = half[half.lastindex or 1]
    return settings
