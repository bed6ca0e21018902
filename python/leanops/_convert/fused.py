"""The base of the classes that converted blocks take on."""

from collections.abc import Iterator
from operator import attrgetter
from types import BuiltinFunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional as F

from leanops._convert import plain
from leanops._ops.front import ops
from leanops.nn import ScaledDotProductAttention


class Fused(torch.nn.Module):
    """Mixed in before a stock class. The result keeps that class's name, by which FSDP and device maps find blocks."""

    _fuses = ""
    """For the report."""
    _parts = ""
    """The names of the linear layers, norms, dropouts and activations that it computes itself while they are plain."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def _adopt(self, portable: bool) -> None:
        """Stands in for `__init__`."""

    def _obstacles(self) -> Iterator[tuple[str, str]]:
        """Each part that is not fused at present, and why."""
        for name in self._parts.split():
            if hasattr(self, name.partition(".")[0]) and (reason := plain.obstacle(attrgetter(name)(self))):
                yield name, reason


class FusedAttention(Fused):
    """Has the child `sdpa`, which is where `portable` and `shard_batch` reach the attention's dropout."""

    _fuses = "attention"

    def _adopt(self, portable: bool) -> None:
        self.sdpa = ScaledDotProductAttention(self._rate(), portable=portable).train(self.training)

    def _rate(self) -> float:
        """The dropout probability, from where the stock class keeps it."""
        raise NotImplementedError

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
    ) -> Tensor:
        """From `[batch, heads, length, width]` to `[batch, length, heads, width]`."""
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only the body of this very test)
            if self._is_tiled(query, value):
                return self._attend_tiled(query, key, value, mask, None, is_causal, scale)
        p = self._rate() if self.training else 0.0
        if p == 0:
            context = F.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal, scale=scale)
        else:
            if self.sdpa.p != p:
                self.sdpa.p = p
            context = self.sdpa(query, key, value, attn_mask=mask, is_causal=is_causal, scale=scale)
        return context.transpose(1, 2)

    def _is_tiled(self, query: Tensor, value: Tensor) -> bool:
        """Whether the tiled GPU kernels serve the call, and nothing must see it as a public op or as torch's."""
        return (
            query.is_cuda
            and type(query) is Tensor
            and not (torch.compiler.is_compiling() or torch.jit.is_tracing())
            # Context parallelism works by replacing this function.
            and isinstance(F.scaled_dot_product_attention, BuiltinFunctionType)
            and plain.is_unhooked(self.sdpa)
            and ops._attention_is_tiled.default(query, value)
        )

    def _attend_tiled(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        padding: Tensor | None,
        is_causal: bool,
        scale: float | None,
    ) -> Tensor:
        """`_attend` on those kernels, without dropout too. `padding` is a bool mask beside an additive `mask`."""
        sdpa = self.sdpa
        p = self._rate() if self.training and sdpa.training else 0.0
        if p > 0 and sdpa.p != p:
            sdpa.p = p
        key_and_window = (sdpa._key(query), *sdpa._weights_window(query, key, value)) if p > 0 else (None, None, None)
        attend = ops._attention_for_convert.default
        context: Tensor = attend(query, key, value, mask, padding, p, is_causal, scale, *key_and_window)
        return context.transpose(1, 2)
