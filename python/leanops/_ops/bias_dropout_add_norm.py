"""`leanops.bias_dropout_add_norm`."""

# mypy: warn-return-any=False

from collections.abc import Sequence

import torch
from torch import Generator, Tensor

from leanops._ops.description import Elements, Key, Local, Op, Result, Vector
from leanops._ops.front import front, ops, untraced


@front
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
        return ops.bias_dropout_add_norm.default(x, bias, residual, norm_weight, norm_bias, p, training)
    return ops.bias_dropout_add_norm.default(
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
        global_size=untraced(global_size),
        global_offset=untraced(global_offset),
    )


OP = Op(
    bias_dropout_add_norm,
    roles={
        "x": Elements(),
        "bias": Vector(),
        "residual": Elements(),
        "norm_weight": Vector(),
        "norm_bias": Vector(),
        "key": Key(),
        "grad_normed": Elements(),
        "grad_copy": Elements(),
        "grad_total": Elements(),
        "total": Elements(),
        "rstd_mean": Local(),
    },
    references=["residual", "x", "total"],
    whole=[-1],
    results=[Result(like="x"), Result(like="x"), Local()],
    row_major_gradients=True,
    drops_if=["p", "training"],
)
