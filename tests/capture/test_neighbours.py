"""What torch can do to a model gives the same result under the profiler, at any step."""

import copy
import io
import pickle

import pytest
import torch
from loops import batch, mlp, recording_in, train
from torch._subclasses import FakeTensorMode
from torch.nn.utils import parametrizations, parametrize, prune

import memprof

pytestmark = [pytest.mark.usefixtures("no_report"), pytest.mark.filterwarnings("ignore")]


def jit_trace(model, optimizer, inputs):
    traced = torch.jit.trace(model, inputs)
    return traced(inputs), [node.kind() for node in traced.inlined_graph.nodes()]


def jit_script(model, optimizer, inputs):
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(model), file)
    return torch.jit.load(io.BytesIO(file.getvalue()))(inputs)


def fx_trace(model, optimizer, inputs):
    traced = torch.fx.symbolic_trace(model)
    return traced(inputs), traced.code


def make_fx(model, optimizer, inputs):
    traced = torch.fx.experimental.proxy_tensor.make_fx(model)(inputs)
    return traced(inputs), traced.code


def on_fake_tensors(model, optimizer, inputs):
    with FakeTensorMode(allow_non_fake_inputs=True):
        return [list(model(torch.empty(4, 64)).shape) for _ in range(3)]


def export(model, optimizer, inputs):
    program = torch.export.export(model, (inputs,))
    return program.module()(inputs), [str(node.target) for node in program.graph.nodes]


def onnx_export(model, optimizer, inputs):
    onnx, file = pytest.importorskip("onnx"), io.BytesIO()
    old_exporter = {"dynamo": False} if torch.__version__ >= "2.5" else {}
    torch.onnx.export(model, (inputs,), file, **old_exporter)
    return [node.op_type for node in onnx.load_from_string(file.getvalue()).graph.node]


def functional(model, optimizer, inputs):
    def loss(weights, row):
        return torch.func.functional_call(model, weights, (row,)).sum()

    weights = dict(model.named_parameters())
    per_sample = torch.vmap(torch.func.grad(loss), in_dims=(None, 0))(weights, inputs)
    return per_sample, torch.func.jacrev(model)(inputs[0]), torch.func.jacfwd(model)(inputs[0])


def parametrized(model, optimizer, inputs):
    parametrizations.weight_norm(model[0])
    prune.l1_unstructured(model[2], "weight", 0.5)
    train(model, optimizer, 2)
    parametrize.remove_parametrizations(model[0], "weight")
    return model(inputs)


def swapped_weights(model, optimizer, inputs):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model(inputs).sum().backward()
        model.load_state_dict(copy.deepcopy(model.state_dict()))
        return model.double().float()(inputs)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


def copied(model, optimizer, inputs):
    pickled = pickle.dumps((model, optimizer))
    assert b"memprof" not in pickled
    twins = [pickle.loads(pickled), copy.deepcopy((model, optimizer))]
    for twin in twins:
        train(*twin, 1)
    return [(twin(inputs), sorted(vars(twin)), sorted(vars(its))) for twin, its in twins]


def assert_same(got, expected):
    if isinstance(expected, (tuple, list)):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, str):
        assert got == expected
    else:
        torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize("steps", [0, 1, 4], ids="after {} steps".format)
@pytest.mark.parametrize(
    "action",
    [
        *(jit_trace, jit_script, fx_trace, make_fx, on_fake_tensors, export, onnx_export),
        *(functional, parametrized, swapped_weights, copied),
    ],
)
def test_the_result_is_the_same_and_the_profiler_goes_on(tmp_path, action, steps):
    def job():
        torch.manual_seed(0)
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        train(model, optimizer, steps)
        result = action(model, optimizer, batch(4))
        train(model, optimizer, 3)
        return result, list(model.parameters())

    with memprof.profile(tmp_path):
        got = job()
    assert_same(got, job())
    recording = recording_in(tmp_path)
    assert recording.status == "finished"
    assert recording.steps >= steps + 3
