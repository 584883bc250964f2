"""Each saving is applied, and the peak falls by what it promised."""

import pytest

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
def test_the_peak_falls_by_what_was_promised_and_it_is_not_offered_again(peak_of, name):
    program, cause, fix, (old, new) = CASES[name]

    before, after = peak_of(program), peak_of(program.replace(old, new))

    (saving,) = savings(before, cause)
    assert fix in saving["fix"] and (saving["sites"] or saving["holder"])
    assert before["bytes"] - after["bytes"] == pytest.approx(saving["bytes"], rel=0.1)
    assert savings(after, cause) == []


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
