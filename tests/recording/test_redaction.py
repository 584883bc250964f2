"""No credential reaches a recording, and the settings that explain a run still do."""

import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memprof.recording import redact
from memprof.recording.redact import redact_arguments, redact_code, redact_text


@pytest.mark.parametrize(
    "typed",
    [
        "--hub_token SECRET",
        "--token=SECRET",
        "--token -SECRET",
        "--db-password 20240101",
        "-p SECRET",
        "-pSECRET",
        "--openai_key SECRET",
        "--login SECRET",
        "logger.apiKey=SECRET",
        "HF_TOKEN=SECRET",
        "--model_args model=x,api_key=SECRET",
        "--data 'host=db password=SECRET'",
        "--header 'x-api-key: SECRET'",
        "--opts WANDB.API_KEY 20240101",
        "--data postgresql://me:SECRET/x@db/x",
        "--output https://hooks.example.com/services/T0/SECRET",
        "https://host/data?size=3&X-Amz-Signature=SECRET",
        """--config '{"store": {"login": "SECRET", "hosts": ["SECRET"], "pin": 20240101}}'""",
        "--name hf_SECRETabcdefghijklmnopqrstuvwxyz",
        "SECRET==",
    ],
)
def test_credentials_in_arguments_are_redacted(typed):
    shown = " ".join(redact_arguments(["train.py", *shlex.split(typed)]))

    assert "SECRET" not in shown and "20240101" not in shown


@given(st.from_regex(r"--[b-j]{2,9}", fullmatch=True), st.from_regex(r"\w{0,9}", fullmatch=True))
def test_a_word_under_an_unknown_name_is_redacted(flag, rest):
    assert redact_arguments(["a.py", flag, f"S3{rest}", f"{flag}=S3{rest}"])[2:] == [
        "***",
        f"{flag}=***",
    ]


def test_ordinary_arguments_are_kept():
    arguments = shlex.split(
        "swift sft run.yaml --max_new_tokens 64 --tokenizer gpt2 lr=3e-4 --bf16 --warmup -1 "
        "--model_name_or_path meta-llama/Llama-3.1-8B --fsdp 'full_shard auto_wrap' -b 8 "
        "--optim=adamw_bnb_8bit actor.rollout.name=vllm --resume ./out/step-5 --packing True "
        """--deepspeed '{"zero": {"stage": 3, "offload": {"device": "cpu"}}}'"""
    )

    assert redact_arguments(arguments) == arguments


@pytest.mark.parametrize(
    "text",
    [
        "Command '['hf', 'auth', 'login', '--token', 'SECRET']' returned non-zero exit status 1.",
        "Command 'wandb login --key SECRET' failed",
        "could not connect: host=db password=SECRET",
        "sent Authorization: Basic SECRET",
        "sent {'x-api-key': 'SECRET'}",
        "404 for url: https://hooks.example.com/services/T0/SECRET",
        "403 for https://huggingface.co/m/resolve/main/f?sig=SECRET",
        "no route to postgresql://me:SECRET/x@db/x",
        "bad login SECRET0123456789abcdef0123456789abcdef01",
    ],
)
def test_credentials_in_messages_are_redacted(text):
    assert "SECRET" not in redact_text(text)


def test_a_secret_from_the_environment_is_redacted_wherever_it_shows(monkeypatch):
    monkeypatch.setenv("STORE_PASSWORD", "correct horse")
    redact._secrets_in_environment.cache_clear()

    assert redact_text("refused: correct horse") == "refused: ***"


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ('load("m", token="abc", dtype="auto")', 'load("m", token="***", dtype="auto")'),
        ('connect("host=db password=abc")', 'connect("host=db password=***")'),
        ("next_token = sample(logits, token=last, cache_key=key)", None),
        ('scores = batch["query"] @ batch["key"].mT', None),
    ],
)
def test_source_lines_lose_only_their_credentials(line, shown):
    assert redact_code(line) == (shown or line)
