"""Where one GEMM holds query, key and value, attention reads it as it is, and applies any RoPE itself."""

import math
from typing import Any

from torch.fx import Graph, Node

from leanops._convert.patterns.attention import runs_in_a_plan
from leanops._convert.patterns.ir import effects, views
from leanops._convert.patterns.ir.nodes import call, first, name_of, replace
from leanops._convert.patterns.ir.steps import FusedQkvSdpa, Rope, Sdpa
from leanops._convert.patterns.ir.tensors import dtype_of, requires_grad, same, shape_of
from leanops._convert.patterns.joined_gemms import is_projection
from leanops._plans import HeadNorms
from leanops._torch.graphs import example_of


def fuse_qkv(graph: Graph) -> None:
    """Spares the views' autograd nodes, and backward's joining of three gradients."""
    for node, sdpa in Sdpa.all_in(graph):
        operands = [sdpa.query, sdpa.key, sdpa.value]
        if not runs_in_a_plan(sdpa, node):
            continue
        origins = [views.origin_of(each) for each in operands]
        factor = origins[0].factor * origins[1].factor
        rope_fields: tuple[Any, ...] = ()
        rotation = _rotation_of(operands, origins)
        if rope := Rope.at(rotation):
            sides: list[Any] = [origin.source.args[1] for origin in origins[:2]]
            operands[:2] = [(rope.query, rope.key)[side] for side in sides]
            origins[:2] = map(views.origin_of, operands[:2])
            factor *= origins[0].factor * origins[1].factor
            rope_fields = (rope.cos, rope.sin, rope.interleaved)
            if norms := rope.norms:
                if origins[0].factor != 1 or origins[1].factor != 1:  # No factor passes through a norm.
                    continue
                rope_fields += (HeadNorms(norms[:2][sides[0]], norms[:2][sides[1]], norms.eps, norms.weight_offset),)
        qkv = origins[0].source
        if not (is_projection(qkv) and _holds_heads(qkv, operands, origins)):
            continue
        if dtype_of(qkv) != dtype_of(node) or not same(shape_of(node), shape_of(operands[0])):
            continue
        # A step between the two may run without gradients.
        if effects.is_undisturbed(qkv, node) and (rotation is None or _only_reaches(qkv, node, rotation)):
            _fuse(node, sdpa, qkv, shape_of(operands[1])[1], factor, rope_fields)
            effects.remove_unused(graph)


def _rotation_of(operands: list[Node], origins: list[views.Origin]) -> Node | None:
    """The step whose two results are query and key, in either order, each with its values in their places."""
    sources = [origin.source for origin in origins[:2]]
    if any(name_of(source) != "getitem" for source in sources) or sources[0] is sources[1]:
        return None
    rotation: Node = first(sources[0])
    if not Rope.at(rotation) or first(sources[1]) is not rotation:
        return None
    are_unmoved = all(
        same(shape_of(operand), shape_of(origin.source))
        and views.placement(origin.source, origin.views) == views.placement(origin.source, [])
        for operand, origin in zip(operands[:2], origins[:2], strict=True)
    )
    return rotation if are_unmoved else None


def _holds_heads(qkv: Node, operands: list[Node], origins: list[views.Origin]) -> bool:
    if len(shape_of(qkv)) != 3 or any(len(shape_of(each)) != 4 for each in operands) or origins[2].factor != 1:
        return False
    (batch, length, pitch), width = shape_of(qkv), shape_of(operands[0])[-1]
    heads, key_heads = (shape_of(each)[1] for each in operands[:2])
    if not all(isinstance(size, int) and size > 0 for size in (pitch, heads, key_heads, width)):
        return False
    if pitch != (heads + 2 * key_heads) * width or heads % key_heads:
        return False
    parts = (heads, 0), (key_heads, heads), (key_heads, heads + key_heads)
    return all(
        origin.source is qkv
        and same(shape_of(operand), shape := (batch, count, length, width))
        and views.placement(qkv, origin.views)
        == (views.significant(shape, (length * pitch, width, pitch, 1)), start * width)
        for operand, origin, (count, start) in zip(operands, origins, parts, strict=True)
    )


def _only_reaches(node: Node, attention: Node, rotation: Node) -> bool:
    """Whether nothing else, such as a key-value cache, reads the values that the rotation will write over."""
    for user in node.users:
        if user is attention and node not in attention.args[3:]:
            continue
        is_rotated = (user is rotation and node not in rotation.args[2:]) or node is rotation
        is_passed_on = is_rotated or views.origin_of(user).source is not user
        if name_of(user) != "size" and not (is_passed_on and _only_reaches(user, attention, rotation)):
            return False
    return True


def _fuse(node: Node, sdpa: Sdpa, qkv: Node, key_heads: int, factor: float, rope_fields: tuple[Any, ...]) -> None:
    _, heads, _, width = shape_of(node)
    scale = sdpa.scale if factor == 1 else factor * (1 / math.sqrt(width) if sdpa.scale is None else sdpa.scale)
    step = FusedQkvSdpa(
        qkv, heads, key_heads, sdpa.mask, sdpa.padding, sdpa.dropout, sdpa.is_causal, scale, sdpa.masking, *rope_fields
    )
    like = example_of(node).new_empty((*shape_of(qkv)[:2], heads * width)).requires_grad_(requires_grad(node))
    rows = step.insert(node, like=like)
    by_row = call(node, "unflatten", rows, -1, (heads, width), like=like.unflatten(-1, (heads, width)))
    by_head = call(node, "transpose", by_row, 1, 2, like=node)
    replace(node, by_head)
    if joined := views.last_same_as(rows, [by_row, by_head]):
        replace(joined, rows)
