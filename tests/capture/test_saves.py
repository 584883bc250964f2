"""Saving is a phase of its own, and leaves the phases around it as they were."""

import contextlib
import copy
import pickle
import subprocess
import sys
import threading

import pytest
import torch
from loops import batch, mlp, recording_in, rows_of, train
from torch import save as imported_early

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


def with_safetensors(model, path):
    from safetensors.torch import save_model

    save_model(model, path)


def with_accelerate(model, path):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    accelerator.register_for_checkpointing(model)
    accelerator.save_state(path)
    accelerator.state._reset_state(reset_partial_state=True)


def distributed(model, path, name="save"):
    import torch.distributed.checkpoint as dcp

    return getattr(dcp, name)({"model": model}, checkpoint_id=path)


SAVERS = {
    "torch": lambda model, path: torch.save(model.state_dict(), path),
    "whole model": torch.save,
    "imported early": lambda model, path: imported_early(model.state_dict(), path),
    "legacy": lambda model, path: torch.save(model, path, _use_new_zipfile_serialization=False),
    "safetensors": with_safetensors,
    "accelerate": with_accelerate,
    "distributed": distributed,
    "async": lambda model, path: distributed(model, path, "async_save").result(),
}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("saver", SAVERS)
def test_a_save_follows_its_step_and_is_no_finding(tmp_path, model, optimizer, saver):
    with memprof.profile(tmp_path / "run") as prof:
        for epoch in range(2):
            train(model, optimizer, 3)
            SAVERS[saver](model, str(tmp_path / f"checkpoint{epoch}"))
    recording = recording_in(tmp_path / "run")
    assert rows_of(recording, "save") == [2, 5]
    assert rows_of(recording, "forward") == rows_of(recording, "backward") == list(range(6))
    assert (tmp_path / "checkpoint1").exists() and prof.run.findings == []


def test_savers_still_pickle_and_a_pickled_tensor_is_no_save(tmp_path, model, optimizer):
    from safetensors.torch import save_file

    inner = torch.serialization._save
    with memprof.profile(tmp_path):
        train(model, optimizer, 2)
        savers = [torch.save, imported_early, save_file]
        assert pickle.loads(pickle.dumps(savers)) == savers
        assert torch.equal(pickle.loads(pickle.dumps(model))[0].weight, model[0].weight)
    assert rows_of(recording_in(tmp_path), "save") == []
    assert torch.serialization._save is inner


@pytest.mark.parametrize("where", ["model call", "backward", "optimizer", "own phase", "thread"])
def test_a_save_inside_other_work_belongs_to_that_work(tmp_path, model, optimizer, where):
    def save(*_):
        torch.save(torch.ones(3), tmp_path / "dump.pt")

    if where == "model call":
        model[1].register_forward_hook(save)
    elif where == "backward":
        model[0].weight.register_hook(save)
    elif where == "optimizer":
        optimizer.register_step_pre_hook(save)
    with memprof.profile(tmp_path / "run") as prof:
        for _ in range(3):
            if where == "own phase":
                with prof.phase("export"):
                    save()
            elif where == "thread":
                (thread := threading.Thread(target=save)).start()
                thread.join()
            train(model, optimizer, 1)
    recording = recording_in(tmp_path / "run")
    assert (tmp_path / "dump.pt").exists() and rows_of(recording, "save") == []
    assert rows_of(recording, "forward") == rows_of(recording, "backward") == [0, 1, 2]


def test_saving_each_batch_does_not_split_an_evaluation(tmp_path, model, optimizer):
    with memprof.profile(tmp_path / "run"):
        train(model, optimizer, 3)
        with torch.no_grad():
            for _ in range(4):
                torch.save(model(batch()), tmp_path / "outputs.pt")
        train(model, optimizer, 1)
    recording = recording_in(tmp_path / "run")
    assert [evaluation.batches for evaluation in recording.all(schema.Evaluation)] == [4]
    assert rows_of(recording, "eval") == rows_of(recording, "save") == [2]
    assert recording.steps == 4


def test_a_failed_save_raises_its_own_error_and_ends_the_phase(tmp_path, model, optimizer):
    with memprof.profile(tmp_path / "run"):
        train(model, optimizer, 1)
        with pytest.raises(TypeError, match="cannot pickle"):
            torch.save(threading.Lock(), tmp_path / "bad.pt")
        train(model, optimizer, 2)
    recording = recording_in(tmp_path / "run")
    assert (rows_of(recording, "save"), rows_of(recording, "backward")) == ([0], [0, 1, 2])


def test_a_save_in_compiled_code_is_seen(tmp_path, model, optimizer):
    @torch.compile(backend="eager")
    def export(weight):
        torch.save(weight * 2, tmp_path / "doubled.pt")

    with memprof.profile(tmp_path / "run"):
        train(model, optimizer, 2)
        export(model[0].weight.detach())
    assert torch.equal(torch.load(tmp_path / "doubled.pt"), model[0].weight * 2)
    assert rows_of(recording_in(tmp_path / "run"), "save") == [1]


@pytest.mark.parametrize("copies", [True, False])
def test_a_copy_made_to_be_saved_is_a_spike(tmp_path, copies):
    model = torch.nn.Sequential(mlp(512).requires_grad_(False), torch.nn.Linear(512, 1))
    optimizer = torch.optim.SGD(model[1].parameters(), lr=0.1)
    torch.save(model.state_dict(), tmp_path / "start.pt")
    with memprof.profile(tmp_path / "run") as prof:
        model.load_state_dict(torch.load(tmp_path / "start.pt"))
        for step in range(1, 21):
            model(batch(4, 512)).sum().backward()
            optimizer.step()
            if step % 5 == 0:
                torch.save(copy.deepcopy(model) if copies else model, tmp_path / "model.pt")
    findings = prof.run.findings
    assert [(f.kind, f.phase, f.step) for f in findings] == [("phase_spike", "save", 5)] * copies
    weights = sum(weight.nbytes for weight in model.parameters())
    assert all(f.bytes == pytest.approx(weights, rel=0.05) for f in findings)


@pytest.mark.slow
@pytest.mark.parametrize("phase", ["setup", "log", "save"])
def test_a_spike_between_steps_is_told_while_the_run_goes_on(tmp_path, model, optimizer, phase):
    told = []
    with memprof.profile(tmp_path, on_finding=told.append) as prof:
        if phase != "setup":
            train(model, optimizer, 10)
        with contextlib.nullcontext() if phase == "setup" else prof.phase(phase):
            torch.ones(2**23).sum()
        train(model, optimizer, 4)
        assert [(finding.kind, finding.phase) for finding in told] == [("phase_spike", phase)]


def test_no_library_that_saves_is_imported_for_the_user(tmp_path):
    program = (
        "import sys, torch, memprof\n"
        "others = {'safetensors', 'accelerate', 'transformers', 'torch.distributed.checkpoint'}\n"
        "with memprof.profile():\n"
        "    torch.save(torch.ones(1), 'one.pt')\n"
        "    assert not others & set(sys.modules)\n"
        "    import safetensors.torch\n"
        "assert safetensors.torch.serialize_file is safetensors.serialize_file\n"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr
