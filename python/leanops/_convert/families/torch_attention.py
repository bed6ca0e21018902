"""`torch.nn.MultiheadAttention`. TorchScript compiles it."""

import inspect
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from leanops._convert import plain, projections
from leanops._convert.fused import FusedAttention
from leanops._convert.rules import Rule


def stock_forward(cls: type[nn.Module]) -> Any:
    """`cls.forward` as a method named `_stock_forward`, since TorchScript has no `super()`."""
    forward: Any = cls.forward
    method = FunctionType(forward.__code__, forward.__globals__, "_stock_forward", forward.__defaults__)
    method.__annotations__ = forward.__annotations__
    return method


class MultiheadAttention(FusedAttention, nn.MultiheadAttention):
    _fuses = "attention, in training with need_weights=False"
    _stock_forward = stock_forward(nn.MultiheadAttention)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if need_weights or not self.training or query.is_nested:
            outputs: tuple[Tensor, Tensor | None] = self._stock_forward(
                query, key, value, key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
            )
            return outputs
        context = self._context(query, key, value, attn_mask, key_padding_mask, is_causal)
        return F.linear(context, self.out_proj.weight, self.out_proj.bias), None

    def _rate(self) -> float:
        return float(self.dropout)

    def _unbiased(self, x: Tensor, memory: Tensor, mask: Tensor | None, padding: Tensor | None, causal: bool) -> Tensor:
        """The output without `out_proj.bias`."""
        return F.linear(self._context(x, memory, memory, mask, padding, causal), self.out_proj.weight)

    def _context(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, padding: Tensor | None, causal: bool
    ) -> Tensor:
        """The input of `out_proj`, laid out as `query` is."""
        q, k, v = [self._heads(x) for x in self._project(query, key, value)]
        if k.size(0) != q.size(0) or k.shape != v.shape:
            raise ValueError(f"leanops.convert: query is {query.shape}, but key is {key.shape} and value {value.shape}")
        if causal and mask is None:
            raise ValueError("leanops.convert: is_causal is a hint about attn_mask, but got no attn_mask")
        causal = causal and padding is None
        context = self._attend(q, k, v, None if causal else _joined(mask, padding, q, k.size(2)), causal, None)
        if query.dim() == 2:
            return context[0].flatten(1)
        return (context if self.batch_first else context.transpose(0, 1)).flatten(2)

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        weight, bias = self.in_proj_weight, self.in_proj_bias
        if query is key and key is value:
            return list(_linear(query, weight, bias).chunk(3, dim=-1))
        weights = weight.chunk(3)
        return [
            _linear(x, weights[index], None if bias is None else bias.chunk(3)[index])
            for index, x in enumerate([query, key, value])
        ]

    def _heads(self, x: Tensor) -> Tensor:
        if x.dim() == 2:
            x = x.unsqueeze(0)
        elif not self.batch_first:
            x = x.transpose(0, 1)
        return torch.unflatten(x, -1, [self.num_heads, self.head_dim]).transpose(1, 2)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only the body of this very test)
        if type(weight) in plain.ORDINARY_TENSORS:
            return projections.project(x, [weight], [bias])[0].view(*x.shape[:-1], weight.size(0))
    return F.linear(x, weight, bias)


def _joined(mask: Tensor | None, padding: Tensor | None, query: Tensor, keys: int) -> Tensor | None:
    """The two masks as one that is added to scores of shape `[batch, heads, queries, keys]`."""
    batch, heads, queries = query.size(0), query.size(1), query.size(2)
    if mask is not None:
        expected = [queries, keys] if mask.dim() == 2 else [batch * heads, queries, keys]
        mask = _additive("attn_mask", mask, expected, query)
        if mask.dim() == 3:
            mask = mask.unflatten(0, [batch, heads])
    if padding is None:
        return mask
    padding = _additive("key_padding_mask", torch.atleast_2d(padding), [batch, keys], query)[:, None, None, :]
    return padding if mask is None else mask + padding


def _additive(name: str, mask: Tensor, shape: list[int], query: Tensor) -> Tensor:
    if not torch.jit.is_tracing() and list(mask.shape) != shape:
        raise ValueError(f"leanops.convert: {name} must have shape {shape}, but got {list(mask.shape)}")
    if mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=query.dtype).masked_fill(mask, float("-inf"))
    if not mask.is_floating_point():
        raise TypeError(f"leanops.convert: {name} must be bool or floating, but got {mask.dtype}")
    return mask.to(query.dtype)


def _rule(attention: nn.MultiheadAttention) -> type[nn.Module] | str:
    if attention.in_proj_weight is None or attention.bias_k is not None or attention.add_zero_attn:
        return "it uses kdim, vdim, add_bias_kv or add_zero_attn"
    return if_torchs_own(MultiheadAttention)(attention)


def if_torchs_own(fused: type[nn.Module]) -> Rule:
    """A rule that gives `fused` if the stock class is unpatched and takes the same arguments.

    Torch documents what its layers compute and keeps to that, so they need no fingerprint.
    """

    def rule(_: nn.Module) -> type[nn.Module] | str:
        cls: Any = fused.__bases__[-1]
        methods = [method for name, method in vars(cls).items() if name == "forward" or name.endswith("_block")]
        patched = any(getattr(method, "__globals__", {}).get("__name__") != cls.__module__ for method in methods)
        if patched or list(inspect.signature(cls.forward).parameters) != list(
            inspect.signature(fused.forward).parameters
        ):
            return f"the code of {cls.__name__} is not a version that leanops recognises"
        return fused

    return rule


RULES = {nn.MultiheadAttention: _rule}
