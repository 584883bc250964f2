"""Compares a run's findings with a case's known answer, from the `truth.json` beside it."""

from pathlib import Path

SCORED = {"leak", "eval_spike", "eval_residue", "cycle_garbage", "batch_spike"}
WITH_HOLDER = {"leak", "host_leak", "eval_residue", "cycle_garbage"}
TOLERANCES = {
    "bytes_per_step": ("bytes_per_step", 0.25),
    "spike_bytes": ("bytes", 0.4),
    "period": ("period", 0),
}


def misses(name, truth, findings, also_scored=()):
    """One line for each way in which `findings`, as JSON, fall short."""
    raised = [
        f for f in findings if f["kind"] in {*SCORED, *also_scored} and f["severity"] != "note"
    ]
    tolerated = {*truth.get("expect", []), *truth.get("allow", [])}
    wrong = [f"false alarm: {f['summary']}" for f in raised if f["kind"] not in tolerated]
    for kind in truth.get("expect", []):
        finding = next((f for f in raised if f["kind"] == kind), None)
        wrong += [f"detection: no {kind}"] if finding is None else _errors(name, truth, finding)
    return wrong


def _errors(name, truth, finding):
    wrong = [] if finding["fix"] else ["fix: none"]
    lines = {site["line"] for site in finding["sites"][:3] if Path(site["file"]).name == name}
    if truth.get("lines") and lines.isdisjoint(truth["lines"]):
        wrong.append(f"line: {sorted(lines)}, not one of {truth['lines']}")
    names = truth.get("holders") if finding["kind"] in WITH_HOLDER else None
    if names and not any(holder in (finding["holder"] or "") for holder in names):
        wrong.append(f"holder: {finding['holder']}, not one of {names}")
    for truth_key, (key, tolerance) in TOLERANCES.items():
        wanted = truth.get(truth_key)
        if wanted and abs((finding[key] or 0) - wanted) > tolerance * wanted:
            wrong.append(f"{key}: {finding[key]}, not {wanted}")
    return wrong
