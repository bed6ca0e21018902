"""`leanops.norm`."""

# mypy: warn-return-any=False

import torch
from torch import Tensor

from leanops._ops.description import Elements, Local, Op, Result, Vector
from leanops._ops.front import front, ops


@front
def norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    norm: str = "layer",
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """The LayerNorm or RMSNorm of x over its last dimension. Backward keeps x itself, and no copy.

    Args:
        x: A float32, float64, float16 or bfloat16 tensor.
        weight: Scales the normed rows; 1-D, along x's last dimension.
        bias: Shifts them; of the same shape.
        norm: "layer" for LayerNorm, or "rms" for RMSNorm.
        eps: Added to the variance or the mean square.
        weight_offset: Added to the weight in float32. Gemma's is 1.
        out_dtype: The result's dtype, if not x's.
    """
    if norm == "layer" and eps == 1e-5 and weight_offset == 0 and out_dtype is None:
        return ops.norm.default(x, weight, bias)
    return ops.norm.default(x, weight, bias, norm=norm, eps=eps, weight_offset=weight_offset, out_dtype=out_dtype)


OP = Op(
    norm,
    roles={"x": Elements(), "weight": Vector(), "bias": Vector(), "grad": Elements(), "rstd_mean": Local()},
    references=["x"],
    whole=[-1],
    results=[Result(like="x"), Local()],
    row_major_gradients=True,
)
