"""Replaces attributes, and puts them back."""

from collections.abc import Callable
from typing import Any


class Patches:
    """The replacements made by one owner, undone together in reverse order."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def wrap(self, owner: Any, name: str, make_wrapper: Callable[[Any], Any]) -> None:
        original = getattr(owner, name)
        wrapper = make_wrapper(original)
        setattr(owner, name, wrapper)

        def restore() -> None:
            # If someone has wrapped ours in turn, it stays in their chain and passes calls on.
            if getattr(owner, name, None) is wrapper:
                setattr(owner, name, original)

        self._undo.append(restore)

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
