"""What backward does in the stock code, read from the autograd graph of the tensors that Dynamo traced it with."""

from torch import Tensor, UntypedStorage
from torch.autograd.graph import Node as GradFn
from torch.fx import Graph, Node

from leanops._convert.patterns.ir import memory
from leanops._convert.patterns.ir.nodes import first, name_of, named, operand
from leanops._convert.patterns.ir.tensors import is_float, is_tensor, shape_of
from leanops._torch.graphs import example_of, saved_by

_SAVES = "saves"


class StockGradients:
    """The backward passes that a caller can start: one from each tensor that it can see."""

    def __init__(self, graph: Graph) -> None:
        starts = {node: example_of(node).grad_fn for node in graph.nodes if memory.is_seen(node) and is_tensor(node)}
        self._passes = {node: _ancestors(start) for node, start in starts.items() if start}

    def reached_by(self, node: Node) -> frozenset[Node]:
        """The seen tensors whose backward gives the node a gradient."""
        grad_fn = example_of(node).grad_fn
        return frozenset(start for start, ancestors in self._passes.items() if grad_fn in ancestors)

    def reached_but_for_cache(self, node: Node) -> frozenset[Node]:
        """The same without the keys and values that go to a cache, which attention's result depends on anyway."""
        return frozenset(start for start in self.reached_by(node) if not _is_cached(memory.base_of(start)))

    def is_saved(self, storages: set[UntypedStorage], saver: Node) -> bool:
        """Whether some of this memory is saved for each backward pass through the saver."""
        starts = self.passes_through(saver)
        saved = ({x.untyped_storage() for each in self._passes[start] for x in _saved_by(each)} for start in starts)
        return all(storages & each for each in saved)

    def passes_through(self, saver: Node) -> set[Node]:
        """As `reached_by`, also for a node that a pattern made. Stock's autograd graph has only its readers."""
        found: set[Node] = set()
        waiting = {saver}
        for node in saver.graph.nodes:
            if node in waiting and (is_float(node) or isinstance(example_of(node), list | tuple)):
                found |= (reached := self.reached_by(node) if is_float(node) else frozenset())
                waiting.update(() if reached else node.users)
        return found


def note_routed_attention(graph: Graph) -> None:
    """Our op stands in the graph for torch's, which saves query, key and value, but a copy of a bool mask."""
    for node in named(graph, "leanops.scaled_dot_product_attention"):
        operands = [operand(node, *each) for each in enumerate(("query", "key", "value"))]
        if grad_fn := example_of(node).grad_fn:
            grad_fn.metadata[_SAVES] = list(map(example_of, operands))


def _saved_by(grad_fn: GradFn) -> list[Tensor]:
    return [*saved_by(grad_fn), *grad_fn.metadata.get(_SAVES, ())]


def _ancestors(start: GradFn) -> set[GradFn]:
    found, waiting = {start}, [start]
    while waiting:
        new = {parent for parent, _ in waiting.pop().next_functions if parent} - found
        found |= new
        waiting += new
    return found


def _is_cached(node: Node) -> bool:
    """Whether it is `cat([empty, x])`, by which a key-value cache takes its first tokens."""
    node = first(node) if memory.is_fence(node) else node
    parts = node.args[0] if name_of(node) == "cat" and node.args else None
    return isinstance(parts, list | tuple) and len(shape_of(parts[0])) == 1 < len(shape_of(node))
