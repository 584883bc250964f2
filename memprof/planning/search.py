"""Searches for settings that fit. Every figure comes from a dry run of those settings."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from memprof.oom.advice import expandable_segments_setting
from memprof.planning.answer import DryRunOutcome, Option, PlanResult
from memprof.planning.changes import Change, deep_changes, gentle_changes, sharded, with_batch
from memprof.planning.settings import TrainConfig

BATCHES = range(1, 4097)
GPU_COUNTS = (64, 32, 16, 8, 7, 6, 5, 4, 3, 2, 1)
CLOSE_ENOUGH = 1 / 16  # of a large batch
AIM = 0.95  # of the room: allocated bytes never quite fill it
GUESSES = 3  # by a straight line, before bisection takes over
OF_ACTIVATIONS = ["smaller eval batch", "smaller batch", "checkpointing", "fused attention"]

# Gives an outcome for each of the settings, or the reason why there is none.
DryRuns = Callable[[Sequence[TrainConfig]], list[DryRunOutcome | str]]
# Names settings that will probably be asked for, so that an idle core can start on them.
Expect = Callable[[Sequence[TrainConfig]], None]


class Search:
    """Tries changes, the least invasive first, and adds those that help to the result."""

    def __init__(
        self, answer: PlanResult, dry_runs: DryRuns, expect: Expect, has_sdpa: bool
    ) -> None:
        self._answer = answer
        self._dry_runs = dry_runs
        self._expect = expect
        self._base = answer.outcome
        self._settings = answer.outcome.settings
        card = self._base.request.card
        self._gentle = [c for c in gentle_changes(card, has_sdpa) if self._changes(c)]
        self._deep = [c for c in deep_changes(card) if self._changes(c)]

    def run(self) -> None:
        if not self._state_fits(self._base):
            counts = [n for n in reversed(GPU_COUNTS) if n >= max(self._likely_gpus())]
            self._expect([sharded(self._settings, gpus) for gpus in counts[:2]])
        largest = self._largest_batch()
        if self._base.verdict == "fits":
            self._fewest_gpus([])
            return
        add_allocator_option(self._answer)
        gentle_is_enough = self._try_gentle_changes(largest)
        too_little = self._try_deep_changes()
        helpful = self._gentle
        if not gentle_is_enough and not self._combine([helpful] if len(helpful) > 1 else []):
            self._combine([[*helpful, change] for change in too_little] if helpful else [])
        self._fewest_gpus(helpful)

    # Single changes

    def _try_gentle_changes(self, largest_batch: int | None) -> bool:
        s, named = self._settings, {}
        for change in self._gentle:
            named[change.name] = change.apply(s)
        futile = [] if self._state_fits(self._base) else OF_ACTIVATIONS
        if skipped := [name for name in futile if named.pop(name, None)]:
            reason = "each alone leaves weights and optimizer state that do not fit"
            self._answer.untried.append(f"{', '.join(skipped)}: {reason}")
        if "smaller eval batch" in named:
            if self._evaluation_matters():
                named["smaller eval batch"] = self._smaller_eval_batch()
            else:
                del named["smaller eval batch"]
        if "smaller batch" in named and largest_batch:
            # A divisor keeps the number of samples in a step.
            top = min(largest_batch, s.batch_size - 1)
            sizes = [size for size in range(top, 0, -1) if s.batch_size % size == 0][:3]
            tried = (with_batch(s, size) for size in sizes)
            good = next((t for t in tried if self._is_enough(self._outcome(t))), None)
            named["smaller batch"] = good or named["smaller batch"]
        return any(self._offer(named))

    def _try_deep_changes(self) -> list[Change]:
        enough = self._offer({change.name: change.apply(self._settings) for change in self._deep})
        return [change for change, done in zip(self._deep, enough, strict=True) if done is False]

    def _state_fits(self, outcome: DryRunOutcome) -> bool:
        """If not, no change to the activations can help, and none needs a dry run."""
        between_steps = outcome.prediction.phases["optimizer_step"].end_allocated or 0
        return between_steps <= outcome.request.largest_room

    def _evaluation_matters(self) -> bool:
        return "eval" in (self._base.prediction.peak_phase, self._base.failing_phase) or (
            self._base.fits and self._reserve_grows_in_evaluation()
        )

    def _reserve_grows_in_evaluation(self) -> bool:
        phases = self._base.prediction.phases
        return (phases["eval"].peak_reserved or 0) > (phases["backward"].peak_reserved or 0)

    def _smaller_eval_batch(self) -> TrainConfig:
        """Halves the batch until the run fits, or it is 1."""
        settings = replace(self._settings, eval_batch_size=1)
        if self._is_enough(self._outcome(settings)):
            size = self._settings.eval_batch_size
            while (size := size // 2) > 1:
                if self._is_enough(self._outcome(replace(settings, eval_batch_size=size))):
                    return replace(settings, eval_batch_size=size)
        return settings

    # Combinations

    def _combine(self, combinations: list[list[Change]]) -> bool:
        """Offers the combinations that fit, trimming the first; if none fits, the nearest."""
        combinations = [*filter(self._may_fit, map(self._without_idle, combinations))]
        outcomes = self._outcomes([self._after(changes) for changes in combinations])
        tried = [(c, o) for c, o in zip(combinations, outcomes, strict=True) if o is not None]
        good = [changes for changes, outcome in tried if self._is_enough(outcome)]
        if good:
            good[0] = self._without_needless(good[0])
        elif tried:
            best, outcome = min(tried, key=lambda pair: pair[1].needed)
            if all(outcome.needed != option.outcome.needed for option in self._answer.options):
                self._offer({_names(best): self._after(best)})
        return any(self._offer({_names(changes): self._after(changes) for changes in good}))

    def _may_fit(self, changes: list[Change]) -> bool:
        """Not if its one change to the state, which has been tried alone, left too much of that."""
        of_state = [change for change in changes if change.name not in OF_ACTIVATIONS]
        outcome = self._outcome(self._after(of_state)) if len(of_state) <= 1 else None
        return outcome is None or self._state_fits(outcome)

    def _without_idle(self, changes: list[Change]) -> list[Change]:
        """Mixed precision, say, adds nothing to 16-bit weights."""
        whole = self._after(changes)
        return [c for c in changes if self._after([o for o in changes if o is not c]) != whole]

    def _without_needless(self, changes: list[Change]) -> list[Change]:
        for change in [change for change in changes if change in self._gentle][::-1]:
            rest = [other for other in changes if other is not change]
            if (outcome := self._outcome(self._after(rest))) and outcome.verdict == "fits":
                changes = rest
        return changes

    def _after(self, changes: Sequence[Change]) -> TrainConfig:
        settings = self._settings
        # The engine comes first, since it decides what a smaller batch does.
        for change in sorted(changes, key=lambda change: change in self._gentle):
            settings = change.apply(settings)
        return settings

    # Limits

    def _largest_batch(self) -> int | None:
        def at(size: int) -> TrainConfig:
            return replace(self._settings, batch_size=size, eval_batch_size=0)

        def training_peak(outcome: DryRunOutcome) -> int:
            phases = outcome.prediction.phases
            return max(phases[name].peak_allocated or 0 for name in ("forward", "backward"))

        size = self._settings.batch_size
        start = [1] if self._base.failing_phase not in (None, "eval") else [size, size * 2]
        largest = None
        if self._state_fits(self._base):
            largest = self._last_that_fits(BATCHES, at, float, training_peak, start)
        words = f"{largest:,}{' or more' if largest == BATCHES[-1] else ''}" if largest else "none"
        self._answer.largest_batch = largest
        self._answer.limits.append(
            ("largest batch", f"{words}, with the other settings as they are")
        )
        return largest

    def _fewest_gpus(self, helpful: list[Change]) -> None:
        s = self._settings
        if self._base.fits_gpu and s.gpus == 1:
            self._answer.fewest_gpus = 1
            self._answer.limits.append(("fewest GPUs", "1"))
            return
        # If the user's own settings fit no number of GPUs, the gentle changes may.
        for changes in [[], helpful][: 1 + bool(helpful)]:

            def at(gpus: int, changes: list[Change] = changes) -> TrainConfig:
                keep = gpus == 1 and not s.is_sharded or self._base.fits_gpu and gpus <= s.gpus
                settings = replace(s, gpus=gpus) if keep else sharded(s, gpus)
                for change in changes:
                    settings = change.apply(settings)
                return settings

            start = [s.gpus, 1] if self._base.fits_gpu else self._likely_gpus()
            fewest = self._last_that_fits(GPU_COUNTS, at, lambda n: 1 / n, _peak, start)
            if fewest:
                break
        self._answer.fewest_gpus = fewest
        if fewest is None:
            self._answer.limits.append(("fewest GPUs", f"no number up to {GPU_COUNTS[0]} fits"))
            return
        flags = replace(at(fewest), gpus=s.gpus).flags_since(s)
        self._answer.limits.append(("fewest GPUs", f"{fewest}{f', with {flags}' if flags else ''}"))
        if self._base.verdict != "fits":
            for gpus in [n for n in reversed(GPU_COUNTS) if n >= fewest and n > s.gpus][:3]:
                self._offer({", ".join(filter(None, [_names(changes), "more GPUs"])): at(gpus)})
                if (outcome := self._outcome(at(gpus))) is None or not outcome.gpu_is_tight:
                    break

    def _likely_gpus(self) -> list[int]:
        """Where to start: as many as leave room for the activations, once the state is divided."""
        s, prediction = self._settings, self._base.prediction
        if s.strategy not in ("fsdp", "zero3"):
            return [GPU_COUNTS[0], max(s.gpus, 2)]
        state = prediction.phases["optimizer_step"].end_allocated or 0
        room = AIM * self._base.request.room(s) - (prediction.peak_allocated - state)
        enough = [n for n in GPU_COUNTS if n > s.gpus and n * room >= s.gpus * state]
        return [s.gpus, min(enough, default=GPU_COUNTS[0])]

    def _last_that_fits(
        self,
        values: Sequence[int],
        at: Callable[[int], TrainConfig],
        scale: Callable[[int], float],
        measure: Callable[[DryRunOutcome], int],
        start: list[int],
    ) -> int | None:
        """Memory rises along `values`, and `measure` is about linear in `scale(value)`."""
        low, high = -1, len(values)  # the last known to fit, and the first known not to
        points: list[tuple[float, int]] = []
        planned = [values.index(value) for value in start if value in values]
        for attempt in range(len(values) + len(planned)):
            if high - low <= max(1, low * CLOSE_ENOUGH):
                break
            index = (low + high) // 2
            if planned:
                index = planned.pop(0)
                if not low < index < high:
                    continue
            elif len(points) == 1:
                index = min(max(index if high < len(values) else 0, low + 1), high - 1)
            elif points and attempt < len(start) + GUESSES:
                (x0, y0), (x1, y1) = points[-2:]
                if slope := (y1 - y0) / (x1 - x0):
                    x = x1 + (AIM * self._base.request.room(self._settings) - y1) / slope
                    index = min(range(low + 1, high), key=lambda i: abs(scale(values[i]) - x))
            outcome = self._outcome(at(values[index]))
            if outcome is not None:
                points.append((scale(values[index]), measure(outcome)))
            low, high = (index, high) if outcome and outcome.fits_gpu else (low, index)
        return values[low] if low >= 0 else None

    # Dry runs

    def _changes(self, change: Change) -> bool:
        return change.apply(self._settings) != self._settings

    def _is_enough(self, outcome: DryRunOutcome | None) -> bool:
        """A plan that is tight is helped only by one that is not."""
        return outcome is not None and outcome.fits and outcome.verdict != self._base.verdict

    def _offer(self, named: dict[str, TrainConfig]) -> list[bool | None]:
        """For each, whether it is enough; None if it cannot be tried."""
        enough: list[bool | None] = []
        for name, outcome in zip(named, self._dry_runs(list(named.values())), strict=True):
            if isinstance(outcome, str):
                self._answer.untried.append(f"{name}: {outcome}")
                enough.append(None)
                continue
            change = outcome.settings.flags_since(self._settings)
            if self._settings.offload and not outcome.settings.offload:
                name += ", without --offload"
            if all(option.change != change for option in self._answer.options):
                self._answer.options.append(Option(change, name, outcome))
            enough.append(self._is_enough(outcome))
        return enough

    def _outcomes(self, settings: Sequence[TrainConfig]) -> list[DryRunOutcome | None]:
        return [None if isinstance(found, str) else found for found in self._dry_runs(settings)]

    def _outcome(self, settings: TrainConfig) -> DryRunOutcome | None:
        return self._outcomes([settings])[0]


def add_allocator_option(answer: PlanResult) -> None:
    """Where the tensors would fit but the allocator's gaps do not."""
    base = answer.outcome
    if prediction := base.prediction.with_expandable_segments:
        outcome = replace(base, prediction=prediction, needs_small_context=False)
        if outcome.fits:
            change = expandable_segments_setting()
            answer.options.append(Option(change, "less fragmentation", outcome))


def _peak(outcome: DryRunOutcome) -> int:
    return outcome.prediction.peak_allocated


def _names(changes: Sequence[Change]) -> str:
    return ", ".join(change.name for change in changes)
