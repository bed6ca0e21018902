"""The steps of torch's transformer layers as public ops, with the stock dtypes. TorchScript compiles these."""

from typing import NamedTuple

import torch
from torch import Tensor

from leanops._ops.bias_dropout_add_norm import bias_dropout_add_norm
from leanops._ops.linear import linear
from leanops._ops.norm import norm as lone_norm


class Drop(NamedTuple):
    """What a `leanops.nn.Dropout` would pass to its op."""

    p: float
    training: bool
    key: Tensor | None
    window: tuple[list[int] | None, list[int] | None]


class Norm(NamedTuple):
    """A LayerNorm's parameters. `narrow` says that only matrix products read the result, so it may have their dtype."""

    weight: Tensor
    bias: Tensor | None
    eps: float
    narrow: bool


def no_drop() -> Drop:
    """For a place that has no dropout."""
    return Drop(0.0, False, None, (None, None))


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype that autocast would give x in a matrix product, if it would act on x."""
    if x.dtype == torch.float64 or not (x.is_cuda or x.is_cpu):
        return None
    device = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def project(
    x: Tensor, weight: Tensor, bias: Tensor | None, drop: Drop, residual: Tensor | None, activation: str = "none"
) -> Tensor:
    """`residual + dropout(activation(x @ weight.T + bias))`."""
    size, offset = drop.window
    return linear(
        x,
        weight,
        bias,
        _promoted(residual, x),
        drop.p,
        drop.training,
        activation=activation,
        key=drop.key,
        global_size=size,
        global_offset=offset,
    )


def normalise(x: Tensor, norm: Norm) -> Tensor:
    """The norm of x alone."""
    return lone_norm(x, norm.weight, norm.bias, eps=norm.eps, out_dtype=_normed_dtype(x, norm))


def add_norm(x: Tensor, bias: Tensor | None, drop: Drop, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    """The norm of `total = residual + dropout(x + bias)`, and `total`."""
    residual = _promoted(residual, x)
    dtype = _normed_dtype(x if residual is None else residual, norm)
    size, offset = drop.window
    return bias_dropout_add_norm(
        x,
        bias,
        residual,
        norm.weight,
        norm.bias,
        drop.p,
        drop.training,
        eps=norm.eps,
        out_dtype=dtype,
        key=drop.key,
        global_size=size,
        global_offset=offset,
    )


def _promoted(residual: Tensor | None, x: Tensor) -> Tensor | None:
    """`+` gives the wider dtype, but the fused ops give the residual's."""
    if residual is None or residual.dtype == x.dtype or residual.dtype == torch.float32:
        return residual
    return residual.to(torch.promote_types(residual.dtype, x.dtype))


def _normed_dtype(total: Tensor, norm: Norm) -> torch.dtype | None:
    if not torch.jit.is_scripting():
        narrow = _autocast_dtype(total)
        if narrow is not None and norm.narrow:
            return narrow
        if narrow is not None and total.is_cuda:
            return torch.float32  # CUDA's autocast runs LayerNorm in float32.
    return None
