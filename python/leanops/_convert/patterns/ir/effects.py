"""What a node does besides giving a value, and so how far fusing may move a call."""

from collections.abc import Iterator

import torch
from torch.fx import Graph, Node

from leanops._convert.patterns.ir import known_calls
from leanops._convert.patterns.ir.nodes import first, is_helper, name_of, operand
from leanops._convert.patterns.ir.opaque import OpaqueCall
from leanops._convert.patterns.ir.steps import Step
from leanops._convert.patterns.ir.tensors import before_upcast, dtype_of, is_float, is_tensor
from leanops._torch.graphs import example_of
from leanops._torch.modes import switches_mode


def writes(node: Node) -> bool:
    """Whether it may change a tensor, or a state such as autocast's. A call that is not known may."""
    if step := Step.at(node):  # Nobody can tell, unless another node reads what it overwrites.
        return any(user is not node and name_of(user) != "size" for x in step.effects().writes for user in x.users)
    if opaque := OpaqueCall.at(node):
        return opaque.keeps_arguments
    if node.op in ("placeholder", "get_attr", "output") or is_helper(node) or is_idle_dropout(node):
        return False
    name = name_of(node)
    if node.kwargs.get("out") is not None or is_in_place(node):
        return True
    if name.startswith("leanops."):
        return name.endswith("_") or "cudnn" in name
    if name == "embedding":
        return operand(node, 3, "max_norm") is not None
    if name == "getattr":
        return is_tensor(node) and node.args[1] not in known_calls.PURE_ATTRIBUTES
    if name == "view":  # With a dtype, it reads the bytes.
        return dtype_of(node) != dtype_of(first(node)) or any(isinstance(each, torch.dtype) for each in node.args)
    is_known = name in known_calls.PURE or name in known_calls.RANDOM or name in known_calls.CHECKS
    return not (is_known or _is_on_sizes(node))


def _is_on_sizes(node: Node) -> bool:
    gives_size = isinstance(example_of(node), torch.SymInt | torch.SymFloat | torch.SymBool)
    reads_sizes = name_of(node) != "" and not any(map(is_tensor, node.all_input_nodes))
    return node.target is torch.Size or (gives_size and reads_sizes)


def is_idle_dropout(node: Node) -> bool:
    """Whether it is a dropout that gives its input back."""
    if name_of(node) not in ("dropout", "leanops.dropout", "leanops.dropout_") or not is_float(first(node)):
        return False
    training = operand(node, 2, "training", node.kwargs.get("train", True))
    return bool(training is False or operand(node, 1, "p", 0.5) == 0)


def is_in_place(node: Node) -> bool:
    """Whether it is given `inplace=True`."""
    return bool(operand(node, known_calls.INPLACE_POSITION.get(name_of(node)), "inplace", False))


def draws(node: Node) -> bool:
    """Whether it may take numbers from a generator. So may any call that `writes`."""
    if step := Step.at(node):
        return step.effects().draws
    if opaque := OpaqueCall.at(node):
        return opaque.draws
    name = name_of(node)
    if name == "scaled_dot_product_attention":
        return bool(operand(node, 4, "dropout_p", 0) != 0)
    return name in known_calls.RANDOM or name.startswith("leanops.")


def can_sink(node: Node, later: Node) -> bool:
    """Whether the node would give the same result just before the later one, and leave all other masks the same."""
    is_drawing = draws(node)
    return not any(writes(each) or (is_drawing and draws(each)) for each in between(node, later))


def is_undisturbed(start: Node, end: Node) -> bool:
    """Whether nothing between the two nodes writes."""
    return not any(map(writes, between(start, end)))


def before_upcast_at(x: Node, reader: Node) -> Node:
    """What x is an exact float32 copy of, if that still holds the same values at the reader. Or else x."""
    return before_upcast(x) if is_undisturbed(x, reader) else x


def between(start: Node, end: Node) -> Iterator[Node]:
    """The nodes between the two, without either."""
    node = start.next
    while node is not end and start is not end:
        yield node
        node = node.next


def is_functional(graph: Graph) -> bool:
    """Whether the graph writes no tensor."""
    return all(switches_mode(node) for node in filter(writes, graph.nodes))


def last_write_before(node: Node) -> Node | None:
    """The last call before the node that writes. Two equal calls that share it give equal values."""
    return max((each for each in node.graph.nodes if each < node and writes(each)), default=None)


def remove_unused(graph: Graph) -> None:
    """Erases the calls that nothing reads, unless they have an effect."""
    for node in reversed(graph.nodes):
        if node.users or node.op not in ("call_function", "call_method"):
            continue
        if not (writes(node) or draws(node) or name_of(node) in known_calls.CHECKS):
            graph.erase_node(node)
