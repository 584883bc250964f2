"""Time and host RAM of rehearsals at their true size. Exits with 1 if a target is missed.

    python benchmarks/plan_rehearsals.py [8b] [70b] [zero3] [offload]

CPU time is that of the command and all its processes, so it holds on a busy machine too.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import memprof
from memprof.common.units import GIB, KIB, format_size

TESTS = Path(__file__).resolve().parent.parent / "tests"
ZERO = [
    TESTS / "simulate/jobs/deepspeed_trainer.py",
    TESTS / "cases/models/llava-13b",
    3,
    4,
    "bf16",
]
LLAMA = {
    "model_type": "llama",
    "vocab_size": 128256,
    "num_key_value_heads": 8,
    "torch_dtype": "bfloat16",
}
SIZES = {"8b": (4096, 14336, 32, 32), "70b": (8192, 28672, 80, 64)}
SCRIPT = """
import sys, peft, torch, transformers as hf

is_large = sys.argv[1] == "70b"
four_bit = {"quantization_config": hf.BitsAndBytesConfig(load_in_4bit=True)} if is_large else {}
model = hf.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.bfloat16, **four_bit)
model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(1000, (1000, 2048))]
arguments = hf.TrainingArguments(
    "out", max_steps=100_000, per_device_train_batch_size=1, per_device_eval_batch_size=1,
    bf16=True, gradient_checkpointing=True, eval_strategy="steps", eval_steps=1000,
)
hf.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows).train()
"""
JOBS: dict[str, list[object]] = {
    "8b": ["A100-80GB", "lora.py", "8b"],
    "70b": ["A100-80GB", "lora.py", "70b"],
    "zero3": ["24GB", "--gpus", 4, *ZERO],
    "offload": ["24GB", "--steps", 2, "--gpus", 4, *ZERO, "offload"],
}
SECONDS_FOR_8B, RAM = 60, 8 * GIB


def rehearse(name: str, folder: Path) -> bool:
    command = [sys.executable, "-m", "memprof", "run", "-o", name + "-run", "--simulate"]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            [*command, *map(str, JOBS[name])], cwd=folder, stdout=log, stderr=log
        )
        usage = os.wait4(process.pid, 0)[2]
    report = memprof.load(folder / f"{name}-run").to_dict()
    if report["status"] == "error":
        print((folder / "log").read_text()[-6000:], file=sys.stderr)
    seconds, ram = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * KIB
    where = "".join(f" in {f['phase']}" for f in report["findings"] if f["kind"] == "oom")
    print(
        f"{name}: {report['status']}{where} after {report['steps']} steps, "
        f"peak {format_size(report['devices'][0]['peak_allocated'])}, "
        f"node's host RAM {format_size(report['simulated']['host_bytes'])}; "
        f"took {seconds:.0f} s of CPU and {format_size(ram)} of RAM",
        flush=True,
    )
    is_quick = name != "8b" or seconds < SECONDS_FOR_8B
    return report["status"] != "error" and is_quick and ram < RAM


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "lora.py").write_text(SCRIPT)
        keys = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
        for name, sizes in SIZES.items():
            (folder / name).mkdir()
            config = LLAMA | dict(zip(keys, sizes, strict=True))
            (folder / name / "config.json").write_text(json.dumps(config))
        results = [rehearse(name, folder) for name in sys.argv[1:] or JOBS]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
