"""Picks, among all the failures in a log, the one that started them."""

from dataclasses import dataclass, field

from memprof.explain.events import Event, Events

_HOST = ("oom_kill", "sigkill", "shared_memory")
_PEER = ("lost_peer", "timeout")


@dataclass
class Blame:
    first: Event | None = None  # None: nothing ended the run that could be about memory
    alongside: list[Event] = field(default_factory=list)  # other allocations that failed with it
    consequences: list[Event] = field(default_factory=list)  # ranks that lost a peer
    survived: list[Event] = field(default_factory=list)  # allocations that the program did without
    unrelated: Event | None = None  # an error or a cancellation that is not about memory
    exited: Event | None = None
    earlier_attempts: int = 0


def assign_blame(found: Events) -> Blame:
    blame = Blame()
    fatal: list[Event] = []
    for event in found.events:
        survived = event.kind == "memory" and _was_survived(event, found)
        (blame.survived if survived else fatal).append(event)
    events, blame.earlier_attempts = _last_attempt(fatal)

    def of_kind(*kinds: str) -> list[Event]:
        return [event for kind in kinds for event in events if event.kind == kind]

    blame.consequences = of_kind(*_PEER)
    blame.exited = next(iter(of_kind("exit")), None)
    # An exception that training outlived did not end the run.
    errors = [e for e in of_kind("cancelled", "error") if not e.chained]
    errors = [e for e in errors if e.progress == events[-1].progress]
    if failed := of_kind("memory"):
        blame.first = _first_to_fail(failed, found.first_rank)
        blame.alongside = [event for event in failed if event is not blame.first]
        if not blame.first.frames and _is_from_library(blame.first):
            # NCCL logs the reason itself, and then raises an error that leaves it out.
            raised = (e for e in errors if e.rank == blame.first.rank or blame.first.rank is None)
            blame.first.frames = next((e.frames for e in raised if "nccl" in e.text.lower()), [])
        return blame
    for event in of_kind(*_HOST):
        # Launchers and schedulers send SIGKILL too, to clean up after something else.
        if event.kind != "sigkill" or not any(_explains(e, event, events) for e in errors):
            blame.first = event
            blame.alongside = [other for other in of_kind(*_HOST) if other is not event]
            return blame
    blame.unrelated = next(iter(errors or of_kind("error")[-1:]), None)
    if blame.consequences:
        blame.first = next((e for e in blame.consequences if e.frames), blame.consequences[0])
        blame.unrelated = next(iter(errors), None)
    return blame


def _was_survived(event: Event, found: Events) -> bool:
    later = found.progress - event.progress
    if event.retried:
        return later > 0
    # Buffered output appears after an uncaught exception's traceback, and proves nothing.
    looks_uncaught = event.frames or event.text.startswith(("torch.", "Runtime"))
    return later > 1 and not looks_uncaught and not _is_from_library(event)


def _is_from_library(event: Event) -> bool:
    return event.message is not None and event.message.library is not None


def _last_attempt(events: list[Event]) -> tuple[list[Event], int]:
    """A rank that runs out of memory a second time was restarted, or tried again."""
    start = attempts = 0
    seen: dict[tuple[object, ...], Event] = {}
    for at, event in enumerate(events):
        if event.message is None or event.chained or event.message.library:
            continue
        who = (event.rank, event.message.device)
        before = seen.get(who)
        if before and _is_new_attempt(before, event):
            start, attempts, seen = at, attempts + 1, {}
        seen.setdefault(who, event)
    return events[start:], attempts


def _is_new_attempt(before: Event, event: Event) -> bool:
    if before.message == event.message or (before.frames and not event.frames):
        return False  # printed again, by a logger or a launcher
    return before.progress < event.progress or before.retried or event.rank is not None


def _first_to_fail(failed: list[Event], first_rank: int | None) -> Event:
    candidates = [event for event in failed if event.rank == first_rank is not None] or failed
    first = candidates[0]
    # The same failure may be printed again in full, where the first was cut off or had no stack.
    same = [event for event in failed if _is_same_failure(event, first)]
    return max(same, key=lambda event: (_has_figures(event), bool(event.frames)))


def _is_same_failure(event: Event, first: Event) -> bool:
    if event.message is None or first.message is None:
        return False
    if event.rank != first.rank and None not in (event.rank, first.rank) and _has_figures(first):
        return False
    return event.message.figures.requested == first.message.figures.requested


def _has_figures(event: Event) -> bool:
    return event.message is not None and event.message.figures.allocated is not None


def _explains(error: Event, kill: Event, events: list[Event]) -> bool:
    if error.kind == "cancelled":
        return True
    is_earlier = next(e for e in events if e is error or e is kill) is error
    return is_earlier and None not in (error.rank, kill.rank) and error.rank != kill.rank
