"""Real spikes and failures name the tensors that made them."""

import copy
import json

import pytest
import torch
from loops import batch, mlp, train

import memprof
from memprof.cli import main
from memprof.common.units import MIB

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def model():
    torch.manual_seed(0)
    return mlp()


@pytest.fixture
def optimizer(model):
    return torch.optim.Adam(model.parameters())


def only_finding(prof):
    (finding,) = prof.run.findings
    return finding, dict(finding._details)["tensors"]


@pytest.mark.parametrize("phase", ["save", "log", "cluster"])
@pytest.mark.parametrize("step", [10, 20])
def test_a_named_phase(tmp_path, model, optimizer, phase, step):
    with memprof.profile(tmp_path) as prof:
        train(model, optimizer, step)
        with prof.phase(phase):
            torch.ones(2048, 2048).sum()
        train(model, optimizer, 20 - step)
    finding, tensors = only_finding(prof)
    assert (finding.kind, finding.phase) == ("phase_spike", phase)
    assert [site.code for site in finding.sites] == ["torch.ones(2048, 2048).sum()"]
    assert tensors.startswith("16.0 MiB in ")


def test_a_copy_made_just_before_a_save(tmp_path):
    model = torch.nn.Sequential(mlp(512).requires_grad_(False), torch.nn.Linear(512, 1))
    optimizer = torch.optim.SGD(model[1].parameters(), lr=0.1)
    with memprof.profile(tmp_path / "run") as prof:
        for step in range(1, 41):
            model(batch(4, 512)).sum().backward()
            optimizer.step()
            if step % 10 == 0:
                merged = copy.deepcopy(model[0][0]), copy.deepcopy(model[0][2])
                torch.save(merged, tmp_path / "model.pt")
                del merged
    finding, tensors = only_finding(prof)
    assert (finding.kind, finding.phase) == ("phase_spike", "save")
    assert "held by merged" in tensors


def test_an_evaluation(tmp_path, model, optimizer):
    with memprof.profile(tmp_path) as prof:
        train(model, optimizer, 10)
        outputs = []
        with torch.no_grad():
            for _ in range(64):
                outputs.append(model.eval()(batch(1024)))
        del outputs
        train(model.train(), optimizer, 10)
    finding, tensors = only_finding(prof)
    assert finding.kind == "eval_spike"
    assert "float32 1024 x 64" in tensors.splitlines()[0]
    assert "held by outputs[*]" in tensors.splitlines()[0]


@pytest.mark.parametrize("keeps", [False, True])
def test_a_run_that_never_trains_is_measured_against_one_batch(tmp_path, model, optimizer, keeps):
    with memprof.profile(tmp_path) as prof, torch.no_grad():
        outputs = []
        for _ in range(64):
            outputs.append(model.eval()(batch(1024)))
            if not keeps:
                del outputs[:-1]
        del outputs
    summaries = [finding.summary for finding in prof.run.findings]
    assert ["times what one batch needs" in summary for summary in summaries] == [True] * keeps


def test_what_set_up_left_behind_is_not_blamed_on_the_first_evaluation(tmp_path, model, optimizer):
    with memprof.profile(tmp_path) as prof:
        last_folds_model = torch.ones(2048, 2048)
        with prof.phase("eval"), torch.no_grad():
            model.eval()(batch())
            del last_folds_model
        train(model.train(), optimizer, 10)
    assert [(f.kind, f.phase) for f in prof.run.findings] == [("phase_spike", "setup")]


def test_what_is_loaded_for_an_evaluation_is_its_spike(tmp_path, model, optimizer):
    with memprof.profile(tmp_path) as prof:
        train(model, optimizer, 20)
        judge = torch.ones(2048, 2048)
        with torch.no_grad():
            model.eval()(batch())
        del judge
        train(model.train(), optimizer, 20)
    finding, _ = only_finding(prof)
    assert (finding.kind, finding.cause) == ("eval_spike", "allocated_before")
    assert [site.code for site in finding.sites] == ["judge = torch.ones(2048, 2048)"]


def test_a_batch_whose_cost_is_outside_the_model(tmp_path, model, optimizer):
    with memprof.profile(tmp_path) as prof:
        for step in range(30):
            output = model(batch(2048 if step == 15 else 32))
            nearest = (output @ output.T).detach().argmax(1)
            output[nearest].sum().backward()
            optimizer.step()
    finding, tensors = only_finding(prof)
    assert finding.kind == "batch_spike" and finding.sites[0].code.startswith("nearest =")
    assert tensors.startswith("16.0 MiB")


@pytest.mark.parametrize("steps", [0, 5])
def test_a_failure(tmp_path, model, optimizer, steps):
    def fail(module, inputs, output):
        mask = torch.ones(1024, 2048)
        return torch.empty(2**46) + mask

    with pytest.raises(RuntimeError), memprof.profile(tmp_path) as prof:
        train(model, optimizer, steps)
        model[1].register_forward_hook(fail)
        train(model, optimizer, 1)
    finding, tensors = only_finding(prof)
    assert finding.sites[0].code.startswith("return torch.empty")
    assert tensors.startswith("8.00 MiB in 1 tensor, float32 1024 x 2048")
    assert "held by mask" in tensors


def test_compare_names_the_line_that_shrank(tmp_path, capsys):
    for name, rows in (("before", 4096), ("after", 1024)):
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        with memprof.profile(tmp_path / name):
            for _ in range(4):
                loss = model(batch()).sum()
                loss = loss * torch.ones(rows, 1024).mean()
                loss.backward()
                optimizer.step()
    assert main(["compare", str(tmp_path / "before"), str(tmp_path / "after"), "--json"]) == 0
    change = json.loads(capsys.readouterr().out)["tensors"][0]
    assert "torch.ones(rows, 1024)" in change["sites"][0]["code"]
    assert change["before"] - change["after"] == 12 * MIB
