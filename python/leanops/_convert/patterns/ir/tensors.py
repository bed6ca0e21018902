"""What is known of the tensor that a node gives in the stock code: its dtype, sizes, strides and gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from leanops._convert.patterns.ir.nodes import first, name_of
from leanops._torch.graphs import example_of, is_always, probed_sizes_of

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_CASTS = {"to", "type", "type_as", "float", "half", "bfloat16", "double"}


def is_tensor(node: object) -> bool:
    """Whether it is a node that gives one tensor."""
    return isinstance(node, Node) and isinstance(example_of(node), Tensor)


def is_float(node: object) -> bool:
    """Whether it gives a tensor that our kernels take."""
    if not isinstance(node, Node) or not isinstance(value := example_of(node), Tensor):
        return False
    return value.dtype in _FLOATS and value.layout == torch.strided and (value.is_cpu or value.is_cuda)


def is_complex(node: object) -> bool:
    """Whether it gives one tensor, of complex numbers."""
    return isinstance(node, Node) and is_tensor(node) and dtype_of(node).is_complex


def dtype_of(node: Node) -> torch.dtype:
    """The dtype of the node's tensor in the stock code."""
    dtype: torch.dtype = example_of(node).dtype
    return dtype


def requires_grad(node: object) -> bool:
    """Whether it gives a tensor that requires a gradient in the stock code."""
    return isinstance(node, Node) and is_tensor(node) and bool(example_of(node).requires_grad)


def shape_of(node: Node) -> Any:
    """The sizes of the node's tensor. They may be symbols, so compare them with `same`."""
    return example_of(node).shape


def same(sizes: Sequence[Any], others: Sequence[Any]) -> bool:
    """Whether the sizes are equal in every call of the graph."""
    return len(sizes) == len(others) and all(is_always(a == b) for a, b in zip(sizes, others, strict=True))


def give_same_size(node: Node, other: Node) -> bool:
    """Whether the two give one size in every call of the graph, and of a trace of it."""
    is_same = same([example_of(node)], [example_of(other)])
    return is_same and probed_sizes_of(node) == probed_sizes_of(other)


def is_contiguous(node: Node, order: Sequence[int] | None = None) -> bool:
    """Whether stock's tensor is contiguous in every call of the graph, with its dimensions in this order."""
    value, step = example_of(node).permute(order) if order else example_of(node), 1
    for size, stride in zip(reversed(value.shape), reversed(value.stride()), strict=True):
        if not (same([size], [1]) or same([stride], [step])):
            return False
        step *= size
    return True


def runs_along(vector: object, x: Node) -> bool:
    """Whether it has one entry for each index of x's last dimension."""
    if not isinstance(vector, Node) or not is_float(vector) or example_of(vector).device != example_of(x).device:
        return False
    return same(shape_of(vector), shape_of(x)[-1:]) and len(shape_of(x)) > 0


def is_cast(node: object) -> bool:
    """Whether it changes a floating dtype, and nothing else."""
    if not isinstance(node, Node) or name_of(node) not in _CASTS or not (is_float(node) and is_float(first(node))):
        return False
    is_only_dtype = node.kwargs.keys() <= {"dtype", "device", "non_blocking"} and len(node.args) <= 3
    is_only_dtype = is_only_dtype and not any(isinstance(each, bool) for each in node.args)
    return is_only_dtype and example_of(node).device == example_of(first(node)).device


def holds(dtype: torch.dtype, other: torch.dtype) -> bool:
    """Whether a cast to this floating dtype from the other rounds nothing."""
    return torch.promote_types(dtype, other) == dtype


def before_upcast(node: Node) -> Node:
    """The tensor that it is an exact float32 copy of, or else itself."""
    is_exact = is_cast(node) and dtype_of(node) == torch.float32 and dtype_of(first(node)).itemsize == 2
    source: Node = first(node) if is_exact else node
    return source
