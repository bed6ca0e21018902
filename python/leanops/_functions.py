"""Typed, documented fronts for the ops in `torch.ops.leanops`.

Torch takes microseconds to parse keyword arguments, which shows in a small call. So each front leaves them out when
they all have their defaults.
"""

# torch.ops is untyped; a test holds these signatures to the ops' schemas.
# mypy: warn-return-any=False

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Generator, Tensor
from torch.jit._builtins import _register_builtin

from leanops import _compat
from leanops._cudnn_dropout_state import CudnnDropoutState
from leanops._loader import load

load()
_compat.register()

_ops = torch.ops.leanops
_Function = TypeVar("_Function", bound=Callable[..., object])


def _scripts_as_op(function: _Function) -> _Function:
    """Has TorchScript, which cannot compile keyword-only defaults, call the op of the same name instead."""
    _register_builtin(function, f"leanops::{function.__name__}")
    return function


@_scripts_as_op
def dropout(
    x: Tensor,
    p: float = 0.5,
    training: bool = True,
    *,
    key: Tensor | None = None,
    generator: Generator | None = None,
    shared_dims: Sequence[int] = (),
    global_size: Sequence[int] | None = None,
    global_offset: Sequence[int] | None = None,
) -> Tensor:
    """Zeroes each element with probability `p` and scales the rest by `1 / (1 - p)`. Backward keeps only the key.

    Args:
        x: A float32, float64, float16 or bfloat16 tensor.
        p: The probability of dropping an element, in [0, 1].
        training: If false, `x` itself is returned, as it is for `p = 0`.
        key: Fixes the mask; see `new_key`. Without it, each call draws a key.
        generator: Where the key is drawn from, in place of the default generator of x's device.
        shared_dims: Dimensions along which the mask repeats. `(2, 3)` drops whole channels of an NCHW tensor.
        global_size: The shape of a larger tensor that `x` is a window of, and whose mask it then shares.
        global_offset: Where that window starts, one entry a dimension.
    """
    if key is None and generator is None and global_size is None and global_offset is None and shared_dims == ():
        return _ops.dropout.default(x, p, training)
    return _ops.dropout.default(
        x,
        p,
        training,
        key=key,
        generator=generator,
        shared_dims=shared_dims,
        global_size=global_size,
        global_offset=global_offset,
    )


@_scripts_as_op
def dropout_(
    x: Tensor,
    p: float = 0.5,
    training: bool = True,
    *,
    key: Tensor | None = None,
    generator: Generator | None = None,
    shared_dims: Sequence[int] = (),
    global_size: Sequence[int] | None = None,
    global_offset: Sequence[int] | None = None,
) -> Tensor:
    """`dropout`, in place. Returns `x`."""
    if key is None and generator is None and global_size is None and global_offset is None and shared_dims == ():
        return _ops.dropout_.default(x, p, training)
    return _ops.dropout_.default(
        x,
        p,
        training,
        key=key,
        generator=generator,
        shared_dims=shared_dims,
        global_size=global_size,
        global_offset=global_offset,
    )


@_scripts_as_op
def dropout_mask(
    size: Sequence[int],
    p: float,
    key: Tensor,
    *,
    shared_dims: Sequence[int] = (),
    global_size: Sequence[int] | None = None,
    global_offset: Sequence[int] | None = None,
) -> Tensor:
    """The mask that `dropout` applies to a tensor of shape `size`: bool, true where kept, on the key's device."""
    return _ops.dropout_mask.default(
        size, p, key, shared_dims=shared_dims, global_size=global_size, global_offset=global_offset
    )


@_scripts_as_op
def new_key(device: torch.device | str | None = None, *, generator: Generator | None = None) -> Tensor:
    """Draws a key, an int64 tensor of two elements. One key gives one mask on every device and in every dtype.

    Args:
        device: Where the key lives. Defaults to the generator's device, else to the CPU.
        generator: Where the key is drawn from, in place of the default generator of `device`.
    """
    if generator is None:
        return _ops.new_key.default(device)
    return _ops.new_key.default(device, generator=generator)


@_scripts_as_op
def cudnn_dropout(
    x: Tensor, p: float = 0.5, training: bool = True, *, state: "CudnnDropoutState | None" = None
) -> Tensor:
    """Dropout by cuDNN, with cuDNN's own mask. Backward keeps one bit an element. CPU tensors take our kernel.

    Args:
        x: A float32, float64, float16 or bfloat16 tensor.
        p: The probability of dropping an element, in [0, 1].
        training: If false, `x` itself is returned, as it is for `p = 0`.
        state: The random stream to go on with. Without it, each call seeds cuDNN from torch's CPU generator, which
            is slower but works under checkpointing.
    """
    if state is None:
        return _ops.cudnn_dropout.default(x, p, training)
    return _ops.cudnn_dropout.default(x, p, training, state=state)


@_scripts_as_op
def bias_add(x: Tensor, bias: Tensor, dim: int = -1, *, backend: str = "auto") -> Tensor:
    """Adds a bias along one dimension. The result has x's dtype.

    Args:
        x: A float32, float64, float16 or bfloat16 tensor.
        bias: 1-D, as long as `x` is along `dim`, in any of those dtypes.
        dim: The dimension that the bias runs along.
        backend: "native", "cublas", or "auto" for the faster in each direction. On the CPU all three are native.
    """
    if backend == "auto":
        return _ops.bias_add.default(x, bias, dim)
    return _ops.bias_add.default(x, bias, dim, backend=backend)


@_scripts_as_op
def value(data: Tensor, batch_shape: Sequence[int] = (), *, dtype: torch.dtype | None = None) -> Tensor:
    """A fresh tensor that holds `data` once for each sample. The gradient of `data` is the sum over the batch.

    Args:
        data: A float32, float64, float16 or bfloat16 tensor.
        batch_shape: The leading dimensions of the result, whose shape is `batch_shape + data.shape`.
        dtype: The dtype of the result, if not that of `data`.
    """
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        # The tracer records a custom op's sizes as constants, but follows those of `expand`.
        data, batch_shape = data.expand([*batch_shape, *data.shape]), ()
    if dtype is None:
        return _ops.value.default(data, batch_shape)
    return _ops.value.default(data, batch_shape, dtype=dtype)


@_scripts_as_op
def bias_dropout_add(
    x: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    p: float = 0.0,
    training: bool = True,
    *,
    activation: str = "none",
    key: Tensor | None = None,
    generator: Generator | None = None,
    global_size: Sequence[int] | None = None,
    global_offset: Sequence[int] | None = None,
) -> Tensor:
    """`residual + dropout(activation(x + bias))` in one pass. The result has the residual's dtype, else x's.

    Args:
        x: A float32, float64, float16 or bfloat16 tensor.
        bias: 1-D, along x's last dimension.
        residual: Of x's shape.
        p: The probability of dropping an element, in [0, 1].
        training: If false, nothing is dropped.
        activation: "none", "relu", "gelu", "gelu_tanh" or "silu".
        key: As in `dropout`, which drops the same elements for the same key.
        generator: As in `dropout`.
        global_size: As in `dropout`.
        global_offset: As in `dropout`.
    """
    if key is None and generator is None and global_size is None and global_offset is None and activation == "none":
        return _ops.bias_dropout_add.default(x, bias, residual, p, training)
    return _ops.bias_dropout_add.default(
        x,
        bias,
        residual,
        p,
        training,
        activation=activation,
        key=key,
        generator=generator,
        global_size=global_size,
        global_offset=global_offset,
    )


@_scripts_as_op
def bias_dropout_add_norm(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    norm_weight: Tensor,
    norm_bias: Tensor | None = None,
    p: float = 0.0,
    training: bool = True,
    *,
    norm: str = "layer",
    eps: float = 1e-5,
    out_dtype: torch.dtype | None = None,
    key: Tensor | None = None,
    generator: Generator | None = None,
    global_size: Sequence[int] | None = None,
    global_offset: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor]:
    """`total = residual + dropout(x + bias)` and its norm over the last dimension, in one pass.

    Args:
        x: A float32, float64, float16 or bfloat16 tensor.
        bias: 1-D, along x's last dimension.
        residual: Of x's shape.
        norm_weight: Scales the normed rows; 1-D, along x's last dimension.
        norm_bias: Shifts the normed rows; of norm_weight's shape.
        p: The probability of dropping an element, in [0, 1].
        training: If false, nothing is dropped.
        norm: "layer" for LayerNorm, or "rms" for RMSNorm.
        eps: Added to the variance or the mean square.
        out_dtype: The dtype of `normed`, if not that of `total`.
        key: As in `dropout`, which drops the same elements for the same key.
        generator: As in `dropout`.
        global_size: As in `dropout`.
        global_offset: As in `dropout`.

    Returns:
        `(normed, total)`. `total` has the residual's dtype, else x's.
    """
    default_norm = norm == "layer" and eps == 1e-5 and out_dtype is None
    if key is None and generator is None and global_size is None and global_offset is None and default_norm:
        return _ops.bias_dropout_add_norm.default(x, bias, residual, norm_weight, norm_bias, p, training)
    return _ops.bias_dropout_add_norm.default(
        x,
        bias,
        residual,
        norm_weight,
        norm_bias,
        p,
        training,
        norm=norm,
        eps=eps,
        out_dtype=out_dtype,
        key=key,
        generator=generator,
        global_size=global_size,
        global_offset=global_offset,
    )


@_scripts_as_op
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    dropout_key: Tensor | None = None,
    generator: Generator | None = None,
    global_size: Sequence[int] | None = None,
    global_offset: Sequence[int] | None = None,
) -> Tensor:
    """`dropout(softmax(query @ key.mT * scale + attn_mask)) @ value`. Backward keeps neither weights nor mask.

    A drop-in for torch's function of this name, which it calls at `dropout_p = 0`, and on a GPU unless it is given a
    key, generator or window.

    Args:
        query: `[..., heads, L, E]`, in float32, float64, float16 or bfloat16.
        key: `[..., heads, S, E]`.
        value: `[..., heads, S, Ev]`.
        attn_mask: Broadcasts to the weights, `[..., heads, L, S]`. Bool, true where a query may look, or added.
        dropout_p: The probability of dropping a weight, in [0, 1]. Pass 0 in eval.
        is_causal: Whether query i sees only keys 0 to i.
        scale: Multiplies the scores; `1 / sqrt(E)` by default.
        enable_gqa: Lets each head of `key` and `value` serve a group of query heads.
        dropout_key: As `key` in `dropout`, applied to the weights.
        generator: As in `dropout`.
        global_size: As in `dropout`, over the weights' shape.
        global_offset: As in `dropout`, over the weights' shape.
    """
    # The op cannot tell a DTensor, and would hand these two cases to torch. By name, as the class is slow to import.
    if type(query).__name__ == "DTensor":
        if dropout_p == 0 and query.is_cpu:
            # Torch's CPU kernel takes no DTensors. At this rate ours keeps every weight, and its scale is exactly 1.
            dropout_p, dropout_key, generator = 1e-30, torch.zeros(2, dtype=torch.int64, device="cpu"), None
        elif 0 < dropout_p < 1 and not query.is_cpu and dropout_key is None and generator is None:
            # Torch's GPU kernels would give every shard the same mask.
            dropout_key = new_key(query.device)
    default_mask = dropout_key is None and generator is None and global_size is None and global_offset is None
    if default_mask and scale is None and not enable_gqa:
        return _ops.scaled_dot_product_attention.default(query, key, value, attn_mask, dropout_p, is_causal)
    return _ops.scaled_dot_product_attention.default(
        query,
        key,
        value,
        attn_mask,
        dropout_p,
        is_causal,
        scale=scale,
        enable_gqa=enable_gqa,
        dropout_key=dropout_key,
        generator=generator,
        global_size=global_size,
        global_offset=global_offset,
    )
