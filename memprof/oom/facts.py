"""What advice is made from, and what it is made of."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from memprof.common.units import MIB
from memprof.oom.context.job import Job
from memprof.oom.context.options import Option
from memprof.oom.context.signs import Allocation
from memprof.oom.message import OomSizes
from memprof.oom.refusals import Refusal

BatchVerdict = Literal["can help", "cannot help", "is unlikely to help", "is not needed"]
HostLimit = Literal["slurm", "kubernetes", "ray", "windows"]

# These are the cause only if they are large. Otherwise they were just the last straw.
_BY_SIZE = ("logits", "attention_scores", "attention_mask", "attention_kernel")


@dataclass(frozen=True, kw_only=True)
class OomFacts:
    """What is known of a failure. A log fills in little of it, and a recording most."""

    cause: str
    phase: str | None = None
    figures: OomSizes = field(default_factory=OomSizes)
    job: Job = field(default_factory=Job)
    refusal: Refusal | None = None
    is_absurd: bool = False  # the request's size is garbage
    is_rocm: bool = False
    library: str | None = None  # who asked, if not PyTorch's allocator
    host_limit: HostLimit | None = None  # who enforced it
    is_on_wrong_device: bool = False  # a rank other than 0 failed on GPU 0
    is_on_windows: bool = False
    steps_before: int | None = None  # about how many a log shows
    trains_on_host: bool = False
    batch_size: int | None = None  # measured, at the failure
    state_bytes: int = 0  # weights, gradients and optimizer state, once they all exist
    keeps_outputs: bool = False  # of earlier evaluation batches, enough to be the cause
    kept_bytes: int | None = None
    gradients_on: bool = False  # in an evaluation

    @property
    def is_stated(self) -> bool:
        """Whether the error's words give the cause, whatever the device's figures."""
        return self.is_absurd or self.refusal is not None

    @property
    def state_cannot_fit(self) -> bool:
        figures = self.figures
        rooms = [figures.limit]
        if figures.reserved is not None and figures.free is not None:
            rooms.append(figures.reserved + figures.free)  # without the context
        return any(room and self.state_bytes > room for room in rooms)

    @property
    def allocation(self) -> Allocation | None:
        """What was being allocated, if that is the thing to cure."""
        name, figures = self.job.allocation, self.figures
        if name == "logits" and not self.job.shows("language_model"):
            return None  # a classifier's are small
        if name == "restored_checkpoint" and self.job.shows("loading_weights"):
            return None
        least = figures.limit / 100 if figures.limit else 256 * MIB
        is_small = figures.requested is not None and figures.requested < least
        return None if name in _BY_SIZE and is_small else name


class Remedy(NamedTuple):
    """One change, as a clause that starts with its verb."""

    text: str
    option: Option | None = None  # what it sets. It is not offered where that is done already.
    needs: Option | None = None  # nor to a job that lacks this
    if_spelled: bool = False  # nor where the job's tool has no such setting


@dataclass(frozen=True)
class Advice:
    remedies: tuple[Remedy, ...]  # the first choice, and then the alternatives
    smaller_batch: BatchVerdict | None = None
    because: str | None = None  # why that verdict
    first: str | None = None  # what to know before any of the remedies
    otherwise: tuple[Remedy, ...] = ()  # if batch size 1 fails too
    remark: str | None = None
    undecided: str | None = None  # what only a profiled run could tell
    evidence: tuple[str, ...] = ()  # the settings and frames behind the first choice
