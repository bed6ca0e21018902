"""`leanops.lora_linear`."""

# mypy: warn-return-any=False

from collections.abc import Sequence

from torch import Generator, Tensor

from leanops._ops.description import Elements, Key, Matrix, Op, Result, Vector
from leanops._ops.front import front, ops, untraced


@front
def lora_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    down: Tensor,
    up: Tensor,
    scale: float = 1.0,
    p: float = 0.0,
    training: bool = True,
    *,
    key: Tensor | None = None,
    generator: Generator | None = None,
    global_size: Sequence[int] | None = None,
    global_offset: Sequence[int] | None = None,
) -> Tensor:
    """`linear(x, weight, bias) + scale * dropout(x) @ down.T @ up.T` as one autograd node, which saves no dropped x.

    `bias`, `down` and `up` are rounded to the dtype of the first matmul, which the result has too.

    Args:
        x: `[..., in]`, in float32, float64, float16 or bfloat16.
        weight: `[out, in]`, of x's dtype unless autocast is on.
        bias: `[out]`, or None.
        down: `[rank, in]`, of any of those dtypes.
        up: `[out, rank]`, likewise.
        scale: Multiplies the adapter's term.
        p: The probability of dropping an element of the adapter's input, in [0, 1].
        training: If false, nothing is dropped.
        key: As in `dropout`, which drops the same elements of x for the same key.
        generator: As in `dropout`.
        global_size: As in `dropout`, over x's shape.
        global_offset: As in `dropout`, over x's shape.
    """
    if key is None and generator is None and global_size is None and global_offset is None:
        return ops.lora_linear.default(x, weight, bias, down, up, scale, p, training)
    return ops.lora_linear.default(
        x,
        weight,
        bias,
        down,
        up,
        scale,
        p,
        training,
        key=key,
        generator=generator,
        global_size=untraced(global_size),
        global_offset=untraced(global_offset),
    )


# It has no private op. On DTensors it is `dropout` and torch's matmuls.
OP = Op(
    lora_linear,
    roles={"x": Elements(), "weight": Matrix(), "bias": Vector(), "down": Matrix(), "up": Matrix(), "key": Key()},
    whole=[-1],
    results=[Result(like="x")],
    drops_if=["p", "training"],
)
