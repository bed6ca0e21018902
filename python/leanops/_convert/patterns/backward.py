"""Keeps fusing from changing which tensors get a gradient, or from saving one that the block goes on to edit."""

import torch
from torch import Tensor
from torch.fx import Graph, Node

from leanops._convert.patterns.ir import effects
from leanops._convert.patterns.ir.nodes import call, first, is_complex, is_float, is_tensor, name_of, requires_grad
from leanops._convert.patterns.ir.steps import Step
from leanops._torch.graphs import example_of


def _grad_modes(graph: Graph) -> dict[Node, bool]:
    """Whether gradients are on at each node."""
    is_on, modes = torch.is_grad_enabled(), {}
    for node in graph.nodes:
        is_on ^= effects.switches_gradients(node)
        modes[node] = is_on
    return modes


def fence_grad_modes(graph: Graph) -> None:
    """Even a cast or a view stops the gradient under `no_grad`, so no pattern may reach in or out."""
    modes = _grad_modes(graph)
    for node, mode in modes.items():
        readers = [user for user in node.users if user.op != "output" and modes.get(user, mode) != mode]
        if readers and node.op != "placeholder" and is_tensor(node):
            fence = call(node.next, _fence, node, like=node)
            for reader in readers:
                reader.replace_input_with(node, fence)


def _fence(x: Tensor) -> Tensor:
    return x


def may_get_a_gradient(start: Node) -> bool:
    """False if all that reads it ends in a comparison, an index, a `detach` or `no_grad`."""
    modes, waiting, seen = _grad_modes(start.graph), [start], {start}
    while waiting:
        node = waiting.pop()
        if node.op == "output" or effects.writes(node):
            return True
        users = {user for user in node.users if user.op == "output" or (modes[user] and _is_smooth(user))} - seen
        waiting += users
        seen |= users
    return False


def _is_smooth(node: Node) -> bool:
    is_discrete = is_tensor(node) and not (is_float(node) or is_complex(node))
    return not is_discrete and name_of(node) not in ("detach", "size")


def copy_edited_inputs(graph: Graph) -> None:
    """Our ops save their input where the stock code may save a cast or a result, and be free to edit the input."""
    modes = _grad_modes(graph)
    edits = [(node, edited) for node in graph.nodes if (edited := _edited_by(node))]
    if not edits:
        return
    for node, step in Step.all_in(graph):
        if modes[node] and any(map(requires_grad, node.all_input_nodes)):
            for x in dict.fromkeys(step.effects().saves):
                if x and any(edit > node and _share_memory(x, edited) for edit, edited in edits):
                    node.replace_input_with(x, call(node, "clone", x, like=x))


def _edited_by(node: Node) -> Node | None:
    target = node.kwargs.get("out") or first(node)
    return target if name_of(node) and effects.writes(node) and is_float(target) else None  # type: ignore[return-value]


def _share_memory(x: Node, other: Node) -> bool:
    return example_of(x).untyped_storage() is example_of(other).untyped_storage()
