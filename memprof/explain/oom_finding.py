"""The finding for a failed allocation, whether a log or a snapshot shows it."""

from collections.abc import Sequence
from typing import Any

from memprof.analysis.finding import Finding, as_json
from memprof.explain.frames import Frame, site_of
from memprof.explain.model import ModelShape
from memprof.explain.state import optimizer_rows
from memprof.explain.tensors import SHOWN, FailedRequest, matching_tensors
from memprof.oom.advice import OomFacts, advise
from memprof.oom.cause import cause_of, reason
from memprof.oom.message import Message
from memprof.oom.text import cause_row, fix_text, memory_text, ran_out

_PHASES = {
    "setup": " during set-up",
    "forward": " in the forward pass",
    "backward": " in the backward pass",
    "optimizer_init": " while the optimizer's state was being created",
    "optimizer_step": " in the optimizer's update",
    "eval": " during evaluation",
    "log": " while logging",
    "save": " while saving",
    "other": " while a batch was being loaded",
}


def with_details(finding: Finding) -> dict[str, Any]:
    return {**as_json(finding), "details": dict(finding._details)}


def during(phase: str | None) -> str:
    return _PHASES.get(phase or "", "")


def allocation_finding(request: FailedRequest, model: ModelShape | None) -> Finding:
    message, phase, figures = request.message, request.phase, request.message.figures
    cause = cause_of(figures)
    details = [cause_row(cause, _reason(cause, message))]
    if memory := memory_text(figures):
        details.append(("memory", memory))
    if model is not None and figures.requested is not None:
        details.append(("request", _tensor_lines(model, request)))
    if model is not None and phase in ("optimizer_init", "optimizer_step") and cause != "host_oom":
        details += optimizer_rows(model, figures.allowed or figures.capacity)
    site = site_of(request.frames)
    return Finding(
        kind="oom",
        severity="error",
        cause=cause,
        summary=ran_out(figures, message.device, during(phase), message.library),
        fix=fix_text(advise(_facts(cause, request)), with_batch_verdict=True),
        device=message.device,
        phase=phase,
        bytes=figures.requested,
        sites=[site] if site else [],
        _details=details,
    )


def _reason(cause: str, message: Message) -> str:
    if cause == "unknown" and message.library:
        return (
            f"The request came from {message.library}, not from PyTorch's allocator, and the "
            "message does not say who holds the device."
        )
    text = reason(cause, message.figures)
    if cause == "other_process" and message.other_pids:
        text += f" The largest has process id {message.other_pids[0]}."
    return text


def _facts(cause: str, request: FailedRequest) -> OomFacts:
    code = request.frames[-1].code if request.frames else ""
    computes_scores = any(name in code for name in ("softmax", "matmul", "bmm"))
    keeps_logits = _concatenates_logits(request.frames)
    return OomFacts(
        cause=cause,
        phase=request.phase,
        figures=request.message.figures,
        is_rocm=request.message.rocm,
        library=request.message.library,
        uses_trainer=keeps_logits,
        keeps_outputs=keeps_logits,
        builds_attention_scores=computes_scores and request.computing == "attention",
    )


def _concatenates_logits(frames: Sequence[Frame]) -> bool:
    return any(f.function in ("nested_concat", "torch_pad_and_concatenate") for f in frames)


def _tensor_lines(model: ModelShape, request: FailedRequest) -> str:
    if request.is_too_coarse:
        return "Too small to identify: PyTorch reports small requests as 2 or 20 MiB."
    matches = matching_tensors(model, request)
    if not matches:
        return "It matches no weight of this model, and no activation at a usual batch shape."
    if len(matches) == 1:
        return f"matches {matches[0]}"
    lines = [f"matches {matches[0]}", *(f"or {match}" for match in matches[1:SHOWN])]
    if len(matches) > SHOWN:
        lines.append(f"or {len(matches) - SHOWN} less likely shapes")
    if matches[0].likelihood == matches[1].likelihood:
        lines.append("The size alone cannot tell these apart.")
    return "\n".join(lines)
