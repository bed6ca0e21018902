"""`dropout(softmax(query @ key.T * scale + bias)) @ value`, where nobody else reads the scores or the weights."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from leanops._convert.patterns.attention import rounded, runs_own_kernel
from leanops._convert.patterns.ir import effects
from leanops._convert.patterns.ir.nodes import call, first, is_number, name_of, named, only_user, operand, replace
from leanops._convert.patterns.ir.steps import LinearEpilogue, Sdpa
from leanops._convert.patterns.ir.tensors import dtype_of, is_cast, is_float, is_tensor, same, shape_of
from leanops._plans import Masking
from leanops._torch.graphs import example_of

_MASKS = ("bias", "hide")


class _Step(NamedTuple):
    """One thing that is done to the scores or the weights."""

    kind: str
    node: Node
    argument: Any = None


def find_decomposed_attention(graph: Graph) -> None:
    """Makes an `Sdpa` of each hand-written attention. Its dropout draws the mask that it drew alone."""
    for result in named(graph, "matmul"):
        if len(result.args) == 2 and not result.kwargs and all(map(is_float, result.args)):
            path = _path_to(first(result), is_weights=True)
            if path and _can_fuse(path, result):
                _fuse(path, result)
                effects.remove_unused(graph)


def _path_to(node: Any, is_weights: bool) -> list[_Step] | None:
    """The steps from the first matmul to this node."""
    if not is_float(node) or only_user(node) is None or len(shape_of(node)) < 3:
        return None
    if name_of(node) == "matmul":
        return None if is_weights or node.kwargs or not all(map(is_float, node.args)) else [_Step("matmul", node)]
    for source, step in _steps_into(node, is_weights):
        is_alike = is_tensor(source) and (step.kind == "regroup" or same(shape_of(source), shape_of(node)))
        if is_alike and (path := _path_to(source, is_weights and step.kind != "softmax")):
            return [*path, step]
    return None


def _steps_into(node: Node, is_weights: bool) -> list[tuple[Any, _Step]]:
    """Each way to read the node as a step, with the step's input."""
    name, args = name_of(node), list[Any](node.args)
    if is_cast(node):
        return [(args[0], _Step("cast", node))]
    if name in ("view", "reshape") and not node.kwargs and same(shape_of(args[0])[-2:], shape_of(node)[-2:]):
        sizes = args[1] if isinstance(args[1], tuple | list) else args[1:]
        return [(args[0], _Step("regroup", node, tuple(sizes[:-2])))] if len(sizes) == len(shape_of(node)) else []
    if is_weights:
        if (epilogue := LinearEpilogue.at(node)) and epilogue.stages == ("dropout",):
            return [(epilogue.x, _Step("drop", node, epilogue.dropout))]
        is_softmax = name == "softmax" and operand(node, 1, "dim") in (-1, len(shape_of(node)) - 1)
        return [(first(node), _Step("softmax", node))] if is_softmax else []
    if node.kwargs:
        return []
    if name in ("add", "mul") and len(args) == 2 and args[0] is not args[1]:
        kind, fits = ("bias", is_float) if name == "add" else ("scale", is_number)
        return [(x, _Step(kind, node, other)) for x, other in (args, args[::-1]) if fits(other)]
    if name == "div" and is_number(args[1]) and args[1] != 0:
        return [(args[0], _Step("scale", node, 1 / args[1]))]
    if name == "masked_fill" and len(args) == 3 and (fill := _fill_in(node, args[2])) is not None:
        return [(args[0], _Step("hide", node, (args[1], fill)))]
    return []


def _fill_in(scores: Node, fill: Any) -> float | None:
    """The fill as the scores hold it, if our kernels take it. Torch refuses one that overflows."""
    if not is_number(fill) or not (fill == -math.inf or torch.finfo(dtype_of(scores)).min <= fill <= 0):
        return None
    return rounded(fill, dtype_of(scores))


def _operands(path: list[_Step], result: Node) -> tuple[Node, Node, Node]:
    """Query, transposed key and value."""
    operands: list[Any] = [*path[0].node.args, result.args[1]]
    is_upcast = dtype_of(path[0].node) != dtype_of(result)
    query, keys, value = (effects.before_upcast_at(each, result) if is_upcast else each for each in operands)
    return query, keys, value


def _can_fuse(path: list[_Step], result: Node) -> bool:
    matmul, kinds = path[0].node, [step.kind for step in path]
    operands = _operands(path, result)
    if dtype_of(matmul) != dtype_of(result) and any(dtype_of(each) != dtype_of(result) for each in operands):
        return False
    batches = (shape_of(matmul)[:-2], shape_of(matmul)[:-2], shape_of(first(result))[:-2])
    if not all(same(shape_of(each)[:-2], batch) for each, batch in zip(operands, batches, strict=True)):
        return False
    masks = [step.argument if step.kind == "bias" else step.argument[0] for step in path if step.kind in _MASKS]
    if any(not is_tensor(mask) or example_of(mask).device != example_of(result).device for mask in masks):
        return False
    if kinds.count("drop") > 1 or kinds.count("hide") > 1 or not effects.is_undisturbed(matmul, result):
        return False
    # A row that is wholly hidden would show what is done to it afterwards.
    if "hide" in kinds and not {"bias", "scale"}.isdisjoint(kinds[kinds.index("hide") :]):
        return False
    if not _rounds_as_kernels_do(path, dtype_of(result)):
        return False
    # The blockwise path is slower than this code.
    if not runs_own_kernel(Sdpa(*operands, masking=Masking(is_decomposed=True)), result):
        return False
    return "drop" not in kinds or effects.can_sink(path[kinds.index("drop")].node, result)


def _rounds_as_kernels_do(path: list[_Step], dtype: torch.dtype) -> bool:
    """They round no more coarsely than to the result's dtype, and masked scores just once, as the bias is added.

    Beside a bias of -1e4 or -1e9, that rounding decides the weights.
    """
    if any(dtype_of(step.node) not in (dtype, torch.promote_types(dtype, torch.float32)) for step in path):
        return False
    kinds = [step.kind for step in path]
    masked = path[min(kinds.index(kind) for kind in (*_MASKS, "softmax") if kind in kinds) : kinds.index("softmax") + 1]
    sizes = [dtype_of(step.node).itemsize for step in masked]
    sums = {dtype_of(step.node) for step in masked if step.kind in ("bias", "scale")}
    return sizes == sorted(sizes) and len(sums) <= 1


def _fuse(path: list[_Step], result: Node) -> None:
    query, keys, value = _operands(path, result)
    key = call(result, "transpose", keys, -1, -2, like=example_of(keys).mT)
    scale, mask, hidden, drop, scores = 1.0, None, None, None, path[0].node
    # The call has the shape that dropout saw, for which its window was worked out.
    last = max(index for index, step in enumerate(path) if step.kind in ("softmax", "drop"))
    for kind, node, argument in path[1 : last + 1]:
        if kind == "scale":
            scale *= argument
            mask = mask and call(result, torch.mul, mask, argument, like=mask)
        elif kind == "bias":
            if dtype_of(argument) != dtype_of(node):
                argument = call(result, "to", argument, dtype_of(node), like=example_of(argument).to(dtype_of(node)))
            mask = call(result, torch.add, mask, argument, like=node) if mask else argument
        elif kind == "hide":
            hidden = argument
        elif kind == "drop":
            drop = argument
        elif kind == "regroup" and not same(shape_of(scores), shape_of(node)):
            mask = mask and _regroup_mask(mask, query, argument, node, result)
            hidden = hidden and (_regroup_mask(hidden[0], query, argument, node, result), hidden[1])
            query, key = (_regroup(each, argument, node, result) for each in (query, key))
        scores = node
    is_regrouped = not same(shape_of(scores)[:-2], shape_of(value)[:-2])
    own_value = _regroup(value, call(result, batch_of, query), scores, result) if is_regrouped else value
    seen = hidden and call(result, "logical_not", hidden[0], like=~example_of(hidden[0]))
    masking = Masking(hidden[1] if hidden and hidden[1] != -math.inf else None, is_decomposed=True)
    mask, padding = (mask, seen) if mask else (seen, None)
    output = Sdpa(query, key, own_value, mask, padding, drop, scale=scale, masking=masking).insert(result, like=result)
    if is_regrouped:
        output = _regroup(output, call(result, batch_of, value), result, result)
    replace(result, output)
    for step in reversed(path):
        result.graph.erase_node(step.node)


def _regroup(x: Node, batch: Any, like: Node, before: Node) -> Node:
    return call(before, regrouped, x, batch, like=regrouped(example_of(x), shape_of(like)[:-2]))


def _regroup_mask(mask: Node, query: Node, batch: Any, like: Node, before: Node) -> Node:
    example = _regrouped_like_scores(example_of(mask), example_of(query), shape_of(like)[:-2])
    return call(before, _regrouped_like_scores, mask, query, batch, like=example)


# The rest runs in the graph.


def batch_of(x: Tensor) -> tuple[int, ...]:
    """The sizes before those of its matrices."""
    return x.shape[:-2]


def regrouped(x: Tensor, batch: tuple[int, ...]) -> Tensor:
    """The same matrices, with these leading sizes."""
    return x.reshape(*batch, *x.shape[-2:])


def _regrouped_like_scores(x: Tensor, query: Tensor, batch: tuple[int, ...]) -> Tensor:
    x = torch.atleast_2d(x)
    return regrouped(x.expand(*query.shape[:-2], *x.shape[-2:]), batch)
