"""Runs a converted `torch.nn.Transformer` layer as one call to the code that the C++ layers run.

The op is private, so scripts and graphs must not hold it. `ops/transformer_layer/op.cpp` gives the order of its lists.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from leanops._convert.dropout.functions import is_attention_replaced
from leanops._convert.layers import plain
from leanops._ops.front import ops
from leanops._torch.modules import children_of

_REAL_TENSORS = (Tensor, nn.Parameter)


class Attending(NamedTuple):
    """The name of one of a layer's attention modules, and the masks for it."""

    name: str
    mask: Tensor | None
    padding: Tensor | None
    is_causal: bool


def run(layer: Any, x: Tensor, memory: Tensor | None, attending: Sequence[Attending], activation: str) -> Tensor | None:
    """The output of a layer whose parts are all plain, or None if something must see its ops one by one."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or is_attention_replaced():
        return None
    parts: Any = children_of(layer)
    call, batch_first = _Call(), parts["self_attn"].batch_first
    for position, (name, mask, padding, is_causal) in enumerate(attending, 1):
        attention = parts[name]
        own: Any = children_of(attention)
        if not plain.is_unhooked(own["sdpa"]) or attention.batch_first != batch_first:
            return None
        rate = attention._rate() if attention.training else 0.0
        call.add_product(attention.in_proj_weight, attention.in_proj_bias, own["sdpa"], rate)
        call.add_ending(own["out_proj"], parts[f"dropout{position}"], parts[f"norm{position}"])
        call.masks += mask, padding
        call.heads.append(attention.num_heads)
        call.is_causal.append(bool(is_causal))
    first, inner, last = parts["linear1"], parts["dropout"], len(attending) + 1
    call.add_product(first.weight, first.bias, inner, inner.p)
    call.add_ending(parts["linear2"], parts[f"dropout{last}"], parts[f"norm{last}"])
    if any(each is not None and type(each) not in _REAL_TENSORS for each in (x, memory, *call.parameters, *call.masks)):
        return None
    output: Tensor = ops._transformer_layer.default(
        x,
        memory,
        call.parameters,
        call.eps,
        call.rates,
        call.draws,
        call.masks,
        call.heads,
        call.is_causal,
        activation,
        batch_first,
        layer.norm_first,
    )
    return output


class _Call:
    """The op's lists."""

    def __init__(self) -> None:
        self.parameters: list[Tensor | None] = []
        self.eps: list[float] = []
        self.rates: list[float] = []
        self.draws: list[int] = []
        self.masks: list[Tensor | None] = []
        self.heads: list[int] = []
        self.is_causal: list[bool] = []

    def add_product(self, weight: Tensor, bias: Tensor | None, dropout: Any, p: float) -> None:
        self.parameters += weight, bias
        self.rates.append(p if dropout.training else 0.0)
        self.draws += dropout.portable, dropout._shard_index, dropout._shard_count, dropout._shard_dim

    def add_ending(self, linear: Any, dropout: Any, norm: Any) -> None:
        self.add_product(linear.weight, linear.bias, dropout, dropout.p)
        self.parameters += norm.weight, norm.bias
        self.eps.append(norm.eps)
