"""What libraries keep is called what it is, and compiled code and second models are covered."""

import pytest
from old_libraries import is_older

pytestmark = pytest.mark.slow
on_null_driver = pytest.mark.parametrize(
    "device", [pytest.param("null", marks=pytest.mark.null_gpu)], indirect=True
)
TRAINING = """
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(4):
        loss = LOSS
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
"""
RANK_OF_FOUR = """
    from torch.distributed import fsdp
    from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
    from torch.testing._internal.distributed.fake_pg import FakeStore
    torch.distributed.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    model = nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(4)))
"""
LAYER = 4096 * 4096 * 4


def total(peak, **wanted):
    return sum(row["bytes"] for row in peak["tensors"] if wanted.items() <= row.items())


@on_null_driver
def test_ddps_buckets_are_communication(peak_of):
    wrap = """
    model = nn.parallel.DistributedDataParallel(model, init_sync=False)
    model.register_comm_hook(None, noop_hook)"""

    peak = peak_of(
        RANK_OF_FOUR + wrap + TRAINING.replace("LOSS", "model(torch.ones(2, 4096)).sum()")
    )

    assert total(peak, category="communication") == 4 * LAYER


@on_null_driver
@pytest.mark.parametrize(
    "wrap",
    [
        "[fsdp.fully_shard(part) for part in (*model, model)]",
        "model = fsdp.FullyShardedDataParallel("
        "model, auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy([nn.Linear]), device_id=0)",
    ],
    ids=["fsdp2", "fsdp1"],
)
def test_a_gathered_layer_is_not_this_ranks_weights(peak_of, wrap):
    loop = TRAINING.replace("LOSS", "model(torch.ones(2, 4096)).sum()")

    peak = peak_of(f"{RANK_OF_FOUR}    {wrap}{loop}")

    assert total(peak, category="parameters") == LAYER
    assert total(peak, category="gathered_shards") in (LAYER, 2 * LAYER)  # and one prefetched


def test_the_key_value_cache_of_a_generation(peak_of):
    pytest.importorskip("transformers")
    if is_older("transformers", "4.56"):
        pytest.skip("GPT-2 keeps its cache in tuples")
    peak = peak_of("""
    import transformers as hf
    config = hf.GPT2Config(n_layer=8, n_embd=32, n_head=2, vocab_size=64)
    model, tokens = hf.GPT2LMHeadModel(config).eval(), torch.ones(64, 4, dtype=torch.long)
    with torch.no_grad():
        cache = None
        for _ in range(16):
            cache = model(tokens, past_key_values=cache, use_cache=True).past_key_values
""")

    assert total(peak, category="kv_cache") == pytest.approx(8 * 2 * 64 * 64 * 32 * 4, rel=0.1)


def test_a_second_models_weights_and_activations_have_its_name(peak_of):
    models = """
    class Student(nn.Linear): ...
    class Teacher(nn.Linear): ...
    model, teacher = Student(64, 64), Teacher(64, 8192).requires_grad_(False)
    x = torch.ones(512, 64)"""

    peak = peak_of(models + TRAINING.replace("LOSS", "teacher(model(x)).sin().sum()"))

    assert total(peak, module="Teacher", category="parameters") == 65 * 8192 * 4
    assert total(peak, module="Teacher", category="activations") == 512 * 8192 * 4


def test_compiled_codes_tensors_have_the_line_that_called_it(peak_of):
    model = """
    model = nn.Sequential(nn.Linear(64, 4096), nn.Tanh(), nn.Linear(4096, 64))
    model, x = torch.compile(model, backend="aot_eager"), torch.ones(1024, 64)"""

    peak = peak_of(model + TRAINING.replace("LOSS", "model(x).sum()"))

    large = [row for row in peak["tensors"] if row["bytes"] >= 1024 * 4096 * 4]
    assert {row["sites"][0]["code"] for row in large} == {"loss = model(x).sum()"}
    assert total(peak, module="Sequential.*", shape=[4096, 64], category="parameters") == 1 << 20


@on_null_driver
def test_a_step_of_many_micro_batches_still_gets_savings(peak_of):
    peak = peak_of("""
    layers = (nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.GELU()) for _ in range(40))
    model = nn.Sequential(*layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        for _ in range(40):
            model(torch.ones(4096, 64)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
""")

    assert "checkpointing" in [saving["cause"] for saving in peak["savings"]]
