"""Keeps whatever leaves a block as the stock code has it, whichever patterns match around it.

A tensor leaves if it is passed in, returned or stored, if the block edits it or gives it to an unknown call, or if it
shares memory with such a tensor. It stays a real ancestor of all that is computed from it, and keeps its aliases and
strides. It is saved for backward only if the stock code saves it.
"""

from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node

from leanops._convert.patterns.ir import memory
from leanops._convert.patterns.ir.gradients import StockGradients
from leanops._convert.patterns.ir.nodes import call, first, is_helper, name_of, named, replace, surviving
from leanops._convert.patterns.ir.steps import FusedQkvSdpa, Sdpa, Step
from leanops._convert.patterns.ir.tensors import dtype_of, is_cast, is_contiguous, is_tensor, requires_grad
from leanops._convert.patterns.ir.views import is_view
from leanops._convert.patterns.mask_copies import shared_copy
from leanops._torch.graphs import example_of, sample_of, was_view_of_matrix
from leanops._torch.modes import switches_gradients

_MAY_BE_VIEWS = ("reshape_as", "ravel", "to")
"""Like `reshape` and `contiguous`, these copy or not as their operand's strides allow."""


def fence_grad_modes(graph: Graph) -> None:
    """Even a cast or a view stops the gradient under `no_grad`, so no pattern may reach in or out."""
    regions = dict(zip(graph.nodes, accumulate(map(switches_gradients, graph.nodes)), strict=True))
    for node, region in regions.items():
        readers = [user for user in node.users if user.op != "output" and regions.get(user, region) % 2 != region % 2]
        if readers and node.op != "placeholder" and is_tensor(node):
            crossing = call(node.next, _crossing, node, like=node)
            for reader in readers:
                reader.replace_input_with(node, crossing)


def _crossing(x: Tensor) -> Tensor:
    return x


def fence_escapes(graph: Graph, traced: set[Node]) -> dict[Node, list[Node]]:
    """Fences each tensor that leaves, and its base. Returns what each fence and each traced node now reads."""
    seen = [*graph.output_node().all_input_nodes, *(x for node in graph.nodes for x in memory.edited_by(node))]
    bases = {node: memory.base_of(node) for node in seen if is_tensor(node)}
    for node in dict.fromkeys([*bases, *bases.values()]):
        if not memory.is_seen(node):
            replace(node, call(node.next, memory.fence, node, node in bases.values(), like=node))
    return {node: node.all_input_nodes for node in graph.nodes if node in traced or memory.is_fence(node)}


def restore_layouts(graph: Graph, stock_operands: dict[Node, list[Node]]) -> None:
    """Gives each base that leaves memory of its own, in stock's strides. Its views are then stock's too."""
    changed: set[Node] = set()
    for node in graph.nodes:
        if stock_operands.get(node) != node.all_input_nodes or not changed.isdisjoint(node.all_input_nodes):
            changed.add(node)
    for node in named(graph, "view", "view_as", "view_as_complex"):
        if first(node) in changed and not memory.is_seen(memory.base_of(node)):
            _allow_any_strides(node)
    gradients = StockGradients(graph)
    for fence in surviving(graph, memory.is_fence):
        if fence in changed and fence.args[1]:
            x = first(fence) if _is_private(fence, gradients) else _copy(first(fence), fence)
            x = _in_stock_strides(x, fence)
            # `F.linear` may give a view of a hidden matrix. Once edited, that is no ancestor of its own views.
            fence.update_arg(0, call(fence, "view_as", x, x, like=fence) if was_view_of_matrix(fence) else x)


def _allow_any_strides(view: Node) -> None:
    x = first(view)
    if name_of(view) == "view_as_complex":
        view.replace_input_with(x, call(view, "clone", x, memory_format=torch.contiguous_format, like=x))
    else:
        view.target, view.args = name_of(view).replace("view", "reshape"), (*view.args, *view.kwargs.values())
        view.kwargs = {}


def _is_private(fence: Node, gradients: StockGradients) -> bool:
    """Whether a new tensor comes to the fence, which nothing else reads, or saves unless the stock code does."""
    node = first(fence)
    if memory.is_seen(node) or any(user is not fence and name_of(user) != "size" for user in node.users):
        return False
    if step := Step.at(node):
        return not (step.effects().saves_result and _needs_copy(node, fence, gradients))
    may_be_view = is_view(node) or is_helper(node) or (name_of(node) in _MAY_BE_VIEWS and not is_cast(node))
    return not (may_be_view or memory.aliased_operand(node))


def _copy(x: Node, before: Node) -> Node:
    return call(before, "clone", x, like=example_of(x).clone())


def _in_stock_strides(x: Node, fence: Node) -> Node:
    strides = sample_of(example_of(fence).stride())
    order = tuple(sorted(range(len(strides)), key=lambda dim: -strides[dim]))
    if is_contiguous(fence):
        return call(fence, "contiguous", x, like=fence)
    return call(fence, dense_in_order, x, order, like=fence) if is_contiguous(fence, order) else x


def dense_in_order(x: Tensor, order: tuple[int, ...]) -> Tensor:
    """x, laid out with its dimensions in this order."""
    if x.permute(order).is_contiguous():
        return x
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


def copy_before_saving(graph: Graph) -> None:
    """Has a step save a copy of a tensor that leaves, unless the stock code saves that tensor too."""
    gradients = StockGradients(graph)
    layer = _first_parameter_in(graph)
    for node, step in Step.all_in(graph):
        for x in filter(None, dict.fromkeys(step.effects().saves)):
            if not (memory.is_seen(base := memory.base_of(x)) and _needs_copy(node, base, gradients)):
                continue
            if isinstance(step, Sdpa | FusedQkvSdpa) and x in (step.mask, step.padding):
                node.replace_input_with(x, call(node, shared_copy, x, layer, like=example_of(x).clone()))
            elif not isinstance(step, Sdpa) or dtype_of(x) == dtype_of(node):  # Otherwise autocast makes the copy.
                node.replace_input_with(x, _copy(x, node))


def _needs_copy(saver: Node, base: Node, gradients: StockGradients) -> bool:
    """Whether an edit of the base would break a backward pass through the saver that works in the stock code."""
    if not any(map(requires_grad, (saver, *saver.all_input_nodes))):
        return False
    return not gradients.is_saved(memory.storages_of(base), saver)


def _first_parameter_in(graph: Graph) -> Node | None:
    inputs = graph.find_nodes(op="placeholder")
    return next((node for node in inputs if isinstance(example_of(node), nn.Parameter)), None)


def remove_fences(graph: Graph) -> None:
    """Erases the fences, which would cost a call each."""
    for node in surviving(graph, lambda node: memory.is_fence(node) or node.target is _crossing):
        replace(node, first(node))
