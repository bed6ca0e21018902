"""Fuses a graph for a tracer to record. Each step becomes calls of public ops, which a saved program may name."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate
from torch.nn import functional as F

import leanops
from leanops._convert import patterns
from leanops._convert.log import Summary
from leanops._convert.patterns import escapes
from leanops._convert.patterns.decomposed_attention import find_decomposed_attention
from leanops._convert.patterns.fused_qkv import fuse_qkv
from leanops._convert.patterns.gates import join_gate_halves
from leanops._convert.patterns.head_norms import join_head_norms
from leanops._convert.patterns.ir import effects, views
from leanops._convert.patterns.ir.nodes import call, first, name_of, named, replace, rewrite
from leanops._convert.patterns.ir.opaque import OpaqueCall
from leanops._convert.patterns.ir.steps import (
    AddNorm,
    GatedActivation,
    JoinedLinear,
    LinearEpilogue,
    Lora,
    Norm,
    Rope,
    Sdpa,
    Step,
)
from leanops._convert.patterns.ir.tensors import dtype_of, is_tensor, same, shape_of
from leanops._convert.patterns.leftovers import leftovers
from leanops._convert.patterns.losses import find_losses
from leanops._convert.patterns.lowering import lower
from leanops._plans import Dropout
from leanops._torch.graphs import example_of, set_example
from leanops._torch.modes import switches_mode

_WITHOUT_PUBLIC_OP = (find_decomposed_attention, find_losses, join_head_norms, fuse_qkv, join_gate_halves)
_TRACEABLE_ARITHMETIC = ("size", "numel", "getitem", "add", "sub", "mul", "floordiv")
"""In a trace a size is a tensor, on which other calls might give a constant."""


def fallback_reason(graph: Graph) -> str | None:
    """Why a tracer would not record what the graph computes."""
    for node in graph.nodes:
        if opaque := OpaqueCall.at(node):
            return f"its {opaque.name} is an opaque call"
        if switches_mode(node):
            return "it switches autocast or gradients"
        if node.kwargs.get("global_size") is not None:
            return "its batch is sharded"
        if isinstance(value := example_of(node), torch.SymInt | torch.SymFloat | torch.SymBool):
            is_traceable = node.op == "placeholder" or name_of(node) in _TRACEABLE_ARITHMETIC
            if not (is_traceable and isinstance(value, torch.SymInt)):
                return f"it computes a number by {name_of(node) or node.name}"
    return None


def table_lengths(graph: Graph) -> set[int]:
    """The sizes of the tables, such as of positions, of which the graph takes as much as its inputs need.

    A longer input fails in the stock code too. It would not if the graph cut inputs to that length.
    """
    lengths, cuts = set[int](), set[int]()
    for node in named(graph, "getitem", "narrow", "split"):
        numbers: list[Any] = []
        map_aggregate((node.args[1:], node.kwargs), numbers.append)
        cuts |= {abs(each) for each in numbers if isinstance(each, int)}
        if is_tensor(first(node)) and any(isinstance(each, Node) for each in numbers):
            lengths |= {size for size in shape_of(first(node)) if isinstance(size, int)}
    return lengths - cuts


def fuse(graph: Graph) -> Summary:
    """Edits the graph. It is the same with gradients and without, since the program may later run either way."""
    for node in graph.nodes:
        if isinstance(value := example_of(node), Tensor):
            set_example(node, value.detach())
    patterns.match(graph, without=_WITHOUT_PUBLIC_OP)
    fused = lower(graph)
    for node in named(graph, "view", "reshape"):
        _without_sizes(node)
    effects.remove_unused(graph)
    for node in named(graph, "contiguous"):
        is_plain = len(node.args) == 1 and not node.kwargs
        if is_plain and (_is_dense(first(node)) or (_any_strides_will_do(node) and effects.is_functional(graph))):
            replace(node, first(node))
    for node, step in Step.all_in(graph):
        _call_public_op(node, step)
    escapes.remove_fences(graph)
    effects.remove_unused(graph)
    graph.lint()
    return Summary(tuple(fused), tuple(leftovers(graph)))


def _is_dense(node: Node) -> bool:
    if step := LinearEpilogue.at(node):
        return step.weight is not None
    return bool(AddNorm.at(first(node)) if name_of(node) == "getitem" else Norm.at(node))


def _any_strides_will_do(node: Node) -> bool:
    return all(
        Step.at(user) or (name_of(user) in ("contiguous", "flatten", "reshape") and _any_strides_will_do(user))
        for user in node.users
    )


def _without_sizes(reshape: Node) -> None:
    """Splitting rows into heads, and joining those, need no op that reads a size."""
    x = first(reshape)
    if not views.is_view(reshape) or not is_tensor(x):
        return
    old, new = shape_of(x), shape_of(reshape)
    if same(old, new):
        replace(reshape, x)
    elif len(new) == len(old) + 1 and same(old[:-1], new[:-2]) and all(type(size) is int for size in new[-2:]) and old:
        rewrite(reshape, torch.unflatten, x, -1, list(new[-2:]))
    elif len(old) == len(new) + 1 and same(old[:-2], new[:-1]) and new:
        rewrite(reshape, torch.flatten, x, -2)


def _call_public_op(node: Node, step: Step) -> None:
    p, key, *_ = getattr(step, "dropout", None) or Dropout()
    match step:
        case LinearEpilogue(x, None, bias, activation, _, residual):
            rewrite(node, leanops.bias_dropout_add, x, bias, residual, p, activation=activation or "none", key=key)
        case LinearEpilogue(x, weight, bias, activation, _, residual):
            rewrite(node, leanops.linear, x, weight, bias, residual, p, activation=activation or "none", key=key)
        case JoinedLinear(x, weights, biases):
            rewrite(node, _joined_linear, x, weights, biases)
        case Lora(x, down, up, scale, _, _, weight, bias, None):
            rewrite(node, leanops.lora_linear, x, weight, bias, down, up, scale, p, key=key)
        case Lora(x, down, up, scale, _, _, _, _, base):
            rewrite(node, _add_adapter, base, x, down, up, scale, p, key)
        case Norm(x, weight, bias, kind, eps, offset):
            options = {"norm": kind, "eps": eps, "weight_offset": offset, "out_dtype": dtype_of(node)}
            rewrite(node, leanops.norm, x, weight, bias, **options)
        case AddNorm(x, bias, residual, _, norm):
            options = {"norm": norm.kind, "eps": norm.eps, "out_dtype": norm.dtype, "key": key}
            rewrite(node, leanops.bias_dropout_add_norm, x, bias, residual, norm.weight, norm.bias, p, **options)
        case GatedActivation(gate, up, activation):
            rewrite(node, leanops.gated, gate, up, p, activation=activation, key=key)
        case Rope(query, keys, cos, sin, interleaved):
            rewrite(node, leanops.rotary, query, keys, cos, sin, interleaved=interleaved)
        case _:
            assert isinstance(step, Sdpa), step
            _call_attention(node, step, p, key)


def _call_attention(node: Node, step: Sdpa, p: float, key: Node | None) -> None:
    mask, fill = step.mask, step.masking.fill
    if step.padding:
        mask = call(node, torch.where, step.padding, mask, -math.inf if fill is None else fill)
    options = {"scale": step.scale, "enable_gqa": step.enable_gqa, "dropout_key": key, "prefer_flash": True}
    operands = step.query, step.key, step.value, mask
    rewrite(node, leanops.scaled_dot_product_attention, *operands, p, step.is_causal, **options)


def _joined_linear(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> Tensor:
    """`torch.jit.freeze` joins the weights once. It would not for our op, which may draw and so counts as a write."""
    parts = [
        weight.new_zeros(weight.size(0)) if bias is None else bias for weight, bias in zip(weights, biases, strict=True)
    ]
    return F.linear(x, torch.cat([*weights]), torch.cat(parts) if any(each is not None for each in biases) else None)


def _add_adapter(base: Tensor, x: Tensor, down: Tensor, up: Tensor, scale: float, p: float, key: Any) -> Tensor:
    low = leanops.linear(leanops.dropout(x, p, key=key) if p else x, down.to(x.dtype))
    return torch.add(base, leanops.linear(low, up.to(x.dtype)), alpha=scale)
