"""Prints the rows of the accuracy table in docs/measurements.md. Takes a few minutes."""

import json
import sys
import tempfile
from pathlib import Path

import memprof
from memprof.common.units import GIB, MIB, format_size

TESTS = Path(__file__).resolve().parent.parent / "tests"
WORKLOADS = TESTS / "cases" / "workloads"
sys.path += [str(TESTS / "planning"), str(TESTS / "distributed")]

import test_plan_against_measurement as real  # noqa: E402
from predictions import llama, predict, write_config  # noqa: E402

LLAMA_3B = llama(
    3072, 28, 128256, intermediate_size=8192, num_attention_heads=24, num_key_value_heads=8
) | {"tie_word_embeddings": True, "max_position_embeddings": 131072}
BERT_LARGE = {
    "model_type": "bert",
    "architectures": ["BertForSequenceClassification"],
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
}


def row(name: str, figure: str, measured: float, predicted: int) -> None:
    sizes = f"{format_size(measured)} | {format_size(predicted)}"
    print(f"| {name} | {figure} | {sizes} | {predicted / measured - 1:+.1%} |", flush=True)


def snapshots() -> None:
    for name, truth in json.loads((WORKLOADS / "truth.json").read_text()).items():
        plan = memprof.plan(script=[WORKLOADS / truth["script"], *truth["args"]], gpu=truth["gpu"])
        row(name, "allocated", truth["peak_allocated"], plan.peak_allocated)
        row(name, "reserved", truth["peak_reserved"], plan.peak_reserved)


def published(folder: Path) -> None:
    plan = memprof.plan(script=WORKLOADS / "ddp_linear_stack.py", gpu="V100-16GB", gpus=2)
    row("DDP recipe", "allocated", 1697e6, plan.peak_allocated)
    torchtune = {"batch_size": 2, "seq_len": 4096, "precision": "bf16-true"}
    anatomy = {"batch_size": 4, "attention": "eager", "optimizer": "adamw_torch"}
    cases = {
        "torchtune": {"model": write_config(folder / "3b", **LLAMA_3B), **torchtune},
        "anatomy": {"model": write_config(folder / "bert", **BERT_LARGE), **anatomy},
    }
    cases["anatomy"]["gpu"] = "V100-16GB"
    plans = predict({name: case | {"eval_batch_size": 0} for name, case in cases.items()})
    row("torchtune Llama 3.2 3B", "allocated", 60 * GIB, plans["torchtune"]["peak_allocated"])
    row("BERT-large", "reserved", (14949 - 1343) * MIB, plans["anatomy"]["peak_reserved"])


def on_the_cpu(folder: Path) -> None:
    cases = real.complete(real.ONE_PROCESS | real.TWO_RANKS, real.SMALL, folder, **real.SMALL_SIZES)
    predicted = predict(cases, as_cuda=False)
    for group in (real.ONE_PROCESS, *([name] for name in real.TWO_RANKS)):
        for name, figures in real.measure({name: cases[name] for name in group}, folder).items():
            measured, planned = real.peaks(figures), real.peaks(predicted[name])
            worst = max(measured, key=lambda phase: abs(planned[phase] / measured[phase] - 1))
            row(name, f"worst phase: {worst}", measured[worst], planned[worst])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        snapshots()
        published(Path(scratch))
        on_the_cpu(Path(scratch))
