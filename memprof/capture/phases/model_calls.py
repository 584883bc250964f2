"""A run of like model calls, which is known to be forward or eval only once it ends."""

from dataclasses import dataclass, field

from memprof.capture.core.meter import Stretch
from memprof.capture.core.models import Known
from memprof.common.phase_rules import Mode, phase_of_calls
from memprof.recording.schema import Holder, Shapes
from memprof.sources.source import Reading, Stack


@dataclass(slots=True)
class Passes:
    mode: Mode
    start: dict[int, Reading]
    label: str | None = None  # the framework's word
    entry: str | None = None
    stretch: Stretch = field(default_factory=dict)
    calls: dict[Known, int] = field(default_factory=dict)
    in_eval_mode: set[Known] = field(default_factory=set)
    gradients_on: bool = False
    elements: int = 0
    # The rest is kept only for passes that may be evaluation.
    largest_elements: int = 0
    shapes: Shapes = field(default_factory=dict)
    stack: Stack = ()
    first_allocated: dict[int, int] = field(default_factory=dict)
    piled: dict[int, int] = field(default_factory=dict)
    batch_peak: dict[int, int] = field(default_factory=dict)
    holders: dict[int, Holder] = field(default_factory=dict)
    piled_at_look: int = 0

    @property
    def batches(self) -> int:
        return max(1, *self.calls.values()) if self.calls else 0

    def phase(self, training_seen: bool) -> str:
        """What these passes were, if no backward follows them."""
        return self.label or phase_of_calls(
            self.mode, self.in_eval_mode, self.batches, training_seen
        )
