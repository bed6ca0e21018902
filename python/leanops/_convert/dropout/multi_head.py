"""What `torch.nn.MultiheadAttention` computes in any of its forms, with our dropout. TorchScript compiles it."""

# For torch.jit.is_tracing. TorchScript would misread an inline comment with two codes.
# mypy: disable-error-code="attr-defined, no-untyped-call"

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from leanops._convert.dropout.keys import key_for
from leanops._masks import weights_window_of
from leanops._ops.dropout import dropout
from leanops._ops.linear import linear
from leanops._ops.scaled_dot_product_attention import scaled_dot_product_attention
from leanops._torch.modules import ORDINARY_TENSORS


class Drop(NamedTuple):
    """A dropout's present rate, which is zero in eval, and its mask settings."""

    p: float
    portable: bool
    shard_index: int
    shard_count: int
    shard_dim: int


def multi_head_attention(
    inputs: list[Tensor],
    qkv: Tensor | None,
    separate: list[Tensor | None],
    bias: Tensor | None,
    extra_keys: tuple[Tensor | None, Tensor | None, bool],
    heads: int,
    batch_first: bool,
    masks: tuple[Tensor | None, Tensor | None, bool],
    drop: Drop,
    need_weights: bool,
    average: bool,
) -> tuple[Tensor, Tensor | None]:
    """The input of `out_proj`, with the batch second as in torch, and the weights if they are needed.

    Args:
        inputs: Query, key and value.
        qkv: Their three weights as one, if they are stored so.
        separate: Else their three weights.
        bias: Their three biases as one.
        extra_keys: `bias_k`, `bias_v` and `add_zero_attn`.
        heads: The number of heads.
        batch_first: The layout of the inputs.
        masks: `attn_mask`, `key_padding_mask` and `is_causal`.
        drop: The dropout of the weights.
        need_weights: As in torch.
        average: Torch's `average_attn_weights`.
    """
    q, k, v, mask, causal = operands(
        inputs, projected(inputs, qkv, separate, bias), heads, batch_first, masks, need_weights
    )
    bias_k, bias_v, add_zero = extra_keys
    if bias_k is not None and bias_v is not None:
        k, v, mask = _with_key(k, v, mask, _split_heads(bias_k, heads, True), _split_heads(bias_v, heads, True))
    if add_zero:
        zero = k.new_zeros([1, heads, 1, k.size(3)])
        k, v, mask = _with_key(k, v, mask, zero, zero)

    p, key = drop.p, key_for(q, drop.p, drop.portable)
    size, offset = weights_window_of(q, k, v, drop.shard_index, drop.shard_count)
    if not need_weights:
        context = scaled_dot_product_attention(
            q, k, v, mask, p, causal, dropout_key=key, global_size=size, global_offset=offset
        )
        return join_heads(context.transpose(1, 2), inputs[0], False), None
    scores = (q * float(q.size(3)) ** -0.5) @ k.transpose(2, 3)
    if mask is not None:
        scores = scores + mask.to(scores.dtype)
    weights = dropout(scores.softmax(-1), p, key=key, global_size=size, global_offset=offset)
    context = join_heads((weights @ v).transpose(1, 2), inputs[0], False)
    weights = weights.mean(1) if average else weights
    return context, weights[0] if inputs[0].dim() == 2 else weights


def operands(
    inputs: list[Tensor],
    projections: list[Tensor],
    heads: int,
    batch_first: bool,
    masks: tuple[Tensor | None, Tensor | None, bool],
    need_weights: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, bool]:
    """What attention takes: the heads of query, key and value, one additive mask, and whether it is causal instead."""
    q, k, v = [_split_heads(x, heads, batch_first) for x in projections]
    attn_mask, padding, causal = masks
    _check_operands(inputs, q, k, v, attn_mask, causal)
    causal = causal and padding is None and not need_weights
    return q, k, v, None if causal else _joined_masks(attn_mask, padding, q, k.size(2)), causal


def is_on_our_device(x: Tensor) -> bool:
    """Whether the ops run where x is."""
    return x.is_cpu or x.is_cuda or x.is_meta


def _split_heads(x: Tensor, heads: int, batch_first: bool) -> Tensor:
    """To `[batch, heads, length, width]`."""
    if x.dim() == 2:
        x = x.unsqueeze(0)
    elif not batch_first:
        x = x.transpose(0, 1)
    return torch.unflatten(x, -1, [heads, x.size(-1) // heads]).transpose(1, 2)


def join_heads(context: Tensor, query: Tensor, batch_first: bool) -> Tensor:
    """From `[batch, length, heads, width]` to the layout of `query`."""
    if query.dim() == 2:
        return context[0].flatten(1)
    return (context if batch_first else context.transpose(0, 1)).flatten(2)


def _check_operands(inputs: list[Tensor], q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> None:
    """Refuses what torch refuses, and attention would broadcast. `q`, `k` and `v` are the heads of the `inputs`."""
    if q.dim() != 4 or k.size(0) != q.size(0) or k.shape != v.shape:
        query, key, value = inputs
        raise ValueError(f"leanops.convert: query is {query.shape}, but key is {key.shape} and value {value.shape}")
    if causal and mask is None:
        raise ValueError("leanops.convert: is_causal is a hint about attn_mask, but got no attn_mask")


def gemm(x: Tensor, weight: Tensor, bias: Tensor | None, ours: bool) -> Tensor:
    """`F.linear`, or ours. A quantised weight knows only torch's function."""
    if not torch.jit.is_scripting():
        ours = ours and type(weight) in ORDINARY_TENSORS
    return linear(x, weight, bias) if ours else F.linear(x, weight, bias)


def projected(
    inputs: list[Tensor],
    qkv: Tensor | None,
    separate: list[Tensor | None],
    bias: Tensor | None,
    ours: bool = False,
) -> list[Tensor]:
    """Query, key and value, each times its weight."""
    if qkv is not None and inputs[0] is inputs[1] and inputs[1] is inputs[2]:
        return list(gemm(inputs[0], qkv, bias, ours).chunk(3, dim=-1))
    outputs: list[Tensor] = []
    for index, x in enumerate(inputs):
        weight = separate[index] if qkv is None else qkv.chunk(3)[index]
        if weight is None:
            raise ValueError("leanops.convert: attention must have a weight for each of query, key and value")
        outputs.append(gemm(x, weight, None if bias is None else bias.chunk(3)[index], ours))
    return outputs


def _with_key(
    k: Tensor, v: Tensor, mask: Tensor | None, key: Tensor, value: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Gives every sample one more key and value, which no query is masked from."""
    k = torch.cat([k, key.to(k.dtype).expand(k.size(0), -1, -1, -1)], 2)
    v = torch.cat([v, value.to(v.dtype).expand(v.size(0), -1, -1, -1)], 2)
    return k, v, None if mask is None else F.pad(mask, [0, 1])


def _joined_masks(mask: Tensor | None, padding: Tensor | None, query: Tensor, keys: int) -> Tensor | None:
    """The two masks as one that is added to scores of shape `[batch, heads, queries, keys]`."""
    batch, heads, queries = query.size(0), query.size(1), query.size(2)
    if mask is not None:
        expected = [queries, keys] if mask.dim() == 2 else [batch * heads, queries, keys]
        mask = _additive("attn_mask", mask, expected, query)
        if mask.dim() == 3:
            mask = torch.unflatten(mask, 0, [batch, heads])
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
    return mask if mask.dtype == torch.float32 and query.element_size() == 2 else mask.to(query.dtype)
