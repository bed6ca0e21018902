"""`leanops.bias_dropout_add`."""

# mypy: warn-return-any=False

from collections.abc import Sequence

from torch import Generator, Tensor

from leanops._ops.description import Elements, Key, Op, Result, Vector
from leanops._ops.front import front, ops, untraced


@front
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
        return ops.bias_dropout_add.default(x, bias, residual, p, training)
    return ops.bias_dropout_add.default(
        x,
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


OP = Op(
    bias_dropout_add,
    roles={"x": Elements(), "bias": Vector(), "residual": Elements(), "key": Key(), "grad": Elements()},
    # The residual leads, so that a partial x is scattered straight to a sharded stream.
    references=["residual", "x", "grad"],
    results=[Result(like="x")],
    drops_if=["p", "training"],
)
