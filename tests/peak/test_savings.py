"""Each saving is applied, and the peak falls by what it promised."""

import pytest
from null_gpu import plugin
from old_libraries import is_older

LANGUAGE_MODEL = """
    from torch.utils.checkpoint import checkpoint
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(8000, 8), nn.Linear(8, 8000)
        def loss(self, hidden, tokens):
            return F.cross_entropy(self.head(hidden).flatten(0, 1), tokens.flatten())
        def forward(self, tokens):
            logits = self.head(self.embed(tokens))
            loss = F.cross_entropy(logits.flatten(0, 1), tokens.flatten())
            return {"logits": logits, "loss": loss}
        def chunked(self, tokens):
            parts = zip(self.embed(tokens).chunk(8), tokens.chunk(8))
            return sum(checkpoint(self.loss, *part, use_reentrant=False) for part in parts) / 8
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(4):
        tokens = torch.randint(8000, (8, 16))
        outputs = model(tokens)
        loss = outputs["loss"]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
"""
LAYERS = """
    from torch.utils.checkpoint import checkpoint
    def block():
        return nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(block() for _ in range(6))
        def forward(self, x):
            for layer in self.layers:
                x = layer(x)
            return x
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters())
    # before the loop
    for _ in range(4):
        loss = model(torch.randn(ROWS, WIDTH)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    # after the loop
"""
TALL = LAYERS.replace("ROWS", "2048").replace("WIDTH", "32")  # mostly activations
WIDE = LAYERS.replace("ROWS", "4").replace("WIDTH", "192")  # mostly weights
BOTH = LAYERS.replace("ROWS", "512").replace("WIDTH", "128")
LOADED = WIDE.replace("# before the loop", "best = copy.deepcopy(model.state_dict())")
LATE_ZERO = BOTH.replace("        optimizer.zero_grad()\n", "").replace(
    "        loss.backward()", "        optimizer.zero_grad()\n        loss.backward()"
)
RETAINED = TALL.replace("backward()", "backward(retain_graph=True)")
TEACHER = BOTH.replace("# before the loop", "teacher = Model()").replace(
    "model(torch.randn(512, 128))", "(model(x := torch.randn(512, 128)) - teacher(x))"
)
PERCEPTUAL = "teacher(model(torch.randn(4, 128)))"
ALIASED = LANGUAGE_MODEL.replace('outputs["loss"]', 'outputs["loss"]; logits = outputs["logits"]')
ZEROED = BOTH.replace("zero_grad()", "zero_grad(set_to_none=False)").replace("AdamW", "SGD")
ACCUMULATING = TALL.replace(
    "        loss = model", "      for _ in range(3):\n        loss = model"
)
ACCUMULATING = ACCUMULATING.replace("        optimizer.", "      optimizer.")
SLICED = TALL.replace("# before the loop", "first = torch.randn(65536, 32)[:8]").replace(
    ".mean()", ".mean() + first.sum()"
)
POOLED = TALL.replace(
    "loss = model(",
    "pooled = torch.randn(64, 1024, 32)[:, 0]\n        loss = pooled.sum() + model(",
).replace("optimizer.step()", "optimizer.step(); pooled.sum()")
ATTENTION = """
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.out = nn.Linear(32, 96), nn.Linear(32, 32)
        def forward(self, x):
            q, k, v = self.qkv(x).view(2, 256, 3, 2, 16).permute(2, 0, 3, 1, 4)
            mixed = (q @ k.mT / 4).softmax(-1) @ v
            return self.out(mixed.transpose(1, 2).flatten(2))
    model = nn.Sequential(*(Attention() for _ in range(4)))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(4):
        model(torch.randn(2, 256, 32)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
"""
SCORES, KERNEL = "(q @ k.mT / 4).softmax(-1) @ v", "F.scaled_dot_product_attention(q, k, v, MASK)"
MASK = "torch.ones(2, 1, 256, 256, dtype=torch.bool).tril_()"
ENCODER = TALL.replace("block() for", "nn.TransformerEncoderLayer(32, 2, 128) for").replace(
    "2048, 32", "64, 32, 32"
)
CONVOLUTIONS = TALL.replace(
    "nn.Linear(32, 4 * 32), nn.GELU(), nn.Linear(4 * 32, 32)",
    "nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()",
).replace("2048, 32", "8, 32, 64, 64")
AUTOCAST = ("loss = model(", 'with torch.autocast("cuda", torch.bfloat16): loss = model(')
ONLY_ON_A_GPU = ("8bit_optimizer", "mixed_precision")

# The program, the cause, a part of the fix, and the fix as a change to the program's text.
CASES = {
    "outputs": (
        LANGUAGE_MODEL,
        "kept_outputs",
        "`del outputs`",
        ("loss.backward()", "del outputs; loss.backward()"),
    ),
    "outputs under two names": (
        ALIASED,
        "kept_outputs",
        "`del outputs, logits`",
        ("loss.backward()", "del outputs, logits; loss.backward()"),
    ),
    "a copy of the weights": (
        LOADED,
        "unused_variable",
        "`del best`",
        ("state_dict())", "state_dict()); del best"),
    ),
    "retain_graph": (RETAINED, "retain_graph", "retain_graph=True", ("retain_graph=True", "")),
    "zero_grad after forward": (LATE_ZERO, "late_zero_grad", "zero_grad()", (LATE_ZERO, BOTH)),
    "a teacher": (
        TEACHER,
        "untrained_gradients",
        "requires_grad_(False)",
        ("teacher = Model()", "teacher = Model().requires_grad_(False)"),
    ),
    "a perceptual loss": (
        TEACHER.replace("(model(x := torch.randn(512, 128)) - teacher(x))", PERCEPTUAL),
        "untrained_gradients",
        "requires_grad_(False)",
        ("teacher = Model()", "teacher = Model().requires_grad_(False)"),
    ),
    "checkpointing": (
        TALL,
        "checkpointing",
        "checkpoint(",
        ("layer(x)", "checkpoint(layer, x, use_reentrant=False)"),
    ),
    "checkpointing, with accumulation": (
        ACCUMULATING,
        "checkpointing",
        "checkpoint(",
        ("layer(x)", "checkpoint(layer, x, use_reentrant=False)"),
    ),
    "zeros for gradients": (ZEROED, "zeroed_gradients", "set_to_none=True", ("=False", "=True")),
    "a slice from set-up": (SLICED, "pinned_base", ".clone()", ("[:8]", "[:8].clone()")),
    "a slice in each step": (POOLED, "pinned_base", ".clone()", ("[:, 0]", "[:, 0].clone()")),
    "attention's scores": (
        ATTENTION,
        "attention_scores",
        "scaled_dot_product_attention",
        (SCORES, KERNEL.replace("MASK", "None")),
    ),
    "attention's mask": (
        ATTENTION.replace(SCORES, KERNEL.replace("MASK", MASK)),
        "attention_mask",
        "is_causal=True",
        (MASK, "is_causal=True"),
    ),
    "autocast": (TALL, "mixed_precision", "torch.autocast", AUTOCAST),
    "autocast, with norms and attention": (ENCODER, "mixed_precision", "torch.autocast", AUTOCAST),
    "autocast, with convolutions": (CONVOLUTIONS, "mixed_precision", "torch.autocast", AUTOCAST),
    "autocast, with accumulation": (ACCUMULATING, "mixed_precision", "torch.autocast", AUTOCAST),
    "8 bits": (
        WIDE,
        "8bit_optimizer",
        "bitsandbytes.optim.AdamW8bit",
        ("torch.optim.AdamW", "__import__('bitsandbytes').optim.AdamW8bit"),
    ),
    "the loss": (
        LANGUAGE_MODEL,
        "chunked_loss",
        "chunks",
        ("model(tokens)", '{"loss": model.chunked(tokens)}'),
    ),
    "the update": (
        WIDE,
        "fused_optimizer",
        "fused=True",
        ("parameters())", "parameters(), fused=True)"),
    ),
}


def savings(peak, cause):
    return [saving for saving in peak["savings"] if saving["cause"] == cause]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), *plugin.BOTH], indirect=True
)
def test_the_peak_falls_by_what_was_promised_and_it_is_not_offered_again(peak_of, device, name):
    program, cause, fix, (old, new) = CASES[name]
    if device == "cpu" and cause in ONLY_ON_A_GPU:
        assert savings(peak_of(program), cause) == []
        return
    if cause == "8bit_optimizer":
        pytest.importorskip("bitsandbytes")
    if cause.startswith(("retain_graph", "attention")) and is_older("torch", "2.5"):
        pytest.skip("needs a torch that shows a graph's saved tensors")

    before, after = peak_of(program), peak_of(program.replace(old, new))

    (saving,) = savings(before, cause)
    assert fix in saving["fix"] and (saving["sites"] or saving["holder"])
    assert before["bytes"] - after["bytes"] == pytest.approx(saving["bytes"], rel=0.1)
    assert savings(after, cause) == []


@pytest.mark.parametrize("program", [BOTH, TALL], ids=["weights too", "activations"])
def test_checkpointing_under_autocast_leaves_the_casts_and_the_inputs(peak_of, device, program):
    autocast = f'with torch.autocast("{device}", torch.bfloat16): loss = model('
    program = program.replace("loss = model(", autocast).replace("AdamW", "SGD")
    program = program.replace("layer(x)", "layer(x).float()").replace("512, 128", "1024, 128")

    before = peak_of(program)
    after = peak_of(program.replace("layer(x)", "checkpoint(layer, x, use_reentrant=False)"))

    (saving,) = savings(before, "checkpointing")
    assert before["bytes"] - after["bytes"] == pytest.approx(saving["bytes"], rel=0.1)


NEEDED = {
    "outputs that a metric reads": (
        LANGUAGE_MODEL.replace(
            "optimizer.step()", 'optimizer.step(); outputs["logits"].argmax(-1)'
        ),
        "kept_outputs",
    ),
    "outputs that an object holds too": (
        LANGUAGE_MODEL.replace("outputs = ", "outputs = model.last = "),
        "kept_outputs",
    ),
    "weights that are restored": (
        LOADED.replace("# after the loop", "model.load_state_dict(best)"),
        "unused_variable",
    ),
    "a data set that the only epoch is still reading": (
        WIDE.replace("# before the loop", "data = torch.randn(4, 8192, 192)").replace(
            "for _ in range(4):", "for _ in (rows.sum() for rows in data):"
        ),
        "unused_variable",
    ),
    "a graph that a second optimizer's step walks": (
        RETAINED.replace("optimizer.zero_grad()", "loss.backward(); second.step()")
        .replace("AdamW(model.parameters())", "SGD([nn.Parameter(torch.ones(1))])")
        .replace("# before the loop", "second = torch.optim.AdamW(model.parameters())"),
        "retain_graph",
    ),
    "a slice whose base is read too": (
        SLICED.replace(
            "first = torch.randn(65536, 32)[:8]", "first = (data := torch.randn(65536, 32))[:8]"
        ).replace("# after the loop", "data.sum()"),
        "pinned_base",
    ),
    "slices that cover their base": (
        SLICED.replace(
            "first = torch.randn(65536, 32)[:8]", "first, *rest = torch.randn(65536, 32).chunk(64)"
        ).replace("# after the loop", "len(rest)"),
        "pinned_base",
    ),
    "attention weights that are kept": (
        ATTENTION.replace(
            SCORES, "(weights := (q @ k.mT / 4).softmax(-1)) @ v; self.seen = weights"
        ),
        "attention_scores",
    ),
    "gradients that micro-batches add to": (
        ACCUMULATING.replace("zero_grad()", "zero_grad(set_to_none=False)"),
        "zeroed_gradients",
    ),
    "a graph that is walked twice": (
        RETAINED.replace("optimizer.step()", "loss.backward(); optimizer.step()"),
        "retain_graph",
    ),
    "a second model whose optimizer steps later": (
        TEACHER.replace(
            "teacher = Model()", "teacher = Model(); slow = torch.optim.SGD(teacher.parameters())"
        ).replace("# after the loop", "slow.step()"),
        "untrained_gradients",
    ),
}


@pytest.mark.parametrize("name", NEEDED)
def test_a_program_that_needs_the_tensors_gets_no_such_advice(peak_of, name):
    program, cause = NEEDED[name]

    assert savings(peak_of(program), cause) == []


def test_nothing_is_promised_for_a_peak_that_the_change_leaves(peak_of):
    evaluation = "model.eval()\n    with torch.no_grad(): model(torch.randn(65536, 32))"

    peak = peak_of(TALL.replace("# after the loop", evaluation))

    assert (peak["phase"], savings(peak, "checkpointing")) == ("eval", [])
