"""The allocator's settings, as the environment gives them."""

import os


def configured() -> str:
    """The old name wins, and the two are not merged."""
    return os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF") or ""


def options_in(config: str) -> list[str]:
    return list(filter(None, config.replace(" ", "").split(",")))


def is_expandable(config: str) -> bool:
    return "expandable_segments:True" in options_in(config)
