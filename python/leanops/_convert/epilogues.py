"""The fused ops, with the dtypes and the memory use of the stock code that they replace. TorchScript compiles these."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from leanops._ops.bias_dropout_add import bias_dropout_add
from leanops._ops.bias_dropout_add_norm import bias_dropout_add_norm
from leanops._ops.linear import linear
from leanops._ops.norm import norm as lone_norm

# Each keyword argument costs torch half a microsecond to parse, so the usual calls go to the ops with few of them.
_ADD: Callable[..., Tensor] = torch.ops.leanops.bias_dropout_add.default
_ADD_NORM: Callable[..., tuple[Tensor, Tensor]] = torch.ops.leanops.bias_dropout_add_norm.default


class Drop(NamedTuple):
    """What a `leanops.nn.Dropout` would pass to its op."""

    p: float
    training: bool
    key: Tensor | None
    window: tuple[list[int] | None, list[int] | None]


class Norm(NamedTuple):
    """A norm's parameters. `narrow` says that only matrix products read the result, so it may have their dtype."""

    kind: str
    weight: Tensor
    bias: Tensor | None
    eps: float
    narrow: bool


def no_drop() -> Drop:
    """For a place that has no dropout."""
    return Drop(0.0, False, None, (None, None))


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype that autocast would give x in a matrix product, if it would act on x."""
    if x.dtype == torch.float64 or not (x.is_cuda or x.is_cpu):
        return None
    device = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def add(x: Tensor, bias: Tensor | None, drop: Drop, residual: Tensor | None, activation: str = "none") -> Tensor:
    """`residual + dropout(activation(x + bias))`."""
    residual = _promoted(residual, x)
    size, offset = drop.window
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only the body of this very test)
        if drop.key is None and size is None:
            return _ADD(x, bias, residual, drop.p, drop.training, activation=activation)
    return bias_dropout_add(
        x,
        bias,
        residual,
        drop.p,
        drop.training,
        activation=activation,
        key=drop.key,
        global_size=size,
        global_offset=offset,
    )


def activate(x: Tensor, bias: Tensor | None, activation: str, drop: Drop) -> Tensor:
    """`dropout(activation(x + bias))`, for x fresh from a matrix product."""
    # A trace is checked by running it again without gradients, and must take the same path.
    if activation == "relu" and not (drop.training and drop.p > 0) and (x.requires_grad or torch.jit.is_tracing()):
        # Stock ReLU saves its output, which the next product saves anyway. The fused op would save x as well.
        return (x if bias is None else add(x, bias, drop, None)).relu_()
    return add(x, bias, drop, None, activation)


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
    return lone_norm(x, norm.weight, norm.bias, norm=norm.kind, eps=norm.eps, out_dtype=_normed_dtype(x, norm))


def add_norm(x: Tensor, bias: Tensor | None, drop: Drop, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    """The norm of `total = residual + dropout(x + bias)`, and `total`."""
    residual = _promoted(residual, x)
    dtype = _normed_dtype(x if residual is None else residual, norm)
    size, offset = drop.window
    if not torch.jit.is_scripting():  # noqa: SIM102
        if drop.key is None and size is None and dtype is None and norm.kind == "layer":
            return _ADD_NORM(x, bias, residual, norm.weight, norm.bias, drop.p, drop.training, eps=norm.eps)
    return bias_dropout_add_norm(
        x,
        bias,
        residual,
        norm.weight,
        norm.bias,
        drop.p,
        drop.training,
        norm=norm.kind,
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
    # T5's norm ends with a product by its weight.
    dtype = norm.weight.dtype if norm.kind == "rms" else None
    if not torch.jit.is_scripting():
        narrow = autocast_dtype(total)
        if narrow is not None and norm.narrow:
            return narrow
        if narrow is not None and dtype is None and total.is_cuda:
            return torch.float32  # CUDA's autocast runs LayerNorm in float32.
    return dtype
