"""How every report says that its run was a rehearsal."""

from memprof.common.units import format_size
from memprof.recording.schema import Simulation


def cards(simulation: Simulation) -> str:
    return f"{simulation.gpus} x {simulation.gpu}" if simulation.gpus > 1 else simulation.gpu


def marked(title: str, simulation: Simulation) -> str:
    return f"Simulated on {cards(simulation)}. {title}"


def rows(simulation: Simulation | None) -> list[tuple[str, str]]:
    """The node's host RAM, then the assumptions."""
    if simulation is None:
        return []
    size = format_size(simulation.host_bytes)
    host = [("host RAM", f"{size} of large tensors, for the whole node")]
    assumed = [("" if at else "assumed", text) for at, text in enumerate(simulation.assumptions)]
    return host * bool(simulation.host_bytes) + assumed
