"""Puts a job's settings and the signs on its stack together: what it is, and what it has on."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal, get_args

from memprof.oom.context.options import IMPLIED, Measure, Option, Setting
from memprof.oom.context.settings import JobSettings
from memprof.oom.context.signs import Activity, Allocation
from memprof.oom.context.spellings import RENAMED
from memprof.oom.context.tools import BY_NAME, TOOLS, Tool

Kind = Literal["training", "evaluation", "serving", "rl", "images", "loading", "saving"]

_TRAINING_ONLY = ("backward", "optimizer_init", "optimizer_step")
_ENGINE_STARTS: tuple[Activity, ...] = (
    "engine_start",
    "engine_profile",
    "engine_sampler",
    "engine_graphs",
    "loading_weights",
)


@dataclass(frozen=True)
class Job:
    """What is known of the job that failed. An empty one is a job of which nothing is known."""

    kind: Kind | None = None
    trains: bool = False  # at some time, if not when it failed
    tools: tuple[Tool, ...] = ()  # the outermost first
    settings: Mapping[Option, Setting] = field(default_factory=dict)
    signs: Mapping[str, str] = field(default_factory=dict)
    quote: str | None = None  # what shows its kind

    @property
    def allocation(self) -> Allocation | None:
        return next((name for name in get_args(Allocation) if name in self.signs), None)

    @property
    def engine(self) -> Tool | None:
        return next((tool for tool in self.tools if tool.role == "engine"), None)

    @property
    def is_in_engine(self) -> bool:
        """Whether the failure was the engine's own."""
        return self.engine is not None and self.engine.name in self.signs

    @property
    def engine_is_starting(self) -> bool:
        return self.is_in_engine and self.shows(*_ENGINE_STARTS)

    def has(self, option: Option) -> bool:
        return option in self.settings and bool(self.settings[option].value)

    def amount(self, name: Option) -> float | None:
        return self.settings[name].value if name in self.settings else None

    def shows(self, *activities: Activity) -> bool:
        return any(activity in self.signs for activity in activities)

    def uses(self, name: str) -> bool:
        return BY_NAME[name] in self.tools

    def spelling(self, option: Option) -> str | None:
        """A tool hides the names of the tools inside it, but not DeepSpeed's own configuration."""
        if not self.tools:
            return None
        top = self.tools[0]
        for name, spellings in top.beside.items():
            if self.uses(name) and option in spellings:
                return spellings[option]
        old = self.settings[option].key if option in self.settings else ""
        if old in RENAMED and option in top.spellings:
            return top.spellings[option].replace(RENAMED[old], old)
        engine = self.engine if "engine_share" not in top.spellings else None
        deepspeed = BY_NAME["DeepSpeed"] if self.uses("DeepSpeed") else None
        order = (deepspeed, top) if option in ("sharded_save", "lean_loading") else (top, deepspeed)
        return next(
            (t.spellings[option] for t in (*order, engine) if t and option in t.spellings), None
        )


def identify(
    phase: str | None,
    signs: Mapping[str, str],
    settings: JobSettings,
    seen: Collection[str] = (),
    has_trained: bool = False,
) -> Job:
    """`seen` are the measures that a live run was seen to take."""
    shown = {**settings.tools, **signs}
    tools = [tool for tool in TOOLS if tool.name in shown]
    trainer = next((tool for tool in tools if tool.role == "trainer"), None)
    engine = next((tool for tool in tools if tool.role == "engine"), None)
    painter = next((tool for tool in tools if tool.role == "images"), None)
    values = _in_force(tools, signs, settings, seen)
    trains = bool(has_trained or trainer or phase in _TRAINING_ONLY or "training" in signs)
    trains = trains and "inference" not in signs
    # Outside RL, an engine is hardly ever put to sleep; if so, through its server.
    is_rl = "rl" in signs or ("engine_wake" in signs and "server" not in signs)
    in_engine = engine is not None and engine.name in signs
    is_apart = "engine_server" in values and values["engine_server"].value and not in_engine
    # LLaMA-Factory and ms-swift also serve models, so a trainer's name alone proves no training.
    learns = has_trained or phase in _TRAINING_ONLY or "batch" in values or "Trainer" in shown
    learns = learns or "training" in signs

    kind: Kind | None
    if "verl" in shown or (engine and not is_apart and (is_rl or (trains and learns))):
        kind, tool = "rl", trainer or engine
    elif engine and not is_apart:
        kind, tool, trains = "serving", engine, False
    elif painter and (painter.name in signs or not trains) and phase not in _TRAINING_ONLY:
        kind, tool, tools = "images", painter, [painter]
    else:
        kinds: dict[str | None, Kind] = {"eval": "evaluation", "setup": "loading", "save": "saving"}
        kind, tool = kinds.get(phase, "training" if trains else None), trainer
        tools = [other for other in tools if other.role == "trainer"]
    quote = shown[tool.name] if tool else signs.get("training") if kind == "training" else None
    return Job(kind, trains, tuple(tools), values, signs, quote)


def _in_force(
    tools: list[Tool], signs: Mapping[str, str], settings: JobSettings, seen: Collection[str]
) -> dict[Option, Setting]:
    """What was seen to run overrules what was printed, which overrules a tool's defaults."""
    values: dict[Option, Setting] = {
        m: Setting(1, is_sure=False) for tool in tools[:1] for m in tool.defaults
    }
    values |= settings.values
    for measure in get_args(Measure):
        if measure in signs or measure in seen:
            values[measure] = Setting(1, signs.get(measure, ""))
    for measure, others in IMPLIED.items():
        if measure in values and values[measure].value:
            for other in others:
                values[other] = values[measure]
    return values
