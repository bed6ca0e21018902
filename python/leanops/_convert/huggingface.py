"""What the Hugging Face families share: their activations, their key-value cache and their attention."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import activations
from transformers.cache_utils import Cache, EncoderDecoderCache
from transformers.integrations import sdpa_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from leanops._convert import fingerprint, plain, steps
from leanops._convert.fused import FusedAttention
from leanops._convert.rules import Rule
from leanops._convert.steps import Branch, Sublayer
from leanops._patches import originals
from leanops._torch.modules import children_of

plain.ACTIVATIONS |= {
    getattr(activations, cls): name
    for cls, name in {
        "GELUActivation": "gelu",
        "NewGELUActivation": "gelu_tanh",
        "FastGELUActivation": "gelu_tanh",
        "GELUTanh": "gelu_tanh",
        "SiLUActivation": "silu",
    }.items()
    if hasattr(activations, cls)
}
plain.REPLACED |= {
    cls: originals(cls, "forward") for cls in plain.ACTIVATIONS if isinstance(cls, type) and cls not in plain.REPLACED
}


def attention_rule(fused: type[torch.nn.Module], *others: fingerprint.Source) -> Rule:
    """`Attention` also stands in for the function behind `attn_implementation="sdpa"`."""
    return fingerprint.if_known(fused, sdpa_attention.sdpa_attention_forward, *others)


def cache_keyword(cls: type[torch.nn.Module]) -> str:
    """What a stock class calls its key-value cache, which transformers 5.24 renamed."""
    return "cache" if "cache" in inspect.signature(cls.forward).parameters else "past_key_values"


class Attention(FusedAttention, Sublayer):
    """Takes the place of "sdpa" attention. The config still says "sdpa", so the model makes the masks for that."""

    _readers = ""
    """The names of the linear layers that read the input."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The output, and None for the attention weights, as with "sdpa"."""
        if self._is_sdpa(kwargs):
            return self._sdpa_forward(*args, **_with_cache_renamed(kwargs))
        return self._call_stock(super().forward, *args, **kwargs)

    def _branch(self, *args: Any, **kwargs: Any) -> Branch:
        if self._is_sdpa(kwargs):
            return self._sdpa_branch(*args, **_with_cache_renamed(kwargs))
        return Branch(self._call_stock(super().forward, *args, **kwargs)[0])

    def _sdpa_forward(self, *args: Any, **kwargs: Any) -> Any:
        return steps.add(self._sdpa_branch(*args, **kwargs)), None

    def _sdpa_branch(self, *args: Any, **kwargs: Any) -> Branch:
        raise NotImplementedError

    def _is_sdpa(self, kwargs: dict[str, Any]) -> bool:
        """Stock code answers the requests that "sdpa" refuses, and serves the paged cache of continuous batching."""
        return (
            self.config._attn_implementation == "sdpa"
            and ALL_ATTENTION_FUNCTIONS["sdpa"] is sdpa_attention.sdpa_attention_forward
            and not self._is_patched()
            and not kwargs.get("output_attentions")
            and kwargs.get("softcap") is None
            and (kwargs.get("cache") is None or isinstance(kwargs["cache"], Cache))
        )

    def _only_multiplies(self) -> bool:
        children = children_of(self)
        return all(plain.is_linear(children[name]) for name in self._readers.split() if name in children)

    def _obstacles(self) -> Iterator[tuple[str, str]]:
        if self._is_sdpa({}):
            yield from super()._obstacles()
        elif self._is_patched():
            yield "forward", "its code has been patched"
        else:
            yield "forward", f"its attention is {self.config._attn_implementation!r}, not transformers' own 'sdpa'"

    def _context(
        self,
        heads: Sequence[Tensor],
        mask: Tensor | None,
        position_bias: Tensor | None = None,
        is_causal: bool | None = None,
        **_: object,
    ) -> Tensor:
        """Attention over the query, key and value `heads`, with the heads joined again."""
        query, key, value = heads
        length = query.size(2)
        # An `if` turns a traced or symbolic comparison into the bool that attention needs.
        causal = False
        if length > 1 and mask is None and (self.is_causal if is_causal is None else is_causal):
            causal = True
            if key.size(2) > length:  # The rest of a static cache is still empty.
                key, value = key[:, :, :length], value[:, :, :length]
        if position_bias is not None:
            if (mask is None or mask.dtype == torch.bool) and self._is_tiled(query, value):
                bias = position_bias[..., : key.size(2)]
                return self._attend_tiled(query, key, value, bias, mask, causal, self.scaling).flatten(2)
            if causal:
                mask, causal = torch.ones(length, key.size(2), dtype=torch.bool, device=key.device).tril(), False
            mask = _biased(mask, position_bias[..., : key.size(2)], key.dtype)
        return self._attend(query, key, value, mask, causal, self.scaling).flatten(2)

    def _remember(self, cache: Any, heads: Sequence[Tensor]) -> Sequence[Tensor]:
        """Self-attention's query, key and value, the latter two with those of earlier tokens before them."""
        if cache is None:
            return heads
        if isinstance(cache, EncoderDecoderCache):
            cache = cache.self_attention_cache
        return heads[0], *cache.update(heads[1], heads[2], self.layer_idx)

    def _recall(self, cache: Any, compute: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
        """Cross-attention's key and value, which are computed once for all the tokens that are generated."""
        if cache is None:
            return compute()
        if not isinstance(cache, EncoderDecoderCache):
            return tuple(cache.update(*compute(), self.layer_idx))
        if cache.is_updated.get(self.layer_idx):
            layer = cache.cross_attention_cache.layers[self.layer_idx]
            return layer.keys, layer.values
        heads = cache.cross_attention_cache.update(*compute(), self.layer_idx)
        cache.is_updated[self.layer_idx] = True
        return tuple(heads)


def rate_of(dropout: torch.nn.Module) -> float:
    """Zero for a module without a rate, such as the `nn.Identity` that replaces dropout in a model for inference."""
    return float(getattr(dropout, "p", 0))


def heads_of(x: Tensor, width: int, *layers: torch.nn.Module) -> list[Tensor]:
    """Each linear layer's output as `[batch, heads, length, width]`."""
    return split_heads(steps.project(x, *layers), x, width)


def split_heads(projections: Sequence[Tensor], x: Tensor, width: int) -> list[Tensor]:
    """Projections of x as `[batch, heads, length, width]`."""
    shape = (*x.shape[:-1], -1, width)
    return [projection.view(shape).transpose(1, 2) for projection in projections]


def _biased(mask: Tensor | None, bias: Tensor, dtype: torch.dtype) -> Tensor:
    if mask is None:
        return bias
    if mask.dtype != torch.bool:
        return bias + mask
    return bias.where(mask, max(torch.finfo(dtype).min, torch.finfo(bias.dtype).min))


def _with_cache_renamed(kwargs: dict[str, Any]) -> dict[str, Any]:
    if kwargs.get("cache") is not None:
        return {**kwargs, "past_key_values": kwargs["cache"]}
    return kwargs
