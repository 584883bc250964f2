"""What happens when, in a traced step: module calls, and the autograd nodes of its backward."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from memprof.capture.core import tensors
from memprof.capture.peak.sightings import Moments, Sightings, form_of, place_of
from memprof.sources import torch_private

MOST_NODES = 20_000
Place = tuple[str, int]


@dataclass(eq=False)
class Call:
    """One module's forward. Nodes are autograd's, which it numbers as it makes them."""

    module: int  # its id
    parent: "Call | None"
    start: Moments
    first_node: int
    end: Moments = field(default_factory=dict)
    last_node: int = 0  # the first that is not its own
    outputs: list[Place] = field(default_factory=list)


@dataclass(eq=False)
class NodeRun:
    start: Moments
    number: int
    gradient_bytes: int  # as large as what the node's operator returned in forward
    saved: list[Place]


class StepLog:
    """Only the first micro-batch is followed. Stacks carry its labels over to the others."""

    def __init__(self, start: Moments, sightings: Sightings, reuses_graph: bool) -> None:
        self.start = start
        self.calls: list[Call] = []
        # Each time a call begins or ends: when, the next node's number, and the call now running.
        self.turns: list[tuple[Moments, int, Call | None]] = []
        self.nodes: list[NodeRun] = []
        self.logits: tuple[Place, tuple[int, ...]] | None = None
        self.backwards = self.calls_with_logits = 0
        self.retains_graph, self.reuses_graph = False, reuses_graph
        self.oldest_parents: dict[int, int] = {}  # by node: the first node that it leads back to
        self._sightings = sightings
        self._running: Call | None = None
        self._handles: list[Any] = []
        self._oldest_own_node = torch_private.next_node_order()

    def module_began(self, module: Any, outermost: bool, now: Moments) -> None:
        parent = None if outermost else self._running
        self._running = Call(id(module), parent, now, torch_private.next_node_order())
        self.calls.append(self._running)
        self.turns.append((now, self._running.first_node, self._running))

    def module_ended(self, output: Any, now: Moments) -> None:
        if (call := self._running) is None:
            return
        call.end, call.last_node, self._running = now, torch_private.next_node_order(), call.parent
        self.turns.append((now, call.last_node, call.parent))
        found = list(tensors.tensors_in(output, "output", depth=2))
        self._sightings.add_tensors((tensor for _, tensor in found), now)
        with torch_private.no_torch_function():
            for name, tensor in found:
                if place := place_of(tensor):
                    call.outputs.append(place)
                    if call.parent is None and _are_logits(name, tensor):
                        self.logits = place, tuple(tensor.shape)
                        self.calls_with_logits += 1

    def backward_begins(
        self, roots: Any, retains_graph: bool, on_node: Callable[..., None]
    ) -> None:
        """`on_node` is called as each node runs, with its number, saved tensors and gradients."""
        self.backwards += 1
        with torch_private.no_torch_function():
            nodes = [n for n in tensors.graph_nodes(roots) if not tensors.writes_gradient(n)]
            oldest = min(map(torch_private.node_order, nodes), default=self._oldest_own_node)
            self.reuses_graph |= oldest < self._oldest_own_node
            self._oldest_own_node = torch_private.next_node_order()
            if self.backwards > 1 or len(nodes) > MOST_NODES:
                return
            self.retains_graph = retains_graph
            for node in nodes:
                parents = (
                    p for p, _ in node.next_functions if p and not tensors.writes_gradient(p)
                )
                orders = map(torch_private.node_order, (node, *parents))
                self.oldest_parents[torch_private.node_order(node)] = min(orders)
                saved = [place for t in torch_private.saved_by(node) if (place := place_of(t))]
                hook = _node_hook(on_node, torch_private.node_order(node), saved)
                self._handles.append(node.register_prehook(hook))

    def node_runs(self, number: int, saved: list[Place], gradients: Any, now: Moments) -> None:
        self._sightings.add_tensors(gradients, now)
        with torch_private.no_torch_function():
            size = max((form_of(g)[0] for g in gradients if place_of(g)), default=0)
        self.nodes.append(NodeRun(now, number, size, saved))

    def backward_ends(self) -> None:
        while self._handles:
            self._handles.pop().remove()


def _node_hook(on_node: Callable[..., None], number: int, saved: list[Place]) -> Any:
    @torch_private.never_compiled
    def hook(gradients: Any) -> None:
        on_node(number, saved, gradients)

    return hook


def _are_logits(name: str, tensor: Any) -> bool:
    """A score for each word of a vocabulary, at each position."""
    is_wide = tensor.dim() == 3 and tensor.is_floating_point() and tensor.shape[-1] >= 1000
    return is_wide and (name == "logits" or (name == "output" and tensor.shape[-1] >= 8000))
