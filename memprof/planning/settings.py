"""The options of a plan: their values, their defaults, and the ones that contradict each other."""

import importlib.util
import os
import shlex
from dataclasses import dataclass, field, fields
from typing import Any

from memprof.errors import InputError
from memprof.planning import deepspeed_config
from memprof.planning.cards import Card, find_card, overhead
from memprof.units import parse_size

PRECISIONS = ("fp32", "bf16-mixed", "fp16-mixed", "bf16-true", "fp16-true")
STRATEGIES = ("ddp", "fsdp", "zero1", "zero2", "zero3")
ATTENTIONS = ("eager", "sdpa", "flash_attention_2")
TORCH_OPTIMIZERS = ("adamw_torch_fused", "adamw_torch", "adafactor", "adagrad", "rmsprop", "sgd")
BITSANDBYTES_OPTIMIZERS = (
    "adamw_8bit",
    "paged_adamw_8bit",
    "paged_adamw_32bit",
    "lion_8bit",
    "lion_32bit",
)
OPTIMIZERS = TORCH_OPTIMIZERS + BITSANDBYTES_OPTIMIZERS
GPUS_ON_A_NODE = 8
TIGHT = 0.9
_CHOICES = {
    "precision": PRECISIONS,
    "strategy": STRATEGIES,
    "attention": ATTENTIONS,
    "optimizer": OPTIMIZERS,
    "quantize": ("4bit",),
}
_ALIASES = {
    "adam": "adamw_torch",
    "adamw": "adamw_torch",
    "adamw_fused": "adamw_torch_fused",
    "adamw_bnb_8bit": "adamw_8bit",
    "flash": "flash_attention_2",
    "flash_attention_3": "flash_attention_2",
}
_RANGES = {
    "gpus": (1, 4096),
    "batch_size": (1, 2**20),
    "seq_len": (1, 2**24),
    "eval_batch_size": (0, 2**20),
    "grad_accum": (1, 2**20),
    "lora": (1, 2**16),
}


@dataclass(frozen=True)
class Settings:
    """Defaults are Trainer's. Those that depend on the model or on a version start as None."""

    gpus: int = 1
    batch_size: int = 8
    seq_len: int | None = None
    eval_batch_size: int = 8
    grad_accum: int = 1
    precision: str = "fp32"
    optimizer: str | None = None
    checkpointing: bool = False
    lora: int | None = None
    quantize: str | None = None
    attention: str | None = None
    strategy: str | None = None
    offload: bool = False
    deepspeed: str | None = None

    @property
    def zero_stage(self) -> int | None:
        is_zero = (self.strategy or "").startswith("zero")
        return int(str(self.strategy)[-1]) if is_zero else 0 if self.deepspeed else None

    @property
    def is_sharded(self) -> bool:
        return self.strategy not in (None, "ddp")

    def flags_since(self, before: "Settings") -> str:
        """The command-line options that turn `before` into these."""
        words = []
        for name, value in vars(self).items():
            if value != getattr(before, name) and value is not None:
                words += [flag(name)] if value is True else [flag(name), str(value)]
        return shlex.join(words)


@dataclass
class Request:
    card: Card
    model: str | None = None
    script: list[str] = field(default_factory=list)  # the file, then its arguments
    settings: Settings = Settings()
    given: frozenset[str] = frozenset()
    host_memory: int | None = None
    trust_remote_code: bool = False
    deepspeed: dict[str, Any] | None = None
    as_cuda: bool = True  # off, the CPU's operators are chosen, so that a real run can check a plan

    def room(self, settings: Settings) -> int:
        """What PyTorch's allocator may take of one card."""
        return self.card.capacity - overhead(settings.gpus)

    def safe_room(self, settings: Settings) -> int:
        """A run that needs more than this is tight."""
        return int(TIGHT * self.card.capacity) - overhead(settings.gpus)


SETTING_NAMES = tuple(item.name for item in fields(Settings))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def read_request(
    model: Any,
    script: list[str],
    gpu: Any,
    host_memory: Any,
    trust_remote_code: bool,
    options: dict[str, Any],
) -> Request:
    if (model is None) == (not script):
        raise InputError("give either a model or --script FILE, as in `memprof plan gpt2 --gpu T4`")
    if gpu is None:
        where = " (it goes before --script)" if script else ""
        raise InputError(f"say which GPU with --gpu{where}, such as --gpu A100-80GB or --gpu 24GB")
    given = {
        name: _checked(name, value)
        for name, value in options.items()
        if value is not None and value is not False
    }
    request = Request(find_card(gpu), script=script, trust_remote_code=trust_remote_code)
    if host_memory is not None:
        is_bytes = isinstance(host_memory, int)
        request.host_memory = host_memory if is_bytes else parse_size(str(host_memory))
    if script:
        _check_script(script[0], given)
    elif not isinstance(model, (str, os.PathLike)):
        raise InputError(
            f"a model is a hub name, a folder or a config.json, not a {type(model).__name__}: "
            "write one with model.config.save_pretrained(FOLDER)"
        )
    else:
        request.model = os.path.expanduser(os.fspath(model))
    if "deepspeed" in given:
        request.deepspeed = deepspeed_config.read(given["deepspeed"])
        given |= _agreed(given, deepspeed_config.settings_in(request.deepspeed, given))
    request.given = frozenset(given)
    if given.get("gpus", 1) > 1 and not script:
        given.setdefault("strategy", "ddp")
    request.settings = Settings(**given)
    if not script and (problem := objection(request.settings, request.card)):
        raise InputError(problem)
    return request


def objection(settings: Settings, card: Card) -> str | None:
    """Why these settings cannot be planned, if so."""
    s, uses_bnb = settings, settings.optimizer in BITSANDBYTES_OPTIMIZERS
    if s.precision.startswith("bf16") and not card.has_bf16:
        return f"the {card.name} has no bf16: use --precision {s.precision.replace('bf', 'fp')}"
    if s.attention == "flash_attention_2" and not card.has_flash_attention:
        return f"the {card.name} cannot run flash attention: use --attention sdpa"
    if s.attention == "flash_attention_2" and s.precision == "fp32":
        return "flash attention needs 16 bits: add --precision bf16-mixed, or use --attention sdpa"
    if s.quantize and not s.lora:
        return "4-bit weights cannot be trained: add --lora RANK to --quantize 4bit"
    if s.offload and not s.is_sharded:
        return "--offload needs an engine that offloads: use --strategy zero2, zero3 or fsdp"
    if s.quantize and s.strategy in ("fsdp", "zero3"):
        return f"4-bit weights under {s.strategy} are not modelled: use --strategy ddp or zero2"
    if uses_bnb and s.offload:
        return f"{s.optimizer} cannot be offloaded: drop --offload, or use --optimizer adamw_torch"
    if s.optimizer == "adafactor" and s.strategy == "fsdp":
        return "adafactor does not work under FSDP: use --optimizer adamw_torch_fused"
    for package, reason in packages_needed(settings).items():
        if importlib.util.find_spec(package) is None:
            return f"{reason} needs {package}, which is not installed: pip install {package}"
    return None


def packages_needed(settings: Settings) -> dict[str, str]:
    reasons = {"transformers": "planning a model by name"}
    if settings.lora:
        reasons["peft"] = "--lora"
    if settings.quantize or settings.optimizer in BITSANDBYTES_OPTIMIZERS:
        reasons["bitsandbytes"] = "--quantize" if settings.quantize else str(settings.optimizer)
    if settings.zero_stage is not None:
        reasons["deepspeed"] = "--deepspeed" if settings.deepspeed else str(settings.strategy)
    return reasons


def _checked(name: str, value: Any) -> Any:
    if name in _RANGES:
        low, high = _RANGES[name]
        if isinstance(value, bool) or not hasattr(value, "__index__") or not low <= value <= high:
            raise InputError(
                f"{flag(name)} takes a whole number from {low} to {high:,}, not {value!r}"
            )
        return int(value)
    if name == "deepspeed":
        if not isinstance(value, (str, os.PathLike)):
            raise InputError("deepspeed takes the path of a JSON file")
        return os.fspath(value)
    if name not in _CHOICES:
        return bool(value)
    word = str(value).lower()
    if name == "precision" and word in ("bf16", "fp16"):
        raise InputError(
            f"--precision {word} is ambiguous: say {word}-mixed (fp32 weights, as with "
            f"Trainer's {word}=True) or {word}-true ({word} weights)"
        )
    word = _ALIASES.get(word, word)
    if word not in _CHOICES[name]:
        raise InputError(f"unknown {flag(name)} {value!r}: use {', '.join(_CHOICES[name])}")
    return word


def _agreed(given: dict[str, Any], configured: dict[str, Any]) -> dict[str, Any]:
    for name, value in configured.items():
        if given.get(name, value) != value:
            raise InputError(
                f"{flag(name)} contradicts {given['deepspeed']}, which means {value}: "
                "drop the option or change the file"
            )
    return configured


def _check_script(path: str, given: dict[str, Any]) -> None:
    if extra := [flag(name) for name in given if name != "gpus"]:
        raise InputError(
            f"{', '.join(extra)} cannot be used with --script, which decides that itself: "
            "change the script, or put its own arguments after its name"
        )
    if not os.path.exists(path):
        raise InputError(f"cannot run {path}: no such file")
