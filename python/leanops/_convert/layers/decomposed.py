"""A transformer layer as public ops, with the stock dtypes, for scripts and graphs. TorchScript compiles it."""

# For torch.jit.is_scripting. TorchScript would misread an inline comment with two codes.
# mypy: disable-error-code="attr-defined, no-untyped-call"

from typing import NamedTuple

import torch
from torch import Tensor

from leanops._convert.dropout.keys import key_for
from leanops._convert.dropout.multi_head import Drop, gemm, join_heads
from leanops._convert.layers.attention import heads_of, run_sdpa
from leanops._masks import window_of
from leanops._ops.bias_dropout_add_norm import bias_dropout_add_norm
from leanops._ops.linear import linear
from leanops._ops.norm import norm


class Sublayer(NamedTuple):
    """Attention or the feed-forward: the weight and bias of its two GEMMs and its norm, and its two dropouts."""

    first: tuple[Tensor, Tensor | None]
    last: tuple[Tensor, Tensor | None]
    norm: tuple[Tensor, Tensor | None]
    eps: float
    inner_drop: Drop
    last_drop: Drop


class AttentionCall(NamedTuple):
    """What an attention sublayer needs besides."""

    heads: int
    mask: Tensor | None
    padding: Tensor | None
    is_causal: bool


def normalise(x: Tensor, first: Sublayer) -> Tensor:
    """The norm with which a pre-norm layer starts."""
    return norm(x, first.norm[0], first.norm[1], eps=first.eps, out_dtype=_normed_dtype(x, True))


def run(
    x: Tensor,
    residual: Tensor,
    memory: Tensor | None,
    sublayers: list[Sublayer],
    calls: list[AttentionCall],
    activation: str,
    batch_first: bool,
    norm_first: bool,
) -> Tensor:
    """Self-attention, then cross-attention if there is a memory, then the feed-forward. `residual` is the input."""
    for index, (heads, mask, padding, is_causal) in enumerate(calls):
        own, keys = sublayers[index], x if index == 0 or memory is None else memory
        masks = (mask, padding, is_causal)
        q, k, v, mask, is_causal = heads_of([x, keys, keys], own.first[0], own.first[1], heads, batch_first, masks)
        context = join_heads(run_sdpa(q, k, v, mask, is_causal, own.inner_drop).transpose(1, 2), x, batch_first)
        normed_by = sublayers[index + 1] if norm_first else own
        x, total = _add_norm(gemm(context, own.last[0], None, True), own, residual, normed_by, norm_first)
        residual = total if norm_first else x
    own = sublayers[-1]
    x = _linear(x, own.first, own.inner_drop, None, activation)
    if norm_first:
        return _linear(x, own.last, own.last_drop, residual, "none")
    return _add_norm(linear(x, own.last[0]), own, residual, own, False)[0]


def _linear(
    x: Tensor, affine: tuple[Tensor, Tensor | None], drop: Drop, residual: Tensor | None, activation: str
) -> Tensor:
    """`residual + dropout(activation(x @ weight.T + bias))`."""
    weight, bias = affine
    size, offset = window_of(x, drop.shard_dim, drop.shard_index, drop.shard_count)
    if size is not None and offset is not None:  # From the window of x to that of the result.
        size[-1] = size[-1] // x.size(-1) * weight.size(0)
        offset[-1] = offset[-1] // x.size(-1) * weight.size(0)
    key = key_for(x, drop.p, drop.portable)
    residual = None if residual is None else _promoted(residual, x)
    return linear(
        x, weight, bias, residual, drop.p, activation=activation, key=key, global_size=size, global_offset=offset
    )


def _add_norm(
    x: Tensor, own: Sublayer, residual: Tensor, normed_by: Sublayer, downcasts: bool
) -> tuple[Tensor, Tensor]:
    """Ends the sublayer `own`. Returns the norm of `total = residual + dropout(x + bias)`, and `total`."""
    residual, drop = _promoted(residual, x), own.last_drop
    size, offset = window_of(x, drop.shard_dim, drop.shard_index, drop.shard_count)
    return bias_dropout_add_norm(
        x,
        own.last[1],
        residual,
        normed_by.norm[0],
        normed_by.norm[1],
        drop.p,
        eps=normed_by.eps,
        out_dtype=_normed_dtype(residual, downcasts),
        key=key_for(x, drop.p, drop.portable),
        global_size=size,
        global_offset=offset,
    )


def _promoted(residual: Tensor, x: Tensor) -> Tensor:
    """`+` gives the wider dtype, but the fused ops give the residual's."""
    if residual.dtype == x.dtype or residual.dtype == torch.float32:
        return residual
    return residual.to(torch.promote_types(residual.dtype, x.dtype))


def _normed_dtype(total: Tensor, downcasts: bool) -> torch.dtype | None:
    """`downcasts` says that only GEMMs read the norm's result, so it may have the dtype that autocast gives them."""
    if not torch.jit.is_scripting():
        device = "cuda" if total.is_cuda else "cpu"
        if total.dtype != torch.float64 and (total.is_cuda or total.is_cpu) and torch.is_autocast_enabled(device):
            if downcasts:
                return torch.get_autocast_dtype(device)
            if total.is_cuda:
                return torch.float32  # CUDA's autocast runs LayerNorm in float32.
    return None
