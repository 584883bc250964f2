"""Real Lightning fits, under both of its package names."""

import copy
import gc
import importlib
import pickle
import subprocess
import sys
import textwrap
import weakref

import lightning
import pytest
import torch
from recorded import (
    EVERY_PHASE,
    alarms,
    only_recording,
    peak_of,
    phases_of,
    recordings_in,
    same_weights,
    steps_of,
    steps_with,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

import memprof
from memprof import MemProfLightningCallback
from memprof.common.units import MIB
from memprof.recording.schema import Evaluation

pytestmark = [pytest.mark.usefixtures("no_report"), pytest.mark.filterwarnings("ignore")]


class Regression:
    """Its root `forward` is never called, as in most LightningModules."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder = torch.nn.Sequential(torch.nn.Linear(32, 128), torch.nn.Dropout(0.1))
        self.head = torch.nn.Linear(128, 1)

    def loss(self, batch):
        return self.head(self.encoder(batch)).square().mean()

    def training_step(self, batch, index):
        loss = self.loss(batch)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, index):
        self.log("held_out", self.loss(batch))

    test_step = validation_step

    def predict_step(self, batch, index):
        return self.encoder(batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class Model(Regression, lightning.LightningModule):
    pass


class TwoOptimizers(Model):
    def __init__(self, counted):
        super().__init__()
        self.automatic_optimization = False
        self.counted = counted

    def training_step(self, batch, index):
        for optimizer in self.optimizers(use_pl_optimizer=self.counted):
            self.zero_grad()
            self.manual_backward(self.loss(batch))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters()) for part in (self.encoder, self.head)]


def batches(count=4):
    rows = torch.randn(16 * count, 32, generator=torch.Generator().manual_seed(1))
    return DataLoader(rows, batch_size=16)


def make_trainer(folder, callbacks=None, package=lightning, **changes):
    options = {
        "default_root_dir": folder,
        "accelerator": "cpu",
        "max_epochs": 2,
        "log_every_n_steps": 2,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        **changes,
    }
    callbacks = [MemProfLightningCallback()] if callbacks is None else callbacks
    return package.Trainer(callbacks=callbacks, **options)


def fit(folder, callbacks=None, model=None, **changes):
    trainer = make_trainer(folder, callbacks, **changes)
    trainer.fit(Model() if model is None else model, batches(), batches(3))
    return trainer


def methods_of(trainer):
    parts = (trainer, trainer._logger_connector, trainer.validate_loop, trainer.predict_loop)
    return [dict(vars(type(part))) for part in parts]


@pytest.mark.parametrize("name", ["lightning", "pytorch_lightning"])
def test_a_fit_has_every_phase_and_identical_weights(tmp_path, name):
    package = importlib.import_module(name)
    kind = type("Model", (Regression, package.LightningModule), {})
    plain = fit(tmp_path / "plain", [], kind(), package=package)
    profiled = fit(tmp_path, MemProfLightningCallback(), kind(), package=package)

    recording = only_recording(tmp_path)
    assert same_weights(plain.model, profiled.model)
    assert list(plain.logged_metrics) == list(profiled.logged_metrics)
    assert recording.status == "finished"
    assert set(phases_of(recording)) >= EVERY_PHASE
    assert steps_of(recording) == steps_with(recording, "backward") == list(range(1, 9))
    assert steps_with(recording, "optimizer_init") == [1]
    assert steps_with(recording, "eval") == [0, 4, 8]
    assert steps_with(recording, "save") == [4, 8]
    assert [evaluation.batches for evaluation in recording.all(Evaluation)] == [2, 3, 3]
    assert (recording.settings["max_steps"], recording.settings["batch_size"]) == (8, 16)
    assert alarms(recording) == []


def test_activations_made_in_the_optimizers_closure_are_not_its_own(tmp_path):
    class Wide(Model):
        def loss(self, batch):
            return super().loss(batch.repeat(256, 1))

    fit(tmp_path, model=Wide())

    recording = only_recording(tmp_path)
    assert peak_of(recording, "optimizer_step") < peak_of(recording, "forward") / 4


@pytest.mark.parametrize(
    ("changes", "steps", "evaluated_after"),
    [
        ({"accumulate_grad_batches": 3}, 4, [0, 2, 4]),
        ({"accumulate_grad_batches": 4, "val_check_interval": 2}, 2, [0, 1, 2]),
        ({"precision": "bf16-mixed", "gradient_clip_val": 1.0}, 8, [0, 4, 8]),
        ({"num_sanity_val_steps": 0, "logger": False}, 8, [4, 8]),
        ({"fast_dev_run": True}, 1, [1]),
        ({"max_epochs": -1, "max_steps": 5}, 5, [0, 4]),
    ],
)
def test_a_step_is_an_update(tmp_path, changes, steps, evaluated_after):
    trainer = fit(tmp_path, **changes)

    recording = only_recording(tmp_path)
    assert trainer.global_step == steps
    assert steps_of(recording) == steps_with(recording, "forward") == list(range(1, steps + 1))
    assert steps_with(recording, "eval") == evaluated_after
    assert alarms(recording) == []


@pytest.mark.parametrize("counted", [True, False])
def test_each_manual_update_is_a_step_even_if_lightning_does_not_count_it(tmp_path, counted):
    trainer = fit(tmp_path, model=TwoOptimizers(counted))

    recording = only_recording(tmp_path)
    assert trainer.global_step == (16 if counted else 0)
    assert steps_of(recording) == steps_with(recording, "backward") == list(range(1, 17))
    assert steps_with(recording, "optimizer_init") == [1, 2]
    assert steps_with(recording, "eval") == [0, 8, 16]
    assert alarms(recording) == []


def test_a_resumed_fit_counts_on(tmp_path):
    checkpoint = fit(tmp_path / "first", [], max_epochs=1).checkpoint_callback.best_model_path
    make_trainer(tmp_path).fit(Model(), batches(), ckpt_path=checkpoint)

    recording = only_recording(tmp_path)
    assert steps_of(recording) == steps_with(recording, "optimizer_step") == [5, 6, 7, 8]
    assert alarms(recording) == []


@pytest.mark.parametrize("entry", ["validate", "test", "predict"])
def test_the_other_entry_points_are_eval_alone_or_after_a_fit(tmp_path, entry):
    getattr(make_trainer(tmp_path / "alone"), entry)(Model(), batches(5))
    trainer = fit(tmp_path / "after")
    getattr(trainer, entry)(trainer.model, batches(5))

    alone, after = only_recording(tmp_path / "alone"), only_recording(tmp_path / "after")
    assert (alone.steps, after.steps) == (0, 8)
    assert "forward" not in phases_of(alone)
    assert alone.last(Evaluation).batches == after.last(Evaluation).batches == 5
    assert alarms(alone) == []


def test_what_the_module_clears_at_the_end_of_validation_is_not_left_over(tmp_path):
    class Collects(Model):
        def on_validation_start(self):
            self.outputs = []

        def validation_step(self, batch, index):
            self.outputs.append(self.encoder(batch.repeat(64, 1)))

        def on_validation_end(self):
            self.outputs.clear()

    fit(tmp_path, model=Collects())

    for evaluation in only_recording(tmp_path).all(Evaluation):
        assert evaluation.piled >= MIB / 2
        assert evaluation.end_allocated <= evaluation.start_allocated


class Quiet(Model):
    """It logs nothing, which torch.compile cannot trace."""

    def training_step(self, batch, index):
        return self.loss(batch)

    def validation_step(self, batch, index):
        return self.encoder(batch)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_large_validation_batch_is_an_eval_spike(tmp_path, is_compiled):
    model = torch.compile(Quiet(), backend="eager", fullgraph=True) if is_compiled else Quiet()
    rows = torch.ones(1, 32).expand(2**16, 32)
    large = DataLoader([rows, rows, rows], batch_size=None)
    make_trainer(tmp_path).fit(model, batches(), large)

    recording = only_recording(tmp_path)
    (spike,) = memprof.load(recording.path).findings
    assert spike.kind == "eval_spike"
    assert "65,536 is larger than training's 16" in spike.summary
    assert steps_of(recording) == steps_with(recording, "forward") == list(range(1, 9))
    assert [evaluation.batches for evaluation in recording.all(Evaluation)] == [2, 3, 3]


@pytest.mark.parametrize(
    ("hook", "kind"), [("training_step", "leak"), ("validation_step", "eval_residue")]
)
def test_outputs_that_are_never_cleared_are_named(tmp_path, hook, kind):
    def keep(self, batch, index):
        self.outputs.append(torch.ones(64, 1024))
        return self.loss(batch)

    model = type("Keeps", (Model,), {hook: keep})()
    model.outputs = []
    fit(tmp_path, model=model, max_epochs=20, enable_checkpointing=False)

    finding = memprof.load(only_recording(tmp_path).path).findings[0]
    assert (finding.kind, finding.holder) == (kind, "model.outputs[*]")
    assert finding.sites[0].code == "self.outputs.append(torch.ones(64, 1024))"


def test_the_tuners_trials_do_not_end_up_in_the_fits_recording(tmp_path):
    trainer, model = make_trainer(tmp_path), Model()
    tuner = lightning.pytorch.tuner.Tuner(trainer)
    tuner.lr_find(model, batches(), num_training=12, update_attr=False)
    trainer.fit(model, batches())

    trials, training = recordings_in(tmp_path)
    assert (trials.status, training.status) == ("finished", "finished")
    assert steps_of(training) == list(range(1, 9))


def test_peaks_reach_tensorboard_on_lightnings_own_steps(tmp_path):
    fit(tmp_path)
    (event_file,) = tmp_path.rglob("events.out.tfevents.*")
    events = EventAccumulator(str(event_file)).Reload()

    recording = only_recording(tmp_path)
    for phase in ("forward", "backward", "optimizer_step", "eval", "save"):
        highest = max(scalar.value for scalar in events.Scalars(f"memprof/{phase}_peak_mib"))
        assert highest == pytest.approx(peak_of(recording, phase) / MIB, abs=0.001)
    steps = [[s.step for s in events.Scalars(key)] for key in ("loss", "memprof/forward_peak_mib")]
    assert steps[0] == steps[1] == [1, 3, 5, 7]


def test_a_logger_that_refuses_the_peaks_is_one_warning(tmp_path, capsys):
    class Strict(lightning.pytorch.loggers.CSVLogger):
        def log_metrics(self, metrics, step=None):
            if any("/" in key for key in metrics):
                raise ValueError("no slashes")

    fit(tmp_path, logger=Strict(tmp_path))

    assert only_recording(tmp_path).steps == 8
    assert capsys.readouterr().err.count("logging to experiment trackers stopped") == 1


@pytest.mark.parametrize(
    ("hook", "phase"),
    [
        ("setup", "setup"),
        ("on_before_backward", "forward"),
        ("validation_step", "eval"),
        ("on_save_checkpoint", "save"),
    ],
)
def test_an_exception_is_recorded_and_leaves_nothing_patched(tmp_path, hook, phase):
    def fail(*args, **kwargs):
        raise KeyError("the user's own")

    trainer = make_trainer(tmp_path)
    before = methods_of(trainer)
    with pytest.raises(KeyError, match="the user's own"):
        trainer.fit(type("Fails", (Model,), {hook: fail})(), batches(), batches())

    end = only_recording(tmp_path).end
    assert (end.status, end.phase) == ("error", phase)
    assert end.error.startswith("KeyError")
    assert methods_of(trainer) == before


def test_two_callbacks_inside_profile_give_one_recording(tmp_path):
    with memprof.profile(tmp_path / "memprof-runs"):
        fit(tmp_path / "model", [MemProfLightningCallback(), MemProfLightningCallback()])

    assert steps_of(only_recording(tmp_path)) == list(range(1, 9))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_trainer_can_be_copied_before_and_after_a_fit(tmp_path, duplicate):
    trainer = duplicate(make_trainer(tmp_path, logger=False))
    trainer.fit(Model(), batches())
    duplicate(trainer).validate(Model(), batches())

    assert [recording.steps for recording in recordings_in(tmp_path)] == [8, 0]


def test_a_kept_callback_does_not_keep_the_model(tmp_path):
    callback = MemProfLightningCallback(tmp_path / "here")
    model = weakref.ref(fit(tmp_path, [callback]).model)
    gc.collect()

    assert model() is None
    assert memprof.load(tmp_path / "here").to_dict()["steps"] == 8


def test_disabled_it_records_and_logs_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("MEMPROF_DISABLE", "1")
    fit(tmp_path)
    (event_file,) = tmp_path.rglob("events.out.tfevents.*")

    assert recordings_in(tmp_path) == []
    assert b"memprof" not in event_file.read_bytes()


SCRIPT = """
    import sys
    {first}
    import torch
    import {package} as L

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch, index):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    trainer = L.Trainer(max_epochs=1, accelerator="cpu", logger=False, callbacks={callbacks})
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(3, 4)))
    print("loaded:", *(name for name in ("lightning", "pytorch_lightning") if name in sys.modules))
"""


@pytest.mark.slow
def test_importing_the_callback_first_does_not_load_the_other_package(tmp_path):
    script = textwrap.dedent(SCRIPT).format(
        first="from memprof import MemProfLightningCallback",
        package="pytorch_lightning",
        callbacks="MemProfLightningCallback()",
    )
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )

    assert "loaded: pytorch_lightning\n" in done.stdout, done.stderr
    assert steps_of(only_recording(tmp_path)) == [1, 2, 3]
    assert (tmp_path / "memprof-runs/report.html").exists()


@pytest.mark.slow
@pytest.mark.parametrize("package", ["lightning", "pytorch_lightning"])
def test_memprof_run_attaches_the_callback(tmp_path, cli, package):
    script = textwrap.dedent(SCRIPT).format(first="", package=package, callbacks=None)
    (tmp_path / "train.py").write_text(script)
    done = cli("run", "train.py", cwd=tmp_path)

    assert f"loaded: {package}\n" in done.stdout, done.stderr
    assert steps_with(only_recording(tmp_path), "save") == [3]
