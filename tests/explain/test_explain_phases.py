import pytest
from made_logs import BACKWARD, CALL, FORWARD, LIB, LINEAR, explain, oom, traceback

TRAIN = ["run.py:<module>:trainer.train()", "transformers/trainer.py:train:return inner_loop("]
STEP = "torch/optim/adamw.py:step:adamw("
CLOSURE = [
    "lightning/pytorch/core/module.py:optimizer_step:optimizer.step(closure=optimizer_closure)",
    "torch/optim/adam.py:step:loss = closure()",
]
ZERO = "deepspeed/runtime/zero/stage_1_and_2.py"

STACKS = {
    "forward": [
        [*CLOSURE, "lit.py:training_step:y = self(x)", CALL, LINEAR],
        ["a.py:<module>:train_and_evaluate()", "a.py:train_and_evaluate:y = net(x)", CALL, LINEAR],
        [*FORWARD[:2], "a.py:forward:return self.predict(h)", "a.py:predict:return h @ w"],
        [*TRAIN, "trl/grpo.py:training_step:x", "transformers/generation/utils.py:generate:x",
         CALL],
        ["a.py:<module>:loss = F.cross_entropy(a, b)", "torch/nn/functional.py:cross_entropy:x"],
        ["a.py:<module>:main()", "a.py:train:y = step(x)", "torch/_dynamo/eval_frame.py:_fn:fn()",
         "a.py:forward:h = x @ x"],
        [*FORWARD[:2], "accelerate/hooks.py:new_forward:pre_forward(module)",
         "accelerate/utils/modeling.py:set_module_tensor_to_device:new_value = value.to(device)"],
        ["a.py:cross_validate:train(fold)", "a.py:train:y = model(x).to(dtype)", CALL, LINEAR],
        ["a.py:training_step:x = self.predict_noise(t)", "a.py:predict_noise:return a * b"],
    ],
    "backward": [
        [*BACKWARD, "torch/utils/checkpoint.py:recompute_fn:fn(*args)", CALL, LINEAR],
        [*CLOSURE, "lightning/pytorch/core/module.py:backward:loss.backward()"],
        ["a.py:<module>:g = torch.autograd.grad(y, x)"],
        ["a.py:evaluate_attack:loss.backward()"],
    ],
    "optimizer_init": [
        [STEP, "torch/optim/adam.py:step:state['exp_avg_sq'] = torch.zeros_like(p)"],
        [f"{ZERO}:initialize_optimizer_states:self.optimizer.step()", STEP],
        ["bitsandbytes/optim/optimizer.py:step:x", "bitsandbytes/optim/optimizer.py:init_state:x"],
        ["a.py:<module>:opt.step()", "torch/optim/sgd.py:_multi_tensor_sgd:buf = bufs[i] = "
         "torch.clone(grads[i]).detach()"],
        ["a.py:<module>:opt.step()", 'lion.py:step:state["m"] = torch.zeros_like(p)'],
    ],
    "optimizer_step": [
        [*TRAIN, "accelerate/accelerator.py:backward:self.deepspeed_engine_wrapped.backward(loss)",
         "deepspeed/runtime/engine.py:step:self._take_model_step(kw)", f"{ZERO}:step:flatten(x)"],
        ["a.py:<module>:scaler.step(optimizer)"],
    ],
    "eval": [
        ["a.py:<module>:acc = validate(model)", "a.py:validate:y = model(x)", CALL, LINEAR],
        ["a.py:train_epoch:run_eval(model)", "a.py:run_eval:y = model(x)", CALL, LINEAR],
        ["lightning/pytorch/trainer/trainer.py:_run_sanity_check:val_loop.run()", CALL, LINEAR],
        ["a.py:<module>:model.generate(x)", "transformers/generation/utils.py:generate:x", CALL],
        ["a.py:<module>:scores = model(x_val)", CALL, LINEAR],
        ["evaluate.py:<module>:y = model(x)", CALL, LINEAR],
    ],
    "setup": [
        ["a.py:<module>:x = x.cuda()", "torch/cuda/__init__.py:_lazy_init:torch._C._cuda_init()"],
        ["a.py:<module>:m = load()", "transformers/modeling_utils.py:from_pretrained:_load("],
        ["a.py:<module>:ck = torch.load(p)", "torch/serialization.py:load:return _load("],
        ["a.py:<module>:m = DDP(m)", "torch/nn/parallel/distributed.py:__init__:dist.Reducer("],
        ["a.py:<module>:net = Net()", "a.py:__init__:self.w = torch.empty(n, device=d)"],
        ["a.py:evaluate:model = load()", "transformers/modeling_utils.py:from_pretrained:_load("],
    ],
    "save": [
        [*TRAIN, "transformers/trainer.py:_maybe_log_save_evaluate:self._save_checkpoint(model)",
         "transformers/trainer.py:_save_checkpoint:x", "torch/nn/modules/module.py:state_dict:x"],
    ],
    "log": [[*TRAIN, "transformers/trainer.py:log:x", "a.py:on_log:norms = torch.cat(grads)"]],
    "other": [["a.py:<module>:for b in loader:", "torch/utils/data/dataloader.py:__next__:x"]],
    None: [["a.py:<module>:z = torch.cdist(a, b)"]],
}  # fmt: skip


@pytest.mark.parametrize(("phase", "frames"), [(p, f) for p in STACKS for f in STACKS[p]])
def test_the_stack_gives_the_phase(phase, frames):
    assert explain(traceback(frames, oom())).to_dict()["phase"] == phase


@pytest.mark.parametrize(
    ("before", "phase"),
    [
        ("Validating:  40%|####      | 4/10 [00:01<00:02,  3.00it/s]", "eval"),
        ("Validating: 100%|##########| 10/10 [00:03<00:00,  3.00it/s]", "forward"),
        ("Running validation\nepoch 2 val loss 0.31", "forward"),
        ("Validation accuracy: 0.91", "forward"),
    ],
)
def test_an_evaluation_under_way_turns_a_forward_pass_into_eval(before, phase):
    assert explain(f"{before}\n{traceback(FORWARD, oom())}").to_dict()["phase"] == phase


STYLES = {
    "IPython 8": f"""\
OutOfMemoryError                          Traceback (most recent call last)
Cell In[7], line 3
      2 loss.backward()
----> 3 validate(model)
      4 optimizer.step()

Cell In[5], line 12, in validate(model)
     11 for x in loader:
---> 12     out = model(x)

File {LIB}/torch/nn/modules/module.py:1518, in Module._call_impl(self, *args, **kwargs)
   1517     # the backward hooks
-> 1518     return forward_call(*args, **kwargs)

""",
    "Colab": f"""\
RuntimeError                              Traceback (most recent call last)
<ipython-input-7-1f2e3d> in <cell line: 3>()
      2 loss.backward()
----> 3 validate(model)

2 frames
<ipython-input-5-9a8b7c> in validate(model)
---> 12     out = model(x)
     13     optimizer.step()

[{LIB}/torch/nn/modules/module.py](https://localhost:8080/#) in _call_impl(self, *input)
-> 1130             return forward_call(*input, **kwargs)

""",
    "rich": """\
╭───────────── Traceback (most recent call last) ─────────────╮
│ /home/ada/a/folder/whose/name/is/long/enough/to/wrap/the/tr │
│ ain.py:12 in validate                                       │
│                                                             │
│    11 │   loss.backward()                                   │
│ ❱  12 │   out = model(x)                                    │
│    13 │   optimizer.step()                                  │
│                                                             │
│ /env/site-packages/torch/nn/modules/module.py:1501 in       │
│ _call_impl                                                  │
│                                                             │
│ ❱ 1501 │   │   return forward_call(*args, **kwargs)         │
╰─────────────────────────────────────────────────────────────╯
""",
    "Windows, no indentation": """\
Traceback (most recent call last):
File "C:\\Users\\ada\\train.py", line 12, in validate
out = model(x)
File "C:\\Python311\\Lib\\site-packages\\torch\\nn\\modules\\module.py", line 1501, in _call_impl
return forward_call(*args, **kwargs)
""",
    "pytest": f"""\
train.py:12: in validate
    out = model(x)
{LIB}/torch/nn/modules/module.py:1501: in _call_impl
    return forward_call(*args, **kwargs)
E   """,
}


@pytest.mark.parametrize("style", STYLES)
def test_each_style_of_traceback_gives_the_phase_and_the_users_line(style):
    (finding,) = explain(STYLES[style] + oom()).findings
    assert (finding.phase, finding.cause) == ("eval", "capacity")
    assert (finding.sites[0].line, finding.sites[0].code) == (12, "out = model(x)")


def test_a_replicas_traceback_continues_the_outer_one():
    outer = ["a.py:validate:y = model(x)", "torch/_utils.py:reraise:raise exception"]
    log = traceback(outer, "torch.OutOfMemoryError: Caught OutOfMemoryError in replica 1 on 1.")
    (finding,) = explain(log + "Original " + traceback([CALL, LINEAR], oom(gpu=1))).findings
    assert (finding.phase, finding.device) == ("eval", "cuda:1")


def test_compiled_code_is_not_the_users_wherever_its_cache_is():
    generated = f"/scratch/cache/ab/cab{'x2' * 25}.py"
    log = (
        'Traceback (most recent call last):\n  File "/w/train.py", line 7, in <module>\n    f(x)\n'
        f'  File "{generated}", line 90, in call\n    buf0 = empty_strided_cuda()\n{oom()}\n'
    )

    (site,) = explain(log).to_dict()["findings"][0]["sites"]
    assert (site["file"], site["line"]) == ("/w/train.py", 7)
