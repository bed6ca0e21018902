"""LoRA: `base + scale * up(down(dropout(x)))`."""

import math
from dataclasses import replace as updated
from typing import Any

import torch
from torch.fx import Graph, Node

from leanops._convert.patterns.ir import effects
from leanops._convert.patterns.ir.nodes import call, first, is_number, is_rate, name_of, named, only_user, replace
from leanops._convert.patterns.ir.opaque import OpaqueCall
from leanops._convert.patterns.ir.steps import LinearEpilogue, Lora
from leanops._convert.patterns.ir.tensors import before_upcast, dtype_of, holds, is_cast, is_float, same, shape_of
from leanops._torch.graphs import example_of


def find_lora(graph: Graph) -> None:
    """The base layer's GEMM joins the call if it reads the same x."""
    for node in named(graph, "add"):
        operands: Any = node.args
        is_sum = len(operands) == 2 and not node.kwargs and all(map(is_float, operands))
        if is_sum and same(*map(shape_of, operands)) and (_take(node, *operands) or _take(node, *operands[::-1])):
            effects.remove_unused(graph)


def _private(node: Node, *stages: str) -> LinearEpilogue | None:
    """The node's step, if it has just these stages and one reader."""
    step = LinearEpilogue.at(node)
    return step if step and step.stages == stages and only_user(node) else None


def _is_scaling(node: Node) -> bool:
    is_product = name_of(node) == "mul" and len(node.args) == 2 and not node.kwargs
    return is_product and any(map(is_rate, node.args)) and any(map(is_float, node.args))


def _take(result: Node, base: Node, branch: Any) -> bool:
    factors, casts = list[Any](), []
    while only_user(branch) and (is_cast(branch) or _is_scaling(branch)):
        casts += [branch] if is_cast(branch) else []
        factors += [] if is_cast(branch) else filter(is_rate, branch.args)
        branch = next(filter(is_float, branch.args))
    if len(factors) > 1 and not all(map(is_number, factors)):
        return False
    scale = float(math.prod(factors)) if all(map(is_number, factors)) else factors[0]
    up = _private(branch, "weight")
    down = _private(up.x, "weight") if up else None
    if not (up and up.weight and down and down.weight):
        return False
    x, dropout, low, start = down.x, None, up.x, up.x
    if dropped := _private(x, "dropout"):
        x, dropout, start = dropped.x, dropped.dropout, x
    if not effects.is_undisturbed(x, result) or not effects.can_sink(start, result):
        return False
    x, base = before_upcast(x), _before_idle_copy(effects.before_upcast_at(base, result))
    dtype = dtype_of(base)
    is_low_rank = isinstance(rank := shape_of(low)[-1], int) and rank <= min(shape_of(x)[-1], shape_of(base)[-1])
    if not is_low_rank or (dtype == torch.float64) != (dtype_of(result) == torch.float64):
        return False
    # Ours rounds to the base's dtype, and to no other.
    rounded_to = {dtype_of(each) for each in casts if not holds(dtype_of(each), dtype_of(first(each)))}
    is_downcast = all(is_cast(user) and dtype_of(user) == dtype for user in result.users)
    if rounded_to - {dtype} or not (dtype == dtype_of(result) or is_downcast):
        return False
    # Nothing scales the gradients of a wider adapter, and they would vanish in float16.
    if dtype == torch.float16 and dtype_of(low) != dtype:
        return False
    lora = Lora(x, down.weight, up.weight, scale, dropout, dtype)
    gemm = _private(base, "weight") or _private(base, "weight", "bias")
    if gemm and gemm.x is x and effects.can_sink(base, result):
        lora = updated(lora, weight=gemm.weight, bias=gemm.bias)
    elif dtype_of(x) == dtype or dtype_of(low) == dtype:
        # Under autocast a quantised base may stay in float32. Adapters of one input then share its 16-bit copy.
        lora = updated(lora, base=base, dtype=min(dtype, dtype_of(low), key=lambda each: each.itemsize))
    else:
        return False
    new = lora.insert(result, like=example_of(result).to(dtype))
    replace(result, new if dtype == dtype_of(result) else call(result, "to", new, dtype_of(result), like=result))
    if dropout:
        for node in _back_to(start):
            node.graph.erase_node(node)
    return True


def _before_idle_copy(base: Node) -> Node:
    """PEFT copies a quantised layer's result, which nothing else can see."""
    is_copy = name_of(base) == "clone" and len(base.args) == 1 and not base.kwargs and only_user(base)
    source: Node = first(base) if is_copy and OpaqueCall.at(first(base)) and only_user(first(base)) else base
    return source


def _back_to(start: Node) -> list[Node]:
    """The dropout and what followed it, last first. Nothing reads them now, but a draw is never removed unasked."""
    user = only_user(start)
    return [*(_back_to(user) if user else []), start]
