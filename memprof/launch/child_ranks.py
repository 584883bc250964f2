"""Tells the processes of `torch.multiprocessing.spawn` that they are ranks of one job.

No variable says so, and `spawn` catches their errors before any exit handler could see them.
"""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from memprof.common.patching import Patches
from memprof.launch.environment import Command

Function = Callable[..., Any]
# Profiles this process. Returns the function that ends that, given the error if there is one.
Start = Callable[[Command], Callable[[BaseException | None], None]]


@dataclass
class _ProfiledRank:
    """Stands in for the function given to `mp.spawn`, and is pickled with it."""

    function: Function
    start: Start
    command: Command
    processes: int
    parent: str

    def __call__(self, index: int, *args: Any) -> Any:
        from memprof.capture.core import launch_info

        launch_info.spawned = launch_info.Spawned(index, self.processes, self.parent)
        finish, failure = self.start(self.command), None
        try:
            return self.function(index, *args)
        except BaseException as error:
            failure = error
            raise
        finally:
            finish(failure)
            del failure


def follow_spawned_ranks(module: Any, patches: Patches, command: Command, start: Start) -> None:
    def wrap(original: Function) -> Function:
        signature = inspect.signature(original)

        @functools.wraps(original)
        def start_processes(*args: Any, **kwargs: Any) -> Any:
            call = signature.bind(*args, **kwargs)
            # torchrun's functions go through here too, and their ranks come from variables.
            if not _is_elastic(call.arguments["fn"]):
                call.arguments["fn"] = _ProfiledRank(
                    call.arguments["fn"],
                    start,
                    command,
                    call.arguments.get("nprocs", 1),
                    f"{command.id}/{os.getpid()}",
                )
            return original(*call.args, **call.kwargs)

        return start_processes

    # The package's attribute `spawn` is the function, which hides the module of that name.
    for owner in (module, sys.modules["torch.multiprocessing.spawn"]):
        patches.wrap(owner, "start_processes", wrap)


def _is_elastic(function: Function) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("torch.distributed.elastic")
