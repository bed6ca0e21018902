"""`leanops.linear`."""

# mypy: warn-return-any=False

from collections.abc import Sequence

from torch import Generator, Tensor

from leanops._ops.description import Elements, Key, Matrix, Op, Result, Vector
from leanops._ops.front import front, ops, untraced


@front
def linear(
    x: Tensor,
    weight: Tensor,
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
    """`residual + dropout(activation(x @ weight.T + bias))` as one autograd node, autocast's casts included.

    The result has the residual's dtype, else the matmul's.

    Args:
        x: `[..., in]`, in float32, float64, float16 or bfloat16.
        weight: `[out, in]`, of x's dtype unless autocast is on.
        bias: `[out]`.
        residual: `[..., out]`.
        p: The probability of dropping an element, in [0, 1].
        training: If false, nothing is dropped.
        activation: "none", "relu", "gelu", "gelu_tanh" or "silu".
        key: As in `dropout`, which drops the same elements for the same key.
        generator: As in `dropout`.
        global_size: As in `dropout`, over the result's shape.
        global_offset: As in `dropout`, over the result's shape.
    """
    if key is None and generator is None and global_size is None and global_offset is None:
        if activation == "none":
            return ops.linear.default(x, weight, bias, residual, p, training)
        return ops.linear.default(x, weight, bias, residual, p, training, activation=activation)
    return ops.linear.default(
        x,
        weight,
        bias,
        residual,
        p,
        training,
        activation=activation,
        key=key,
        generator=generator,
        global_size=untraced(global_size),
        global_offset=untraced(global_offset),
    )


# It has no private op. On DTensors it is torch's matmul, and then `bias_dropout_add`.
OP = Op(
    linear,
    roles={"x": Elements(), "weight": Matrix(), "bias": Vector(), "residual": Elements(), "key": Key()},
    whole=[-1],
    results=[Result(like="x")],
    drops_if=["p", "training"],
)
