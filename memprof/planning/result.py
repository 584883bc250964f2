"""A plan, as Python sees it."""

from typing import Any

from memprof.planning.answer import Answer
from memprof.units import format_size


class Plan:
    """A prediction for one GPU. Print it; each key of `to_dict()` is also an attribute."""

    def __init__(self, answer: Answer) -> None:
        self._answer = answer

    def to_dict(self) -> dict[str, Any]:
        """What `memprof plan --json` prints."""
        return self._answer.to_dict()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in (values := self.to_dict()):
            raise AttributeError(f"a plan has no attribute {name!r}")
        return values[name]

    def __dir__(self) -> list[str]:
        return ["to_dict", *self.to_dict()]

    def __str__(self) -> str:
        from memprof.report.plan_terminal import render_text

        return render_text(self._answer)

    def __repr__(self) -> str:
        peak = format_size(self.peak_reserved)
        return f"<memprof plan: {self.verdict}, {peak} reserved, {self.gpu}>"

    def _repr_html_(self) -> str:
        from memprof.report.plan_page import render_fragment

        return render_fragment(self._answer)
