"""Follows the ranks that a program under `memprof run` starts itself.

Only the calls that start ranks are patched, so DataLoader workers are left alone.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from memprof.capture.core import launch_info
from memprof.common.imports import when_imported
from memprof.runtime import profiler

Function = Callable[..., Any]
Start = Callable[[str], "profiler.Profiler | None"]  # profiles this process, into a folder

# Lightning's DDP runs the script again, with a command from one of these functions.
_RELAUNCHERS = tuple(
    f"{package}.strategies.launchers.subprocess_script"
    for package in (
        "lightning.fabric",
        "lightning.pytorch",
        "lightning_fabric",
        "pytorch_lightning",
    )
)
_COMMAND_MAKERS = ("_basic_subprocess_cmd", "_hydra_subprocess_cmd")


def follow_child_ranks(active: profiler.Profiler, start: Start) -> None:
    patches: dict[str, Function] = {
        "torch.multiprocessing": functools.partial(_follow_spawn, start),
        **dict.fromkeys(_RELAUNCHERS, _follow_relaunch),
    }
    for name, patch in patches.items():
        action = functools.partial(active.boundary.run, patch, active)
        active.patches.on_undo(when_imported(name, action))


@dataclass
class _ProfiledRank:
    """Stands in for the function given to `mp.spawn`, and is pickled with it."""

    function: Function
    start: Start
    folder: str
    processes: int
    parent: str

    def __call__(self, index: int, *args: Any) -> Any:
        launch_info.spawned = launch_info.Spawned(index, self.processes, self.parent)
        active, failure = self.start(self.folder), None
        try:
            return self.function(index, *args)
        except BaseException as error:
            failure = error
            raise
        finally:
            if active is not None:
                active.finish(failure)
            del failure


def _follow_spawn(start: Start, active: profiler.Profiler, module: Any) -> None:
    def wrap(original: Function) -> Function:
        signature = inspect.signature(original)

        @functools.wraps(original)
        def start_processes(*args: Any, **kwargs: Any) -> Any:
            call = signature.bind(*args, **kwargs)
            active.has_spawned = True
            call.arguments["fn"] = _ProfiledRank(
                call.arguments["fn"],
                start,
                str(active.path.parent),
                call.arguments.get("nprocs", 1),
                active.path.name,
            )
            return original(*call.args, **call.kwargs)

        return start_processes

    # The package's attribute `spawn` is the function, which hides the module of that name.
    for owner in (module, sys.modules["torch.multiprocessing.spawn"]):
        active.patches.wrap(owner, "start_processes", wrap)


def _follow_relaunch(active: profiler.Profiler, module: Any) -> None:
    through_memprof = ["-m", "memprof", "run", "-o", str(active.path.parent)]

    def profiled(command: list[str]) -> list[str]:
        if command[1:4] == through_memprof[:3]:  # one Lightning module imports from another
            return command
        return [command[0], *through_memprof, *command[1:]]

    def wrap(original: Function) -> Function:
        @functools.wraps(original)
        def make_command(*args: Any, **kwargs: Any) -> Any:
            made = original(*args, **kwargs)
            return (profiled(made[0]), *made[1:]) if isinstance(made, tuple) else profiled(made)

        return make_command

    for name in _COMMAND_MAKERS:
        if hasattr(module, name):
            active.patches.wrap(module, name, wrap)
