"""Passes the run on to Ray's workers where they do not inherit it.

A cluster that `ray.init()` starts has the driver's environment. One that was already running
does not, and a PYTHONPATH in `runtime_env` replaces ours.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

from memprof.common.patching import Patches
from memprof.launch.environment import STARTUP, Command


def follow_ray_workers(ray: Any, patches: Patches, command: Command) -> None:
    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def init(*args: Any, **kwargs: Any) -> Any:
            address = (args[0] if args else kwargs.get("address")) or os.environ.get("RAY_ADDRESS")
            given = kwargs.get("runtime_env") or {}
            # A submitted job's environment is merged with this one, and may not share a name.
            is_submitted = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
            if isinstance(given, dict) and not is_submitted and not kwargs.get("job_config"):
                theirs = given.get("env_vars") or {}
                if address not in (None, "local") or "PYTHONPATH" in theirs:
                    paths = f"{STARTUP}{os.pathsep}{theirs.get('PYTHONPATH', '${PYTHONPATH}')}"
                    variables = {**theirs, **command.variables(), "PYTHONPATH": paths}
                    kwargs["runtime_env"] = {**given, "env_vars": variables}
            return original(*args, **kwargs)

        return init

    if hasattr(ray, "init"):
        patches.wrap(ray, "init", wrap)
