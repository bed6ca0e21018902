"""Our form of each of torch's functions that drop.

Each takes a `MaskSettings` and then torch's arguments under torch's names. It returns NotImplemented for a call that
our ops do not support, and `IDLE` for one that draws nothing. Torch's function then runs, and refuses what is invalid.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from leanops import _masks
from leanops._convert.dropout.condition import MaskSettings
from leanops._convert.dropout.keys import key_for
from leanops._convert.dropout.multi_head import Drop, is_on_our_device, multi_head_attention
from leanops._ops.dropout import dropout, dropout_
from leanops._ops.dropout_mask import dropout_mask
from leanops._ops.new_key import new_key
from leanops._ops.scaled_dot_product_attention import scaled_dot_product_attention
from leanops._torch.modules import has_hooks

IDLE = "idle"

_DTYPES = {torch.float16: 11, torch.bfloat16: 8, torch.float32: 24, torch.float64: 53}
"""Those that the ops take, and the bits of their significands."""
_SELU_FLOOR = 1.7580993408473766
"""Minus the limit of SELU, which alpha dropout puts in a dropped element's place (Klambauer et al., 2017)."""


def _refusal(x: Any, p: Any, training: object) -> object:
    """What to return in settings of a result, if our ops will not run."""
    if not training or not isinstance(x, Tensor):
        return IDLE
    if isinstance(p, Tensor):
        return NotImplemented
    if not 0 < p < 1:
        return IDLE
    return None if is_supported(x) else NotImplemented


def is_supported(x: Tensor) -> bool:
    """Whether our ops take the tensor."""
    is_dense = x.layout == torch.jagged or (x.layout == torch.strided and not x.is_nested)
    return x.dtype in _DTYPES and is_dense and is_on_our_device(x)


def _drop(settings: MaskSettings, x: Tensor, p: float, inplace: bool, first_shared: int | None) -> Tensor:
    """With `first_shared`, drops whole channels. Torch's channel dropouts are batch first in any model."""
    shared = () if first_shared is None else tuple(range(first_shared, x.dim()))
    # Every process holds the whole of a weight.
    count = 1 if isinstance(x, torch.nn.Parameter) else settings._shard_count
    size, offset = _masks.window_of(x, settings._shard_dim if first_shared is None else 0, settings._shard_index, count)
    key = key_for(x, p, settings.portable)
    return (dropout_ if inplace else dropout)(x, p, key=key, shared_dims=shared, global_size=size, global_offset=offset)


def _drop_alpha(settings: MaskSettings, x: Tensor, p: float, inplace: bool, first_shared: int | None) -> Tensor:
    raised = x.to(torch.promote_types(x.dtype, torch.float32)) + _SELU_FLOOR
    scale = math.sqrt((1 - p) / (_SELU_FLOOR**2 * p + 1))
    result = (_drop(settings, raised, p, False, first_shared) - _SELU_FLOOR) * scale
    return x.copy_(result) if inplace else result.to(x.dtype)


def _functional(
    drop: Callable[..., Tensor], first_shared: dict[int, int] | None = None, by_default: bool = True
) -> Callable[..., object]:
    """A function of `torch.nn.functional`. `first_shared` has an entry for each rank that a channel dropout takes."""

    def routed(
        settings: MaskSettings, input: Any, p: Any = 0.5, training: bool = by_default, inplace: bool = False
    ) -> object:
        if (refusal := _refusal(input, p, training)) is not None:
            return refusal
        if first_shared is None:
            has_batch = settings._shard_count == 1 or -input.dim() <= settings._shard_dim < input.dim()
            if not has_batch and not isinstance(input, torch.nn.Parameter):
                return NotImplemented
            return drop(settings, input, p, inplace, None)
        return drop(settings, input, p, inplace, first_shared[input.dim()]) if input.dim() in first_shared else IDLE

    return routed


def _builtin(functional: Callable[..., object], inplace: bool) -> Callable[..., object]:
    """The same under `torch`, where the arguments have other names."""
    return lambda settings, input, p, train: functional(settings, input, p, train, inplace)


def _attention(
    settings: MaskSettings,
    query: Any,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: Any = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> object:
    if (refusal := _refusal(query, dropout_p, True)) is not None:
        return refusal
    if query.is_nested or _is_split_by_token(query) or (settings._shard_count > 1 and query.dim() < 3):
        return NotImplemented
    if isinstance(settings, torch.nn.Module) and is_watched(settings):
        vars(settings).update(p=dropout_p, training=True)
        return settings(query, key, value, attn_mask=attn_mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa)
    size, offset = _masks.weights_window_of(query, key, value, settings._shard_index, settings._shard_count)
    output = scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask,
        dropout_p,
        is_causal,
        scale=scale,
        enable_gqa=enable_gqa,
        dropout_key=key_for(query, dropout_p, settings.portable),
        global_size=size,
        global_offset=offset,
    )
    # Only at four dimensions has torch a kernel that follows the query's layout. Other callers may count on `view`.
    return output if output.dim() == 4 else output.contiguous()


def is_watched(sdpa: torch.nn.Module) -> bool:
    """Whether the user has hooked an attention module's `sdpa`. Global hooks do not see it, as it is no child."""
    return has_hooks(sdpa) or "forward" in sdpa.__dict__


def _is_split_by_token(query: Any) -> bool:
    """As under context parallelism, where only torch's ring attention knows the order of the tokens."""
    if type(query) is Tensor:
        return False
    return any(placement.is_shard(query.dim() - 2) for placement in getattr(query, "placements", ()))


def _multi_head(
    settings: MaskSettings,
    query: Any,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> object:
    """A mode does not see the calls inside this function of torch's, so it replaces the whole."""
    if (refusal := _refusal(query, dropout_p, training)) is not None:
        return refusal
    if static_k is not None or static_v is not None or query.is_nested or is_attention_replaced():
        return NotImplemented
    if query.size(-1) != embed_dim_to_check:
        return IDLE
    context, weights = multi_head_attention(
        [query, key, value],
        None if use_separate_proj_weight else in_proj_weight,
        [q_proj_weight, k_proj_weight, v_proj_weight],
        in_proj_bias,
        (bias_k, bias_v, add_zero_attn),
        num_heads,
        False,
        (attn_mask, key_padding_mask, is_causal),
        Drop(dropout_p, settings.portable, settings._shard_index, settings._shard_count, 0),
        need_weights,
        average_attn_weights,
    )
    return F.linear(context, out_proj_weight, out_proj_bias), weights


def is_attention_replaced() -> bool:
    """Context parallelism works by replacing torch's function, so nothing may go round the replacement."""
    return not isinstance(F.scaled_dot_product_attention, type(len))


def _is_per_sample(x: Tensor) -> bool:
    """Whether it has the shape of stochastic depth's draw, `[batch, 1, ..., 1]`, and our ops can fill it."""
    return x.dim() > 1 and is_on_our_device(x) and not x.is_nested and all(length == 1 for length in x.shape[1:])


def _uniform(settings: MaskSettings, samples: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A number in [0, 1) for each sample. Its binary digits are a row of a mask at p = 1/2."""
    bits = _DTYPES[dtype]
    key = new_key() if settings.portable else new_key(device)
    digits = dropout_mask(
        [samples, bits],
        0.5,
        key.to(device, non_blocking=True),
        global_size=[samples * settings._shard_count, bits],
        global_offset=[samples * settings._shard_index, 0],
    )
    whole = (digits.long() << torch.arange(bits, device=device)).sum(1)
    return (whole.to(torch.promote_types(dtype, torch.float32)) * 2.0**-bits).to(dtype)


def _rand_like(settings: MaskSettings, input: Any, *others: object, **options: object) -> Any:
    if not isinstance(input, Tensor):
        return IDLE
    if input.is_cpu and input.dim() < 2 and input.numel() == 1:
        return IDLE  # LayerDrop's one number, which is the same in every process and for every device.
    if others or options or input.dtype not in _DTYPES or not _is_per_sample(input):
        return NotImplemented
    return _uniform(settings, input.size(0), input.dtype, input.device).view(input.shape)


def _rand(settings: MaskSettings, *size: Any, **options: Any) -> object:
    if not set(options) <= {"size", "dtype", "device"}:
        return NotImplemented
    return _rand_like(settings, torch.empty(*size, **options))


def _uniform_(settings: MaskSettings, x: Any, *others: object, **options: object) -> object:
    drawn = _rand_like(settings, x, *others, **options)
    return x.copy_(drawn) if isinstance(drawn, Tensor) else drawn


def _bernoulli(settings: MaskSettings, input: Any, *others: object, **options: object) -> object:
    drawn = _rand_like(settings, input, *others, **options)
    return (drawn < input).to(input.dtype) if isinstance(drawn, Tensor) else drawn


def _bernoulli_(settings: MaskSettings, x: Any, p: Any = 0.5, **options: object) -> object:
    if not isinstance(x, Tensor):
        return IDLE
    if options or isinstance(p, Tensor) or not 0 <= p <= 1 or not _is_per_sample(x):
        return NotImplemented
    return x.copy_(_uniform(settings, x.size(0), torch.float32, x.device).view(x.shape) < p)


def part_of_torchs_draw(settings: MaskSettings, function: Any, /, *args: Any, **options: Any) -> object:
    """Draws for every sample of the whole batch, as one process would, and keeps this shard's numbers."""
    if function is torch.rand:
        if not set(options) <= {"size", "dtype", "device"}:
            return NotImplemented
        function, args, options = torch.rand_like, (torch.empty(*args, **options),), {}
    x, *others = args or [options.pop("input", None)]
    if not isinstance(x, Tensor) or (x.is_cpu and x.dim() < 2 and x.numel() == 1):
        return IDLE
    if not _is_per_sample(x) or not all(isinstance(each, int | float) for each in (*others, *options.values())):
        return NotImplemented
    whole = function(torch.cat([x] * settings._shard_count), *others, **options)
    part = whole.narrow(0, x.size(0) * settings._shard_index, x.size(0))
    return x.copy_(part) if function in (Tensor.bernoulli_, Tensor.uniform_) else part.clone()


_BATCHED = dict.fromkeys(range(2, 65), 2)
_elements, _channels = _functional(_drop), _functional(_drop, _BATCHED)
_alpha, _alpha_channels = _functional(_drop_alpha, None, False), _functional(_drop_alpha, _BATCHED, False)

DROPOUTS: dict[object, Callable[..., object]] = {
    F.dropout: _elements,
    F.dropout1d: _functional(_drop, {2: 1, 3: 2}),
    F.dropout2d: _channels,
    F.dropout3d: _functional(_drop, {**dict.fromkeys(range(1, 65), 1), 5: 2}),
    F.alpha_dropout: _alpha,
    F.feature_alpha_dropout: _alpha_channels,
    **{
        getattr(torch, name + suffix): _builtin(functional, inplace=suffix == "_")
        for name, functional in {
            "dropout": _elements,
            "feature_dropout": _channels,
            "alpha_dropout": _alpha,
            "feature_alpha_dropout": _alpha_channels,
        }.items()
        for suffix in ("", "_")
    },
}
ATTENTIONS: dict[object, Callable[..., object]] = {
    F.scaled_dot_product_attention: _attention,
    F.multi_head_attention_forward: _multi_head,
}
PER_SAMPLE: dict[object, Any] = {
    torch.rand: _rand,
    torch.rand_like: _rand_like,
    torch.bernoulli: _bernoulli,
    Tensor.bernoulli: _bernoulli,
    Tensor.bernoulli_: _bernoulli_,
    Tensor.uniform_: _uniform_,
}
"""What stochastic depth is written with."""
NOISE: dict[object, Callable[..., object]] = {
    getattr(owner, name): lambda *args, **kwargs: NotImplemented
    for owner, names in (
        (torch, "binomial multinomial native_dropout normal poisson randint randint_like randn randn_like randperm"),
        (Tensor, "cauchy_ exponential_ geometric_ log_normal_ multinomial normal_ random_"),
        (F, "fractional_max_pool2d fractional_max_pool3d gumbel_softmax rrelu rrelu_"),
    )
    for name in names.split()
}
"""Random functions that have no form of ours."""
ROUTED = {**DROPOUTS, **ATTENTIONS, **PER_SAMPLE, **NOISE}
