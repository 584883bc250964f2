"""torch's own parts that a rehearsal changes: loaders, saving, and what the null cuDNN lacks."""

import dis
import functools
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from memprof.common.own_files import is_own
from memprof.planning.assumptions import RECURRENT

if TYPE_CHECKING:
    from memprof.simulate.rehearsal import Rehearsal

_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def adapt(torch: Any, rehearsal: "Rehearsal") -> None:
    torch.serialization.set_crc32_options(False)  # it would read every byte of a checkpoint
    visible = torch.cuda._parse_visible_devices

    def first_cards() -> list[int]:
        """A script may pick card 3 of its real machine."""
        return list(range(min(len(visible()), int(os.environ["MEMPROF_NULL_GPUS"]))))

    torch.cuda._parse_visible_devices = first_cards

    def without_cudnn(function: Callable[..., Any], what: str | None) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return function(*args, **kwargs)
            was_on, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
            if what and was_on:
                rehearsal.assumptions.assume(what)
            try:
                return function(*args, **kwargs)
            finally:
                torch.backends.cudnn.enabled = was_on

        return call

    for name in _RECURRENT:
        setattr(torch._VF, name, without_cudnn(getattr(torch._VF, name), RECURRENT))
    layer = torch.nn.RNNBase
    layer.flatten_parameters = without_cudnn(layer.flatten_parameters, None)
    for name in ("ctc_loss", "grid_sample", "affine_grid"):
        function = getattr(torch.nn.functional, name)
        setattr(torch.nn.functional, name, without_cudnn(function, f"{name} runs without cuDNN."))


def adapt_loaders(module: Any, rehearsal: "Rehearsal") -> None:
    kind = module._BaseDataLoaderIter
    load = kind.__next__

    @functools.wraps(load)
    def __next__(batches: Any) -> Any:
        try:
            length = len(batches) if batches._dataset_kind == module._DatasetKind.Map else None
        except TypeError:
            length = None
        expects_end = _expects_an_end(sys._getframe(1))
        if not rehearsal.pace.may_load(id(batches), batches._num_yielded, length, expects_end):
            raise StopIteration
        return load(batches)

    kind.__next__ = __next__


def _expects_an_end(frame: Any) -> bool:
    """A script's own `next(batches)` may count on the loader's length."""
    while frame.f_back and is_own(frame.f_code.co_filename):  # the profiler's own wrapper
        frame = frame.f_back
    is_loop = dis.opname[frame.f_code.co_code[frame.f_lasti]] == "FOR_ITER"
    return is_loop or frame.f_globals.get("__name__", "").startswith(("accelerate.", "lightning"))
