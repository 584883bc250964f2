"""One line that says what a plan is working on, and leaves nothing behind."""

import importlib.util

from rich.console import Console
from rich.progress import Progress, TextColumn, TimeElapsedColumn

from memprof.analysis.finding_text import printable


class PlanProgress(Progress):
    """rich's display on standard error, with one task."""

    def __init__(self, quiet: bool) -> None:
        # In a notebook, rich needs ipywidgets and warns without it.
        in_notebook = None if importlib.util.find_spec("ipywidgets") else False
        console = Console(stderr=True, force_jupyter=in_notebook)
        super().__init__(
            TextColumn("memprof: {task.description}", markup=False),
            TimeElapsedColumn(),
            console=console,
            transient=True,
            redirect_stdout=False,
            disable=quiet or not (console.is_terminal or console.is_jupyter),
        )
        self._task = self.add_task("starting")

    def show(self, text: str) -> None:
        self.update(self._task, description=printable(text))
