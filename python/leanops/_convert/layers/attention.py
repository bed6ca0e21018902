"""`torch.nn.MultiheadAttention`. TorchScript compiles it."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from leanops._convert.dropout import multi_head
from leanops._convert.dropout.entrance import disguised
from leanops._convert.layers.fused import FusedAttention
from leanops._convert.rules import Rule
from leanops._patches import originals


def stock_forward(cls: type[nn.Module]) -> Any:
    """`cls.forward`, as it is at the time, as a method named `_stock_forward`, since TorchScript has no `super()`."""

    def _stock_forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return cls.forward(self, *args, **kwargs)

    method = disguised(_stock_forward, inspect.unwrap(cls.forward))
    method.__name__ = _stock_forward.__name__
    return method


class _Attention(FusedAttention):
    _fuses = "attention, in training"
    _replaced = originals(F, "multi_head_attention_forward", "scaled_dot_product_attention", "linear", "dropout")
    _stock_forward = stock_forward(nn.MultiheadAttention)

    def _rate(self) -> float:
        return float(self.dropout)

    def _any_form(
        self,
        inputs: list[Tensor],
        padding: Tensor | None,
        need_weights: bool,
        mask: Tensor | None,
        average: bool,
        causal: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """`forward`, by the stock code unless it drops."""
        query, key, value = inputs
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only the body of this very test)
            if self._is_patched():
                arguments = (query, key, value, padding, need_weights, mask, average, causal)
                patched: tuple[Tensor, Tensor | None] = self._call_stock(self._stock_forward, *arguments)
                return patched
        if not self.training or self._rate() == 0 or query.is_nested or not multi_head.is_on_our_device(query):
            outputs: tuple[Tensor, Tensor | None] = self._stock_forward(
                query, key, value, padding, need_weights, mask, average, causal
            )
            return outputs
        if self.sdpa.p != self._rate():
            self.sdpa.p = self._rate()
        separate: list[Tensor | None] = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        context, weights = multi_head.multi_head_attention(
            inputs,
            self.in_proj_weight,
            separate,
            self.in_proj_bias,
            (self.bias_k, self.bias_v, bool(self.add_zero_attn)),
            self.num_heads,
            bool(self.batch_first),
            (mask, padding, causal),
            (self.sdpa.p, self.sdpa.portable, self.sdpa._shard_index, self.sdpa._shard_count),
            need_weights,
            average,
        )
        return F.linear(context, self.out_proj.weight, self.out_proj.bias), weights


class OtherMultiheadAttention(_Attention, nn.MultiheadAttention):
    """One with `kdim`, `vdim`, `add_bias_kv` or `add_zero_attn`. A fused layer calls it as it would a stock one."""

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
        inputs = [query, key, value]
        return self._any_form(inputs, key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal)


OtherMultiheadAttention.__name__ = "MultiheadAttention"


class MultiheadAttention(_Attention, nn.MultiheadAttention):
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
        is_usual = self.training and not need_weights and not query.is_nested
        if not torch.jit.is_scripting():
            is_usual = is_usual and not self._is_patched()
        if not is_usual:
            inputs = [query, key, value]
            return self._any_form(inputs, key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal)
        context = self._context(query, key, value, attn_mask, key_padding_mask, is_causal)
        return multi_head.product(context, self.out_proj.weight, self.out_proj.bias, True), None

    def _unbiased(self, x: Tensor, memory: Tensor, mask: Tensor | None, padding: Tensor | None, causal: bool) -> Tensor:
        """The output without `out_proj.bias`."""
        return multi_head.product(
            self._context(x, memory, memory, mask, padding, causal), self.out_proj.weight, None, True
        )

    def _context(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, padding: Tensor | None, causal: bool
    ) -> Tensor:
        """The input of `out_proj`, laid out as `query` is."""
        inputs, batch_first = [query, key, value], bool(self.batch_first)
        separate: list[Tensor | None] = []
        projections = multi_head.projected(inputs, self.in_proj_weight, separate, self.in_proj_bias, True)
        masks = (mask, padding, causal)
        q, k, v, joined, causal = multi_head.operands(inputs, projections, self.num_heads, batch_first, masks, False)
        return multi_head.join_heads(self._attend(q, k, v, joined, causal), query, batch_first)


def _rule(attention: nn.MultiheadAttention) -> type[nn.Module] | str:
    if attention.in_proj_weight is None or attention.bias_k is not None or attention.add_zero_attn:
        return if_torchs_own(OtherMultiheadAttention)(attention)
    return if_torchs_own(MultiheadAttention)(attention)


def if_torchs_own(fused: type[nn.Module]) -> Rule:
    """A rule that gives `fused` if the stock class is unpatched and takes the same arguments.

    Torch documents what its layers compute and keeps to that, so their code needs no closer check.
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
