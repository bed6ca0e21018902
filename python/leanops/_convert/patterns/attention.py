"""Attention by `scaled_dot_product_attention`, torch's or ours."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from leanops._convert.patterns.epilogues import dropout_of
from leanops._convert.patterns.ir import effects
from leanops._convert.patterns.ir.nodes import call, first, is_number, name_of, named, operand
from leanops._convert.patterns.ir.steps import Sdpa
from leanops._convert.patterns.ir.tensors import dtype_of, is_float, is_tensor, requires_grad, same, shape_of
from leanops._ops.scaled_dot_product_attention import attention_kernel
from leanops._plans import Masking
from leanops._torch.graphs import example_of

_ABSORBING = -1e30
"""Any score plus this or less is that number again, in float32."""


def kernel_for(sdpa: Sdpa, result: Node) -> str:
    """What will run the step: "torch", or our "cpu", "flash", "blockwise" or "math" kernel."""
    like = example_of(result)
    # No kernel that is particular about a width can count on a symbol.
    width, value_width = (size if isinstance(size := shape_of(x)[-1], int) else 1 for x in (sdpa.query, sdpa.value))
    p = sdpa.dropout.p if sdpa.dropout else 0.0
    p = p if is_number(p) else 0.5  # A symbol lies between 0 and 1, and any such rate gets the same kernel.
    return attention_kernel(like.device, like.dtype, width, value_width, p, sdpa.masking.is_decomposed)


def runs_own_kernel(sdpa: Sdpa, result: Node) -> bool:
    """Whether one of our fast kernels runs the step. They read strided and shared heads as they lie."""
    return kernel_for(sdpa, result) in ("cpu", "flash")


def runs_in_a_plan(sdpa: Sdpa, result: Node) -> bool:
    """Whether a plan's node can hold the step. It holds torch's fused kernel for the CPU too, which is as tolerant."""
    is_torchs_fused = example_of(result).is_cpu and len(shape_of(result)) == 4 and not requires_grad(sdpa.mask)
    return is_torchs_fused or runs_own_kernel(sdpa, result)


def find_attention(graph: Graph) -> None:
    """Without dropout, torch's own call stays unless a plan can hold it."""
    for node in named(graph, "scaled_dot_product_attention", "leanops.scaled_dot_product_attention"):
        query, key, value = (operand(node, index, name) for index, name in enumerate(("query", "key", "value")))
        p, scale = operand(node, 4, "dropout_p", 0.0), operand(node, 6, "scale")
        dropout = dropout_of(node, p, node.kwargs.get("dropout_key"))
        if dropout is None or not all(map(is_float, (query, key, value))) or not (scale is None or is_number(scale)):
            continue
        mask, is_causal = operand(node, 3, "attn_mask"), operand(node, 5, "is_causal", False)
        enable_gqa = operand(node, 7, "enable_gqa", False)
        sdpa = Sdpa(query, key, value, mask, None, dropout if p else None, is_causal, scale, enable_gqa)
        if name_of(node).startswith("leanops.") or (p == 0 and runs_in_a_plan(sdpa, node)):
            sdpa.replace(node)


def spare_copies(graph: Graph) -> None:
    """Our kernels need no repeated keys, and the flash kernels no bias for each sample. Stock code makes both."""
    for node, sdpa in Sdpa.all_in(graph):
        if kernel_for(sdpa, node) == "flash" and effects.is_functional(graph):
            _part_bias_from_padding(node, sdpa)
    for node, sdpa in Sdpa.all_in(graph):
        query, key, value = sdpa.query, sdpa.key, sdpa.value
        if not runs_in_a_plan(sdpa, node):
            continue
        keys, values = _before_repeating(key), _before_repeating(value)
        if not (keys and values and same(shape_of(keys)[:2], shape_of(values)[:2]) and _has_same_heads(query, key)):
            continue
        if effects.is_undisturbed(min(keys, values), node):
            sdpa.update(node, key=keys, value=values, enable_gqa=True)


def _has_same_heads(query: Node, key: Node) -> bool:
    return len(shape_of(query)) == 4 and same(shape_of(query)[:2], shape_of(key)[:2])


def spare_casts(graph: Graph) -> None:
    """Skips the upcasts of query, key and value that autocast would only undo."""
    for node, sdpa in Sdpa.all_in(graph):
        operands = sdpa.query, sdpa.key, sdpa.value
        sources = (effects.before_upcast_at(x, node) for x in operands)
        query, key, value = (
            new if dtype_of(new) == dtype_of(node) else x for x, new in zip(operands, sources, strict=True)
        )
        sdpa.update(node, query=query, key=key, value=value)


def _part_bias_from_padding(node: Node, sdpa: Sdpa) -> None:
    mask: Any = sdpa.mask
    padding: Any = sdpa.padding
    masking = sdpa.masking
    if not is_float(mask):
        return
    if name_of(mask) == "where" and mask.op == "call_function" and len(mask.args) == 3 and not masking.is_decomposed:
        seen, bias, fill = mask.args
        if is_tensor(seen) and is_float(bias) and dtype_of(bias) == dtype_of(mask) and is_number(fill):
            fill = rounded(fill, dtype_of(mask))
            # Autocast rounds the mask to the result's dtype, so the fill must mean the same in both.
            is_exact = fill <= _ABSORBING and rounded(fill, dtype_of(node)) == fill
            if is_exact and example_of(seen).device == example_of(bias).device:
                mask, padding, masking = bias, seen, Masking(None if fill == -math.inf else fill)
    if not same(example_of(mask).stride()[-1:], [1]):
        dtype = dtype_of(mask if masking.is_decomposed else node)
        mask = call(node, _with_dense_rows, mask, dtype, like=example_of(mask).clone())
    sdpa.update(node, mask=mask, padding=padding, masking=masking)


def _with_dense_rows(bias: Tensor, autocast_dtype: torch.dtype) -> Tensor:
    dtype = autocast_dtype if torch.is_autocast_enabled(bias.device.type) else bias.dtype
    return bias.to(dtype, copy=True, memory_format=torch.contiguous_format)


def rounded(number: float, dtype: torch.dtype) -> float:
    """The number as a tensor of this dtype holds it."""
    return torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).item()


def _before_repeating(heads: Node) -> Node | None:
    """`x[:, :, None].expand(batch, groups, repeats, length, width).reshape(batch, heads, length, width)` gives x.

    So does `x.repeat_interleave(repeats, 1)`.
    """
    if name_of(heads) == "repeat_interleave" and len(shape_of(heads)) == 4 and operand(heads, 2, "dim") in (1, -3):
        repeated: Node = first(heads)
        return repeated if isinstance(operand(heads, 1, "repeats"), int) else None
    if name_of(heads) != "reshape" or name_of(expanded := first(heads)) != "expand":
        return None
    spread, whole = first(expanded), slice(None)
    if name_of(spread) == "getitem" and isinstance(spread.args[1], tuple):
        has_axis = spread.args[1][:3] == (whole, whole, None) and all(each == whole for each in spread.args[1][3:])
    else:
        has_axis = name_of(spread) == "unsqueeze" and operand(spread, 1, "dim") == 2
    if not has_axis or len(shape_of(x := first(spread))) != 4 or len(shape_of(expanded)) != 5:
        return None
    batch, groups, length, width = shape_of(x)
    repeats = shape_of(expanded)[2]
    is_same = same(shape_of(expanded), [batch, groups, repeats, length, width])
    source: Node = x
    return source if is_same and same(shape_of(heads), [batch, groups * repeats, length, width]) else None
