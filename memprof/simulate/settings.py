"""What `memprof run --simulate` tells the processes below it."""

import json
import os
from dataclasses import asdict, dataclass, field

VARIABLE = "MEMPROF_REHEARSAL"


@dataclass
class RehearsalSettings:
    gpu: str
    gpus: int = 1  # a launcher or a process group may raise this
    on_node: int = 1
    steps: int | None = None
    assumptions: list[str] = field(default_factory=list)
    cards: int = 1  # that each process sees

    @classmethod
    def from_environment(cls) -> "RehearsalSettings | None":
        text = os.environ.get(VARIABLE)
        return cls(**json.loads(text)) if text else None

    def variables(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(asdict(self))}
