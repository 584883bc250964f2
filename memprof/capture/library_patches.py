"""Patches on libraries whose work torch's own hooks misread.

DeepSpeed builds its fp32 partitions in set-up, reduces gradients after autograd has returned, and
calls the real optimizer once for each parameter group. accelerate's batch size search swallows
errors that no hook has seen. One `generate()` is many model calls, and a DataLoader's workers
are other processes.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch.compiler import is_compiling

from memprof.capture.core import deepspeed_zero
from memprof.capture.core.attributes import instance_dict
from memprof.capture.recorder import Recorder
from memprof.capture.saves import SavePatches
from memprof.common.imports import when_imported
from memprof.common.patching import Patches
from memprof.common.phase_rules import phase_of_update
from memprof.recording.schema import SettingsEvent
from memprof.sources.torch_private import never_compiled

Method = Callable[..., Any]


class LibraryPatches:
    """Patches each library when the program imports them."""

    def __init__(
        self, recorder: Recorder, patches: Patches, on_error: Callable[[BaseException], None]
    ) -> None:
        self._recorder = recorder
        self._patches = patches
        self._on_error = on_error
        self._run = recorder.boundary.run
        self._described: int | None = None

    def install(self) -> None:
        for name, patch in (
            ("deepspeed.runtime.engine", self._patch_deepspeed),
            ("accelerate.utils.memory", self._patch_batch_size_search),
            ("transformers.generation.utils", self._patch_generation),
            ("torch.utils.data.dataloader", self._patch_loader),
        ):
            self._patches.on_undo(when_imported(name, functools.partial(self._run, patch)))
        SavePatches(self._recorder, self._patches, self._on_error).install()

    def _patch_batch_size_search(self, module: Any) -> None:
        def wrap(original: Method) -> Method:
            @functools.wraps(original)
            def should_reduce_batch_size(exception: BaseException) -> Any:
                self._on_error(exception)
                return original(exception)

            return should_reduce_batch_size

        if hasattr(module, "should_reduce_batch_size"):
            self._patches.wrap(module, "should_reduce_batch_size", wrap)

    def _patch_generation(self, module: Any) -> None:
        machine = self._recorder.machine

        def wrap(original: Method) -> Method:
            @functools.wraps(original)
            @never_compiled
            def generate(*args: Any, **kwargs: Any) -> Any:
                if is_compiling() or not self._run(machine.generation_begins):
                    return original(*args, **kwargs)
                try:
                    return original(*args, **kwargs)
                except Exception as error:
                    self._on_error(error)
                    raise
                finally:
                    self._run(machine.generation_ends)

            return generate

        if hasattr(getattr(module, "GenerationMixin", None), "generate"):
            self._patches.wrap(module.GenerationMixin, "generate", wrap)

    def _patch_loader(self, module: Any) -> None:
        def wrap(original: Method) -> Method:
            @functools.wraps(original)
            @never_compiled
            def __iter__(loader: Any) -> Any:
                batches = original(loader)
                if not is_compiling():
                    self._run(self._recorder.loader_started, loader, batches)
                return batches

            return __iter__

        self._patches.wrap(module.DataLoader, "__iter__", wrap)

    def _patch_deepspeed(self, module: Any) -> None:
        engine = getattr(module, "DeepSpeedEngine", None)
        for name, begin, end in (
            ("_configure_optimizer", self._building_begins, self._building_ends),
            ("allreduce_gradients", lambda _: "backward", None),
            ("_take_model_step", self._update_begins, self._update_ends),
        ):
            if hasattr(engine, name):
                self._patches.wrap(engine, name, functools.partial(self._in_phase, begin, end))

    def _in_phase(
        self, begin: Callable[[Any], str], end: Callable[[Any, bool], None] | None, original: Method
    ) -> Method:
        machine = self._recorder.machine

        @functools.wraps(original)
        def method(engine: Any, *args: Any, **kwargs: Any) -> Any:
            phase, succeeded = self._run(begin, engine), False
            if phase is None:
                return original(engine, *args, **kwargs)
            self._run(machine.enter, phase)
            try:
                result = original(engine, *args, **kwargs)
                succeeded = True
                return result
            except Exception as error:
                self._on_error(error)
                raise
            finally:
                self._run(machine.leave, phase)
                if end is not None:
                    self._run(end, engine, succeeded)

        return method

    def _building_begins(self, engine: Any) -> str:
        self._describe(engine)
        self._recorder.machine.training_begins()
        return "optimizer_init"

    def _building_ends(self, engine: Any, succeeded: bool) -> None:
        if succeeded:
            self._recorder.models.uses_zero(engine.optimizer, self._recorder.rows)

    def _update_begins(self, engine: Any) -> str:
        self._describe(engine)
        recorder = self._recorder
        recorder.models.uses_zero(engine.optimizer, recorder.rows)
        recorder.machine.step_owners.add(id(self))  # or each parameter group would end a step
        state = instance_dict(deepspeed_zero.inner_optimizer(engine.optimizer)).get("state", {})
        # Plain SGD never has state.
        is_first = engine.global_steps == engine.skipped_steps and not any(state.values())
        return phase_of_update(is_first)

    def _update_ends(self, engine: Any, succeeded: bool) -> None:
        machine = self._recorder.machine
        machine.step_owners.discard(id(self))
        if succeeded and not machine.step_owners:
            machine.step_ends(engine.global_steps)

    def _describe(self, engine: Any) -> None:
        if self._described == id(engine):
            return
        self._described = id(engine)
        offloads = (engine.zero_offload_optimizer(), engine.zero_offload_param())
        half = "bf16" if engine.bfloat16_enabled() else "fp16" if engine.fp16_enabled() else None
        settings = {
            "zero_stage": int(engine.zero_optimization_stage()),
            "zero_offload": any(getattr(o, "device", "none") != "none" for o in offloads),
            "zero_precision": half or "fp32",
        }
        self._recorder.record(SettingsEvent(settings))
