"""Which tensors of a graph share memory, and which of them can be seen by code that the patterns do not know."""

from collections.abc import Sequence

from torch import Tensor, UntypedStorage, strided
from torch.fx import Node

from leanops._convert.patterns.ir import effects
from leanops._convert.patterns.ir.nodes import first, name_of
from leanops._convert.patterns.ir.opaque import OpaqueCall
from leanops._convert.patterns.ir.steps import Step
from leanops._convert.patterns.ir.tensors import is_tensor
from leanops._torch.graphs import example_of

ALLOCATING = {"linear", "addmm", "matmul", "add", "sub", "mul", "div", "masked_fill", "leanops.dropout", "gelu", "silu"}
ALLOCATING |= {"zeros", "zeros_like"}
"""Calls whose result shares memory with nothing, and is not saved for backward."""


def fence(x: Tensor, is_base: bool) -> Tensor:
    """Marks a tensor that is seen, or the base of one. All of its readers read this, and no pattern looks through."""
    return x


def is_fence(node: Node) -> bool:
    """Whether it is a call of `fence`."""
    return node.target is fence


def is_seen(node: Node) -> bool:
    """Whether it is an input of the graph, or fenced."""
    return node.op in ("placeholder", "get_attr") or is_fence(node)


def storages_of(node: Node) -> set[UntypedStorage]:
    """The memory of the node's tensors in the stock code."""
    value = example_of(node)
    values = value if isinstance(value, tuple | list) else [value]
    return {x.untyped_storage() for x in values if isinstance(x, Tensor) and x.layout == strided}


def aliased_operand(node: Node) -> Node | None:
    """The operand whose memory the node's result has in the stock code."""
    # An edit that became a call out of place still has the example of the tensor that it edited.
    if Step.at(node) or (name_of(node) in ALLOCATING | {"relu"} and not effects.writes(node)):
        return None
    return next((each for each in node.all_input_nodes if storages_of(each) & storages_of(node)), None)


def base_of(node: Node) -> Node:
    """The first tensor that has the node's memory, or the fence after that."""
    base = node
    while not (is_fence(node) and node.args[1]) and (source := aliased_operand(node)):
        node = source
        base = node if is_tensor(node) else base
    return base


def edited_by(node: Node) -> list[Node]:
    """The tensors that the call may write, keep, or read by their strides."""
    if not effects.writes(node):
        return []
    edits_one = (name_of(node).endswith("_") or name_of(node) == "setitem") and is_tensor(first(node))
    return [first(node)] if edits_one else list(filter(is_tensor, node.all_input_nodes))


def edits_an_input(nodes: Sequence[Node]) -> bool:
    """Whether any of a graph's first nodes may change one of its inputs."""
    given = {each for node in nodes if node.op in ("placeholder", "get_attr") for each in storages_of(node)}
    return any(given & storages_of(x) for node in nodes if not OpaqueCall.at(node) for x in edited_by(node))
