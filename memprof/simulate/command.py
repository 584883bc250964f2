"""`memprof run --simulate`: runs the same command again, on the null driver and over a shadow.

The shadow (csrc/shadow.h) takes every change to the file system. Only the recordings and the
report are kept from it.
"""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import memprof
from memprof.capture.core.launch_info import rank_and_world_size
from memprof.common.errors import InputError
from memprof.common.messages import warn
from memprof.common.units import format_size
from memprof.oom.limits import NCCL_BUFFERS, SMALLEST_CONTEXT, TYPICAL_CONTEXT
from memprof.planning.cards import GpuSpec, find_card
from memprof.planning.guards import QUIET
from memprof.planning.one_rank import without_launcher
from memprof.planning.settings import GPUS_ON_A_NODE
from memprof.recording.runs import DEFAULT_FOLDER
from memprof.recording.schema import SUFFIX
from memprof.runtime.profiler import is_disabled
from memprof.simulate import landlock, null_driver
from memprof.simulate.blocks import MOST_GPUS
from memprof.simulate.settings import VARIABLE, RehearsalSettings

MOST_RANKS = 4096
REPORT = "report.html"
# These would start the job where the null driver is not, and so for real.
_ELSEWHERE = """srun sbatch salloc qsub bsub ssh pdsh docker podman kubectl sky ray apptainer
singularity enroot sudo"""
_PASSED_ON = (
    (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2) if os.name == "posix" else ()
)


def rehearse(args: argparse.Namespace) -> int | None:
    """The exit status, or None where this process is to run the program itself."""
    if args.simulate is None:
        if given := [name for name in ("gpus", "steps") if getattr(args, name) is not None]:
            raise InputError(f"--{given[0]} is for a rehearsal: add --simulate GPU")
        return None
    if VARIABLE in os.environ:
        return None
    card = _checked(args)
    rank, ranks = rank_and_world_size()
    if rank:  # under a launcher, rank 0 stands for all
        return 0
    gpus = args.gpus or ranks
    settings = RehearsalSettings(
        card.name, gpus, min(gpus, GPUS_ON_A_NODE), args.steps, _assumed_of(card)
    )
    # With no ranks, this is how one process gets several cards.
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", "").count(",") + 1
    settings.cards = min(listed, MOST_GPUS) if args.gpus is None and gpus == 1 else settings.on_node
    folder = Path(args.folder or DEFAULT_FOLDER).expanduser().resolve()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot write to {folder} ({error.strerror}): give -o DIR") from None
    with _private_folder() as home:
        cache = _compilers_cache(home)
        variables = _variables(card, settings, home, cache)
        warn(f"rehearsing on a simulated {card.name}. Values are not real, and no file is changed.")
        try:
            status = _run(variables, [home, cache])
        finally:
            _keep_results(home / "files" / folder.relative_to("/"), folder)
    if status < 0:  # so that a shell sees what it would have
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    return status


def why_cannot_rehearse() -> str | None:
    if lack := null_driver.why_unavailable():
        return lack
    if null_driver.torch_version() < (2, 9):  # the first with torch.library.get_kernel
        return "that needs torch 2.9 or later"
    return None


def _checked(args: argparse.Namespace) -> GpuSpec:
    card = find_card(args.simulate)
    if args.gpus is not None and not 1 <= args.gpus <= MOST_RANKS:
        raise InputError(f"--gpus takes a whole number from 1 to {MOST_RANKS:,}, not {args.gpus}")
    if args.steps is not None and args.steps < 1:
        raise InputError(f"--steps must be at least 1, not {args.steps}")
    if lack := why_cannot_rehearse():
        raise InputError(f"cannot rehearse here, since {lack}; `memprof plan` predicts without it")
    if is_disabled():
        raise InputError("MEMPROF_DISABLE is set, so a rehearsal would record nothing: unset it")
    program = next((word for word in args.program if word != "--"), "")
    if args.module is None and os.path.basename(program) in _ELSEWHERE.split():
        raise InputError(
            f"{program} would start the job outside the rehearsal: give the command that it "
            "runs, and --gpus N for its ranks"
        )
    return card


def _assumed_of(card: GpuSpec) -> list[str]:
    too_old = f"torch's CUDA 13 build cannot run on a real {card.name}: use a CUDA 12 build there."
    return [
        *card.caveats,
        *[too_old] * (card.capability < (7, 5) and null_driver.cuda_release() == "13"),
        f"The CUDA context takes {format_size(TYPICAL_CONTEXT)}. A real one takes from "
        f"{format_size(SMALLEST_CONTEXT)}, and NCCL adds about {format_size(NCCL_BUFFERS)}.",
    ]


@contextlib.contextmanager
def _private_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="memprof-", ignore_cleanup_errors=True) as name:
        home = Path(name).resolve()
        for part in ("files", "gone", "driver"):
            (home / part).mkdir()
        yield home


def _compilers_cache(home: Path) -> Path:
    """Apart from the real one, since a rehearsal's kernels are empty."""
    with contextlib.suppress(OSError, RuntimeError):
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        (cache := caches / "memprof" / "rehearsals").mkdir(parents=True, exist_ok=True)
        if os.access(cache, os.W_OK):
            return cache.resolve()
    return home / "cache"


def _variables(
    card: GpuSpec, settings: RehearsalSettings, home: Path, cache: Path
) -> dict[str, str]:
    named = GpuSpec(f"{card.name} (simulated)", card.capacity, card.capability)
    paths = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    if "-packages" not in (checkout := str(Path(memprof.__path__[0]).parent)):
        paths.append(checkout)
    return {
        **without_launcher(os.environ),
        **null_driver.loader_variables(home / "driver"),
        **null_driver.card_variables(named, settings.cards),
        **settings.variables(),
        **QUIET,
        "MEMPROF_NULL_SHADOW": str(home),
        "MEMPROF_NULL_CACHE": str(cache),
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }


def _run(variables: dict[str, str], writable: list[Path]) -> int:
    command = [sys.executable, "-m", "memprof", *sys.argv[1:]]
    with subprocess.Popen(
        command,
        env=variables,
        close_fds=False,
        preexec_fn=lambda: landlock.allow_changes_only_in(writable),
    ) as child:
        before = {
            number: signal.signal(number, lambda number, _: child.send_signal(number))
            for number in _PASSED_ON
        }
        # A terminal sends Ctrl-C to the child too.
        before[signal.SIGINT] = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            return child.wait()
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def _keep_results(shadow: Path, folder: Path) -> None:
    """The folder may be the one that has the script's checkpoints, so files go by name."""
    recordings = [path for path in shadow.glob(f"rank*{SUFFIX}") if not path.is_symlink()]
    snapshots = [path.with_suffix(".pickle") for path in recordings]
    for path in (*recordings, *snapshots, shadow / REPORT):
        is_new = path.name == REPORT or not (folder / path.name).exists()
        if is_new and path.is_file() and not path.is_symlink():
            shutil.copy2(path, folder / path.name)
