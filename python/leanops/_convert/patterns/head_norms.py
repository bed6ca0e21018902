"""An RMS norm of each head of query and key, just before RoPE, becomes part of that step."""

from typing import Any

import torch
from torch.fx import Graph, Node

from leanops._convert.patterns.ir import effects, views
from leanops._convert.patterns.ir.nodes import first, name_of, only_user, replace
from leanops._convert.patterns.ir.steps import Norm, Rope, Sdpa
from leanops._convert.patterns.ir.tensors import dtype_of, requires_grad, same, shape_of
from leanops._ops.front import ops
from leanops._plans import HeadNorms
from leanops._torch.graphs import example_of, set_example


def join_head_norms(graph: Graph) -> None:
    """Moves the norms into the `Rope` step that alone reads them."""
    for rotation, rope in Rope.all_in(graph):
        first_norm, second_norm = (_norm_before(heads, rotation) for heads in (rope.query, rope.key))
        of_query, of_key = Norm.at(first_norm), Norm.at(second_norm)
        if not (first_norm and second_norm and of_query and of_key and of_query.weight and of_key.weight):
            continue
        dtype, width = dtype_of(of_query.x), shape_of(rope.query)[-1]
        if (of_query.eps, of_query.weight_offset, dtype) != (of_key.eps, of_key.weight_offset, dtype_of(of_key.x)):
            continue
        if rope.query is rope.key or requires_grad(rope.cos) or requires_grad(rope.sin):
            continue
        if not ops._normed_rotary_supports(int(width)) or not same(shape_of(rope.cos)[-1:], [width]):
            continue
        if {dtype_of(first_norm), dtype_of(second_norm)} == {dtype} or _is_downcast_by_attention(rotation, dtype):
            rope.update(rotation, norms=HeadNorms(of_query.weight, of_key.weight, of_query.eps, of_query.weight_offset))
            for norm in (first_norm, second_norm):
                _bypass(norm, rotation)


def _bypass(norm: Node, rotation: Node) -> None:
    """Takes the norm out, so that the transposes after it are views of its input."""
    node = only_user(norm)
    replace(norm, first(norm))
    while node and node is not rotation:
        set_example(node, example_of(first(node)).transpose(*node.args[1:]))
        node = only_user(node)


def _norm_before(heads: Node, rotation: Node) -> Node | None:
    """The RMS norm whose result only RoPE reads, with its channels still last."""
    node, reader = heads, rotation
    while only_user(node) is reader and _keeps_channels(node):
        node, reader = first(node), node
    if not (norm := Norm.at(node)) or only_user(node) is not reader or heads in rotation.args[2:]:
        return None
    if norm.kind != "rms" or norm.bias is not None:
        return None
    return node if effects.is_undisturbed(node, rotation) else None


def _keeps_channels(node: Node) -> bool:
    dims: Any = node.args[1:]
    is_swap = name_of(node) == "transpose" and len(dims) == 2 and all(isinstance(dim, int) for dim in dims)
    return is_swap and all(dim not in (-1, len(shape_of(node)) - 1) for dim in dims)


def _is_downcast_by_attention(node: Node, dtype: torch.dtype) -> bool:
    """Under autocast a float32 weight upcasts the heads, and attention takes them back to this dtype."""
    for user in node.users:
        if Sdpa.at(user) or name_of(user) == "scaled_dot_product_attention":
            if (
                dtype_of(user) != dtype
                or node not in user.args[:2]
                or node in user.args[2:]
                or node in user.kwargs.values()
            ):
                return False
        elif name_of(user) != "size":
            is_passed_on = Rope.at(node) or views.is_view(user) or name_of(user) == "expand"
            if not (is_passed_on and _is_downcast_by_attention(user, dtype)):
                return False
    return True
