"""Keeps credentials out of recordings, which people attach to bug reports."""

import re

MASK = "***"

# Whole words only: `max_new_tokens` and `tokenizer` are no secrets, and neither is `eos_token`.
_NAME = (
    r"(?:(?<![a-z])(?<!eos.)(?<!bos.)(?<!pad.)(?<!unk.)token|(?:auth|access|api|hf|hub)token"
    r"|passw(?:or)?d|(?<![a-z])pwd|passphrase|secrets?|credentials?|authorization"
    r"|(?:api|access|secret|private|wandb|license|auth)[_.-]?key(?:[_-]id)?|(?<=--)key|(?<=--)auth)"
)
_FLAG = re.compile(rf"-[\w.-]*{_NAME}", re.IGNORECASE)
_ARGUMENT = re.compile(rf"([\w.+-]*{_NAME}=).+", re.IGNORECASE | re.DOTALL)
_QUOTED = re.compile(rf"""({_NAME}["']?\]?\s*[=:]\s*[bf]?)(["']).*?(?:\2|$)""", re.IGNORECASE)
_QUERY = re.compile(rf"([?&;][\w.-]*(?:{_NAME}|key|sig|signature)=)[^&;\s\"']+", re.IGNORECASE)
_URL_LOGIN = re.compile(r"(://)[^/\s]+@")
_KNOWN_TOKEN = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|github_pat_\w{20,}"
    r"|glpat-[\w-]{20,}|xox[abprs]-[\w-]{10,}|AKIA[A-Z0-9]{16}|(?<=Bearer )[\w.~+/=-]{8,})"
)


def redact_text(text: str) -> str:
    text = _QUOTED.sub(rf"\1\2{MASK}\2", text)
    text = _QUERY.sub(rf"\1{MASK}", text)
    return _KNOWN_TOKEN.sub(MASK, _URL_LOGIN.sub(rf"\1{MASK}@", text))


def redact_arguments(arguments: list[str]) -> list[str]:
    redacted = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        argument = argument[:1000]
        if _FLAG.fullmatch(previous[:1000]) and not argument.startswith("--"):
            redacted.append(MASK)
        elif match := _ARGUMENT.fullmatch(argument):
            redacted.append(match[1] + MASK)
        else:
            redacted.append(redact_text(argument))
    return redacted
