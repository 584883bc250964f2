"""What training needs whatever the batch size, and how sharding or another optimizer changes it."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from memprof.common.units import format_size
from memprof.oom.limits import fit_verdict

FP32 = 4
_MOMENTS = 2  # Adam's, each as wide as the weight, or of one byte in an 8-bit optimizer


@dataclass(frozen=True)
class TrainingState:
    """Bytes under Adam: on one device, or over all of them."""

    total: int  # weights, gradients and optimizer state
    trainable: int  # the weights that get a gradient
    weight_width: int  # bytes of one of them
    measures: Collection[str] = ()

    @classmethod
    def in_fp32(cls, parameters: int) -> "TrainingState":
        return cls(parameters * FP32 * (2 + _MOMENTS), parameters * FP32, FP32)

    @property
    def update_copy(self) -> int:
        """The default `foreach` update copies one moment."""
        return 0 if "fused_optimizer" in self.measures else self.trainable

    def savings(self) -> list[str]:
        """Of each change that has not been made yet."""
        moments = _MOMENTS * self.trainable
        options = (
            ("fused_optimizer", "fused=True saves {} in the update", self.update_copy),
            (
                "8bit_optimizer",
                "an 8-bit optimizer saves at least {}",
                moments - moments // self.weight_width,
            ),
            ("lora", "LoRA saves nearly {}", self.trainable + moments),
        )
        return [
            text.format(format_size(size))
            for measure, text, size in options
            if size and measure not in self.measures
        ]

    def spread(self, now: int, counts: Collection[int], limit: int | None) -> Iterator[str]:
        """The shares of `now` devices over other counts, up to the first that leaves room."""
        for count in counts:
            each, peak = self.total * now / count, (self.total + self.update_copy) * now / count
            if limit and each > 2 * limit and count < max(counts):
                continue
            verdict = fit_verdict(peak, limit, count) if limit else None
            where = "On 1 GPU" if count == 1 else f"Sharded over {count} GPUs"
            in_update = f", {format_size(peak)} in the update" if self.update_copy else ""
            yield f"{where}: {format_size(each)}{in_update}{f': {verdict}' if verdict else ''}"
            if verdict == "fits":
                return


def gpu_counts(now: int = 0) -> list[int]:
    """Counts worth trying beyond `now`: the next few, and then doublings."""
    base = max(now, 2)
    return sorted({now + 1, now + 2, base + 1, *(base * 2**power for power in range(1, 6))})
