"""Steps and phases are found by themselves, whatever the shape of the loop."""

import copy
import itertools

import pytest
import torch
from loops import batch, mlp, recording_in, rows_of, train
from torch.utils.checkpoint import checkpoint

import memprof
from memprof.recording import schema

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def model():
    torch.manual_seed(0)
    return mlp()


@pytest.fixture
def optimizer(model):
    return torch.optim.Adam(model.parameters())


def evaluate(model, batches=1, rows=32, gradients=False):
    model.eval()
    with torch.set_grad_enabled(gradients):
        for _ in range(batches):
            torch.nn.MSELoss()(model(batch(rows)), batch(rows))
    model.train()


def test_a_plain_loop(tmp_path, model, optimizer):
    with memprof.profile(tmp_path):
        train(model, optimizer, 3)
    recording = recording_in(tmp_path)
    assert recording.steps == 3
    assert rows_of(recording, "forward") == rows_of(recording, "backward") == [0, 1, 2]
    assert rows_of(recording, "optimizer_init") == [0]
    assert rows_of(recording, "optimizer_step") == [1, 2]
    assert rows_of(recording, "setup") == [-1]


@pytest.mark.parametrize(("fails_at", "phase"), [(0, "optimizer_init"), (3, "optimizer_step")])
def test_only_the_first_update_of_a_stateless_optimizer_may_be_making_state(
    tmp_path, model, fails_at, phase
):
    optimizer, updates = torch.optim.SGD(model.parameters()), itertools.count()

    def allocate(*_):
        torch.empty(2**50 if next(updates) == fails_at else 1, dtype=torch.uint8)

    optimizer.register_step_pre_hook(allocate)
    with pytest.raises(RuntimeError, match="allocate"), memprof.profile(tmp_path) as prof:
        train(model, optimizer, 5)
    assert [f.phase for f in prof.run.findings if f.kind == "oom"] == [phase]


def test_micro_batches_fold_into_one_step(tmp_path, model, optimizer):
    with memprof.profile(tmp_path):
        for _ in range(2):
            for _ in range(4):
                model(batch()).sum().backward()
            optimizer.step()
    recording = recording_in(tmp_path)
    assert (recording.steps, rows_of(recording, "eval")) == (2, [])
    assert recording.devices[0].batch_elements.tolist() == [4 * 32 * 64] * 2


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_belongs_to_backward(tmp_path, model, optimizer, reentrant):
    with memprof.profile(tmp_path):
        for _ in range(3):
            inputs = batch().requires_grad_()
            checkpoint(model, inputs, use_reentrant=reentrant).sum().backward()
            optimizer.step()
    recording = recording_in(tmp_path)
    assert (recording.steps, rows_of(recording, "eval")) == (3, [])
    assert recording.devices[0].batch_elements.tolist() == [32 * 64] * 3


def test_a_step_that_the_scaler_skips_is_no_step_and_delays_optimizer_init(
    tmp_path, model, optimizer
):
    scaler = torch.amp.GradScaler("cpu")
    with memprof.profile(tmp_path):
        for factor in (float("inf"), float("inf"), 1.0, 1.0):
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(batch()).float().mean() * factor
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    recording = recording_in(tmp_path)
    assert (recording.steps, rows_of(recording, "optimizer_init")) == (2, [0])


def test_a_closures_passes_are_not_booked_to_the_optimizer(tmp_path, model):
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2, history_size=1)

    def closure():
        optimizer.zero_grad()
        loss = model(batch(8192)).square().mean()
        loss.backward()
        return loss

    with memprof.profile(tmp_path) as prof:
        for _ in range(3):
            optimizer.step(closure)
    result = prof.run.to_dict()
    peaks = {name: p["peak_allocated"] for name, p in result["devices"][0]["phases"].items()}
    assert result["steps"] == 3
    assert peaks["backward"] > peaks["forward"] > 2 * peaks["optimizer_step"]


def test_a_subclass_that_calls_super_steps_once(tmp_path, model, optimizer):
    class Subclass(torch.optim.Adam):
        def step(self):
            super().step()

    with memprof.profile(tmp_path):
        train(model, Subclass(model.parameters()), 3)
    assert recording_in(tmp_path).steps == 3


def test_steps_go_on_after_an_optimizer_raised(tmp_path, model, optimizer):
    with memprof.profile(tmp_path):
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        train(model, optimizer, 3)
    assert recording_in(tmp_path).steps == 3


def test_optimizers_that_step_inside_backward_make_one_step(tmp_path, model):
    optimizers = {p: torch.optim.Adam([p]) for p in model.parameters()}
    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(lambda p: optimizers[p].step())
    with memprof.profile(tmp_path):
        for _ in range(3):
            model(batch()).sum().backward()
    assert recording_in(tmp_path).steps == 3


@pytest.mark.parametrize(("explicit", "steps"), [(False, 6), (True, 3)])
def test_two_optimizers_step_twice_unless_the_user_marks_steps(tmp_path, explicit, steps):
    models = [mlp(), mlp()]
    optimizers = [torch.optim.Adam(model.parameters()) for model in models]
    with memprof.profile(tmp_path) as prof:
        for _ in range(3):
            with prof.step() if explicit else torch.enable_grad():
                for model, optimizer in zip(models, optimizers, strict=True):
                    train(model, optimizer, 1)
    recording = recording_in(tmp_path)
    assert recording.steps == steps
    assert rows_of(recording, "optimizer_init") == ([0] if explicit else [0, 1])


@pytest.mark.parametrize("gradients", [False, True])
def test_evaluation_before_between_and_after_steps(tmp_path, model, optimizer, gradients):
    with memprof.profile(tmp_path):
        evaluate(model, 4, gradients=gradients)
        for _ in range(2):
            train(model, optimizer, 2)
            evaluate(model, 4, gradients=gradients)
    recording = recording_in(tmp_path)
    assert (recording.steps, rows_of(recording, "eval")) == (4, [-1, 1, 3])
    evaluations = recording.all(schema.Evaluation)
    assert [(e.batches, e.gradients_on) for e in evaluations] == [(4, gradients)] * 3


def test_evaluation_before_the_optimizer_exists_is_not_counted_as_steps(tmp_path, model):
    with memprof.profile(tmp_path):
        evaluate(model, 5)
        train(model, torch.optim.SGD(model.parameters(), lr=0.1), 2)
    recording = recording_in(tmp_path)
    assert recording.devices[0].step.tolist() == [1, 2]
    assert rows_of(recording, "eval") == [-1]


def test_training_in_eval_mode_is_forward(tmp_path, model, optimizer):
    with memprof.profile(tmp_path):
        train(model.eval(), optimizer, 3)
    recording = recording_in(tmp_path)
    assert (rows_of(recording, "forward"), rows_of(recording, "eval")) == ([0, 1, 2], [])


@pytest.mark.parametrize("frozen", [True, False])
def test_a_teacher_is_not_evaluation(tmp_path, model, optimizer, frozen):
    teacher = copy.deepcopy(model).eval().requires_grad_(not frozen)
    with memprof.profile(tmp_path):
        for _ in range(3):
            with torch.no_grad():
                goal = teacher(batch()) + teacher(batch())
            (model(batch()) - goal).sum().backward()
            optimizer.step()
    recording = recording_in(tmp_path)
    assert (recording.steps, rows_of(recording, "eval")) == (3, [])


def test_inference_gets_steps_and_its_leak_is_found(tmp_path, model):
    with memprof.profile(tmp_path) as prof, torch.inference_mode():
        outputs = []
        for _ in range(40):
            outputs.append(model.eval()(batch()))
    (finding,) = prof.run.findings
    assert recording_in(tmp_path).steps == 40
    assert (finding.holder, finding.bytes_per_step) == ("outputs[*]", 32 * 64 * 4)


def test_one_generate_call_is_one_step(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=99)).eval()
    with memprof.profile(tmp_path) as prof:
        for _ in range(3):
            model.generate(torch.ones(2, 4).long(), min_new_tokens=30, max_new_tokens=30)
    assert (recording_in(tmp_path).steps, prof.run.findings) == (3, [])


def test_backward_without_modules_or_optimizer_has_steps(tmp_path):
    weight = torch.randn(64, 64, requires_grad=True)
    with memprof.profile(tmp_path):
        for _ in range(3):
            (batch() @ weight).sum().backward()
            with torch.no_grad():
                weight -= weight.grad
    recording = recording_in(tmp_path)
    assert rows_of(recording, "backward") == [0, 1, 2]


def test_a_phase_of_ones_own_holds_its_memory_and_its_leak(tmp_path, model, optimizer):
    with memprof.profile(tmp_path) as prof:
        kept = []
        for _ in range(40):
            with prof.phase("rollout"), torch.no_grad():
                kept.append(sum(model(batch(512)) for _ in range(4)))
            train(model, optimizer, 1)
    recording = recording_in(tmp_path)
    assert (rows_of(recording, "rollout"), rows_of(recording, "eval")) == (list(range(40)), [])
    assert [(finding.kind, finding.phase) for finding in prof.run.findings] == [("leak", "rollout")]


def test_step_starts_on_first_use_and_the_run_can_be_read_meanwhile(tmp_path, model, optimizer):
    prof = memprof.profile(tmp_path)
    assert not list(tmp_path.iterdir())
    for _ in range(3):
        with prof.step():
            train(model, optimizer, 1)
    assert (prof.run.to_dict()["status"], prof.run.to_dict()["steps"]) == ("running", 3)
    prof.stop()
    assert prof.run.to_dict()["status"] == "finished"


def test_nested_profiles_give_one_recording(tmp_path, model, optimizer):
    with memprof.profile(tmp_path / "outer"):
        for _ in range(3):
            with memprof.profile(tmp_path / "inner"):
                train(model, optimizer, 1)
    assert recording_in(tmp_path / "outer").steps == 3
    assert not (tmp_path / "inner").exists()


def test_a_new_profile_on_every_step_gets_one_hint(tmp_path, model, optimizer, capsys, monkeypatch):
    monkeypatch.setattr("memprof.api.profile._Habit.has_hinted", False)
    for _ in range(4):
        with memprof.profile(tmp_path):
            train(model, optimizer, 1)
    assert capsys.readouterr().err.count("prof.step()") == 1


def test_the_environment_can_turn_everything_off(tmp_path, model, optimizer, monkeypatch):
    monkeypatch.setenv("MEMPROF_DISABLE", "1")
    with memprof.profile(tmp_path) as prof, prof.step(), prof.phase("mine"):
        assert torch.nn.Module.__call__ is torch.nn.Module._wrapped_call_impl
        train(model, optimizer, 1)
    assert (list(tmp_path.iterdir()), prof.run.findings) == ([], [])


def test_on_a_machine_with_a_gpu_a_cpu_run_is_counted_from_its_first_use(
    tmp_path, model, monkeypatch
):
    monkeypatch.setattr("memprof.capture.core.meter.gpu_may_appear", lambda: True)
    with memprof.profile(tmp_path / "eval") as prof, prof.phase("eval"), torch.no_grad():
        for _ in range(3):
            model(batch())
    assert recording_in(tmp_path / "eval").last(schema.Evaluation).batches == 3

    weight = torch.randn(64, 64, requires_grad=True)
    with memprof.profile(tmp_path / "bare"):
        for _ in range(3):
            (batch() @ weight).sum().backward()
    assert rows_of(recording_in(tmp_path / "bare"), "backward") == [0, 1, 2]


@pytest.mark.parametrize("rare_every", [None, 6])
def test_phases_that_hold_the_training_are_no_spike(tmp_path, model, optimizer, rare_every):
    with memprof.profile(tmp_path) as prof:
        for step in range(1, 25):
            is_rare = rare_every and step % rare_every == 0
            with prof.phase("generator" if is_rare else "critic"):
                model(batch(8192 if is_rare else 2048)).square().mean().backward()
            optimizer.step()
    assert [finding for finding in prof.run.findings if finding.kind == "phase_spike"] == []


def test_a_rare_phase_beside_a_named_training_phase_is_a_spike(tmp_path, model, optimizer):
    with memprof.profile(tmp_path) as prof:
        for step in range(1, 25):
            if step == 12:
                with prof.phase("cluster"):
                    torch.ones(2048, 2048).sum()
            with prof.phase("train"):
                train(model, optimizer, 1)
    found = [(finding.kind, finding.phase, finding.step) for finding in prof.run.findings]
    assert found == [("phase_spike", "cluster", 12)]
