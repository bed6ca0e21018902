"""What attention does with DTensors: it follows the query's shards by batch and by head, and gathers the rest."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from leanops.distributed._registry import rule
from leanops.distributed._split import Along, Split, row_major_strides

_OP = "scaled_dot_product_attention"
_NAMES = "query", "key", "value", "attn_mask"


def _split_of(query: Tensor, key: Tensor, value: Tensor) -> Split:
    heads, length, width = range(query.dim() - 3, query.dim())
    split = Split(_OP, {"query": query}, whole=[length, width])
    parts = math.prod(split.mesh.size(mesh_dim) for mesh_dim, dim in enumerate(split.dims) if dim == heads)
    # Grouped queries must land on the rank that has their key and value.
    if all(count in (1, query.size(heads)) or count % parts == 0 for count in (key.size(heads), value.size(heads))):
        return split
    return Split(_OP, {"query": query}, whole=[heads, length, width])


def _along(operand: Tensor, query: Tensor) -> Along:
    """An operand runs along the query's dimensions, except where it broadcasts."""
    return [None if size == 1 and query.size(dim) != 1 else dim for dim, size in enumerate(operand.shape)]


def _localised(operands: Sequence[Any], mask: Sequence[Any]) -> tuple[Split, list[Tensor | None], Sequence[object]]:
    """The call's split, with this rank's operands and mask arguments."""
    query, key, value, _ = operands
    split = _split_of(query, key, value)
    local = [
        None if operand is None else split.local(name, operand, _along(operand, query))
        for name, operand in zip(_NAMES, operands, strict=True)
    ]
    dropout_key, p, index_map = mask
    return split, local, split.mask(dropout_key, p, index_map, [*query.shape[:-1], key.size(-2)])


@rule("_scaled_dot_product_attention")
def _forward(op: Any, *args: Any) -> tuple[Tensor, Tensor]:
    operands, mask, options = args[:4], args[4:7], args[7:]
    split, local, local_mask = _localised(operands, mask)
    # The statistics stay local, as backward makes the same split.
    output, statistics = op(*local, *local_mask, *options)
    query, _, value, _ = operands
    if value.size(-1) == query.size(-1):
        return split.joined(output, query), statistics
    shape = [*query.shape[:-1], value.size(-1)]
    return split.wrapped(output, split.placements(), shape, row_major_strides(shape)), statistics


@rule("_scaled_dot_product_attention_backward")
def _backward(op: Any, grad: Tensor, *args: Any) -> list[Tensor]:
    operands, statistics, mask, options, dtypes = args[:4], args[4], args[5:8], args[8:10], args[10:]
    split, local, local_mask = _localised(operands, mask)
    results = op(split.local("the gradient", grad), *local, statistics, *local_mask, *options, *dtypes)
    wanted = [operand for operand, dtype in zip(operands, dtypes, strict=True) if dtype is not None]
    return [
        split.joined(result, operand, _along(operand, operands[0]))
        for result, operand in zip(results, wanted, strict=True)
    ]
