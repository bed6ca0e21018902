"""`leanops.linear_cross_entropy`."""

# mypy: warn-return-any=False

import math

from torch import Tensor

from leanops._ops.description import Arguments, Elements, Local, Matrix, Op, Result, Vector
from leanops._ops.front import front, ops


@front
def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """The cross entropy of `z = scale * linear(x, weight, bias)`, with only a slice of `z` in memory at a time.

    The loss is float32, or float64 for float64. To skip the GEMMs of ignored rows, a large call waits for the GPU once.

    Args:
        x: `[..., in]`, in float32, float64, float16 or bfloat16.
        weight: `[classes, in]`, of x's dtype unless autocast is on.
        target: `[...]`, the int64 class of each row.
        bias: `[classes]`.
        ignore_index: A target whose row has no loss and no gradient, and is left out of the mean.
        reduction: "none", "mean" or "sum".
        label_smoothing: The share of each label that is spread over all classes, in [0, 1].
        scale: Multiplies the logits, as the inverse of a temperature does.
        softcap: If given, the logits are `softcap * tanh(z / softcap)`.
    """
    return ops.linear_cross_entropy.default(
        x,
        weight,
        target,
        bias,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        scale=scale,
        softcap=softcap,
    )


def _flops(shapes: Arguments) -> int:
    rows = shapes["target"] if shapes["counted_rows"] is None else shapes["counted_rows"]
    gemms = 1 + shapes.get("for_x", 0) + shapes.get("for_weight", 0)
    return 2 * gemms * math.prod(rows) * math.prod(shapes["weight"])


_WITH_GRADIENTS = "_linear_cross_entropy_with_gradients"

# On DTensors it is torch's matmul, and then `cross_entropy`.
OP = Op(
    linear_cross_entropy,
    roles={
        "x": Elements(),
        "weight": Matrix(),
        "target": Elements(),
        "bias": Vector(),
        "counted_rows": Local(),
        "grad": Elements(),
    },
    whole=[-1],
    results=[Result(like="target")],
    flops={"_linear_cross_entropy": _flops, _WITH_GRADIENTS: _flops},
    more_private_ops=[_WITH_GRADIENTS],
    dtensor_refusal="a graph that was traced on ordinary tensors cannot take DTensors",
)
