"""The base of the classes that torch's own layers take on."""

from collections.abc import Iterator
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional as F

from leanops._convert.dropout.entrance import call_routed
from leanops._convert.dropout.functions import is_attention_replaced
from leanops._convert.layers import plain
from leanops._ops.front import ops
from leanops._patches import Original, is_intact, originals
from leanops.nn import ScaledDotProductAttention


class Fused(torch.nn.Module):
    """Mixed in before a stock class. The result keeps that class's name, by which FSDP and device maps find blocks."""

    _fuses = ""
    """For the report."""
    _replaced: tuple[Original, ...] = ()
    """The stock code that it stands in for. A class lists what is not its stock class's, and the rest is added."""
    _methods: tuple[str, ...] = ()

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        stock = cls.__bases__[-1]
        if not issubclass(stock, Fused) and cls.__module__.startswith("leanops."):
            names = [name for name, each in vars(stock).items() if isinstance(each, FunctionType) and name[:2] != "__"]
            cls._replaced += originals(stock, *names)
            # A `forward` that is set on the instance runs in any case, and may well wrap ours.
            cls._methods = tuple(name for name in names if name != "forward")
        plain.REPLACED[cls] = (*cls._replaced, (cls, "forward", cls.forward))

    @classmethod
    def _stock(cls) -> type:
        """The class that it is mixed in before."""
        return cls.__bases__[-1]

    def _adopt(self, portable: bool) -> None:
        """Stands in for `__init__`."""

    def _release(self) -> None:
        """Takes away what it has added to the module."""
        vars(self).pop("_scripted_activation", None)

    def _is_patched(self) -> bool:
        """Whether the stock code has been changed, on its class or on this module, and must therefore run."""
        for name in self._methods:
            if name in self.__dict__:
                return True
        return not is_intact(self._replaced)

    def _obstacles(self) -> Iterator[tuple[str, str]]:
        """Each part that is not fused at present, and why."""
        return iter(())


class FusedAttention(Fused):
    """Has the child `sdpa`, which is where `portable` and `shard_batch` reach the attention's dropout."""

    _fuses = "attention"

    def _adopt(self, portable: bool) -> None:
        self.sdpa = ScaledDotProductAttention(self._rate(), portable=portable).train(self.training)

    def _release(self) -> None:
        del self.sdpa

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # Monte Carlo dropout sets the flag of this module alone.
        if name == "training" and hasattr(self, "sdpa"):
            self.sdpa.training = value

    def _call_stock(self, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a stock `forward` of this module, with its dropout routed."""
        if self.training and self._rate() > 0:
            return call_routed(self.sdpa, type(self).__name__, forward, *args, **kwargs)
        return forward(*args, **kwargs)

    def _rate(self) -> float:
        """The dropout probability, from where the stock class keeps it."""
        raise NotImplementedError

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool) -> Tensor:
        """From `[batch, heads, length, width]` to `[batch, length, heads, width]`."""
        if not torch.jit.is_scripting():
            if self._is_tiled(query, value):
                return self._attend_tiled(query, key, value, mask, is_causal)
            if is_attention_replaced():
                return self._attend_by_replacement(query, key, value, mask, is_causal)
        p = self._rate() if self.training else 0.0
        if p == 0:
            context = F.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal)
        else:
            if self.sdpa.p != p:
                self.sdpa.p = p
            if torch.jit.is_scripting():  # A script has no `__setattr__`.
                self.sdpa.training = True
            context = self.sdpa(query, key, value, attn_mask=mask, is_causal=is_causal)
        return context.transpose(1, 2)

    def _attend_by_replacement(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool
    ) -> Tensor:
        """`_attend` by whatever has taken the place of torch's function, as context parallelism does."""
        p = self._rate() if self.training else 0.0
        options = {"attn_mask": mask, "dropout_p": p, "is_causal": is_causal}
        context: Tensor = self._call_stock(F.scaled_dot_product_attention, query, key, value, **options)
        return context.transpose(1, 2)

    def _is_tiled(self, query: Tensor, value: Tensor) -> bool:
        """Whether the tiled GPU kernels serve the call, and nothing must see it as a public op or as torch's."""
        return (
            query.is_cuda
            and type(query) is Tensor
            and not (torch.compiler.is_compiling() or torch.jit.is_tracing())
            and not is_attention_replaced()
            and plain.is_unhooked(self.sdpa)
            and ops._attention_is_tiled.default(query, value)
        )

    def _attend_tiled(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool) -> Tensor:
        """`_attend` on those kernels, without dropout too."""
        sdpa = self.sdpa
        p = self._rate() if self.training and sdpa.training else 0.0
        if p > 0 and sdpa.p != p:
            sdpa.p = p
        key_and_window = (sdpa._key(query), *sdpa._weights_window(query, key, value)) if p > 0 else (None, None, None)
        attend = ops._attention_for_convert.default
        context: Tensor = attend(query, key, value, mask, None, p, is_causal, None, *key_and_window)
        return context.transpose(1, 2)
