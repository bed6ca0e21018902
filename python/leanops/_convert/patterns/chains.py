"""Joins a product, bias, activation, dropout and residual into one chain, as far as each alone reads the last."""

from typing import Any

import torch
from torch.fx import Graph, Node

from leanops._convert.patterns.ir import effects, steps
from leanops._convert.patterns.ir.nodes import (
    dtype_of,
    first,
    is_cast,
    is_contiguous,
    is_float,
    is_number,
    name_of,
    named,
    only_user,
    operand,
    replace,
    rewrite,
    runs_along,
    same,
    shape_of,
)
from leanops._torch.graphs import example_of, set_example


def drop_of(node: Node, p: Any, key: Any) -> steps.Drop | None:
    """From a call of one of our ops. None if the call has an argument that the private ops lack."""
    if not is_number(p) or node.kwargs.get("generator") is not None or node.kwargs.get("shared_dims"):
        return None
    return steps.Drop(p, key, node.kwargs.get("global_size"), node.kwargs.get("global_offset"))


def find_dropouts(graph: Graph) -> None:
    """Starts a chain at each."""
    for node in named(graph, "leanops.dropout"):
        drop = drop_of(node, operand(node, 1, "p", 0.5), node.kwargs.get("key"))
        if drop and is_float(node) and len(shape_of(node)) > 0 and operand(node, 2, "training", True) is True:
            rewrite(node, steps.chain, first(node), drop=drop)


def join_chains(graph: Graph) -> None:
    """The joined call runs where its last stage did."""
    is_functional = effects.is_functional(graph)
    for node in list(graph.nodes):
        if name_of(node) == "chain":
            _extend(first(node), node, dict(node.kwargs))
        elif name_of(node) == "add" and len(node.args) == 2 and not node.kwargs and all(map(is_float, node.args)):
            _take_sum(node, is_functional)
        elif is_cast(node):
            _take_cast(node)


def _can_extend(chain: Node, node: Node, stages: dict[str, Any]) -> bool:
    if name_of(chain) != "chain" or only_user(chain) is not node or chain in stages.values():
        return False
    last = max(steps.STAGES.index(stage) for stage in chain.kwargs if stage in steps.STAGES)
    following = min(steps.STAGES.index(stage) for stage in stages if stage in steps.STAGES)
    return last < following and effects.can_sink(chain, node)


def _extend(chain: Node, node: Node, stages: dict[str, Any]) -> bool:
    if not _can_extend(chain, node, stages):
        return False
    rewrite(node, steps.chain, first(chain), **chain.kwargs, **stages)
    node.graph.erase_node(chain)
    return True


def _take_sum(node: Node, is_functional: bool) -> None:
    operands: Any = node.args
    # The later operand is the likelier to have no other draw between it and the sum.
    orders = sorted((operands, operands[::-1]), key=lambda pair: pair[0], reverse=True)
    is_double = dtype_of(node) == torch.float64
    if any((dtype_of(each) == torch.float64) != is_double for each in operands):
        return
    for x, bias in orders:
        if len(shape_of(x)) > 1 and runs_along(bias, x):
            if not _extend(x, node, {"bias": bias}) and _feeds_a_chain(node) and is_contiguous(x):
                rewrite(node, steps.chain, x, bias=bias)
            return
    left, right = map(example_of, operands)
    if left.dim() == 0 or not same(left.shape, right.shape) or left.device != right.device:
        return
    # Our result is contiguous, and `+` may give another layout.
    if not (is_functional or is_contiguous(node)):
        return
    for x, residual in orders:
        gives_rows = name_of(x) == "chain" and ("weight" in x.kwargs or is_contiguous(first(x)))
        if gives_rows and _extend(x, node, {"residual": residual}):
            return
    x, residual = sorted(orders[0], key=lambda each: dtype_of(each).itemsize)
    if is_contiguous(x) and any(name_of(user) == "normalise" for user in node.users):
        rewrite(node, steps.chain, x, residual=residual)


def _feeds_a_chain(node: Node) -> bool:
    user = only_user(node)
    return user is not None and name_of(user) == "chain" and "weight" not in user.kwargs


def _take_cast(cast: Node) -> None:
    """`lowering` casts the chain's result if the op's dtype is not the stock one."""
    chain = first(cast)
    if name_of(chain) != "chain" or only_user(chain) is not cast or "residual" in chain.kwargs:
        return
    if max(dtype_of(chain).itemsize, dtype_of(cast).itemsize) <= 4 and effects.is_undisturbed(chain, cast):
        set_example(chain, example_of(cast))
        replace(cast, chain)
