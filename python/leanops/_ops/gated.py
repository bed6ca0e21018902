"""`leanops.gated`."""

# mypy: warn-return-any=False

from collections.abc import Sequence

from torch import Generator, Tensor

from leanops._ops.description import Elements, Key, Op, Result
from leanops._ops.front import front, ops, untraced


@front
def gated(
    gate: Tensor,
    up: Tensor,
    p: float = 0.0,
    training: bool = True,
    *,
    activation: str = "silu",
    key: Tensor | None = None,
    generator: Generator | None = None,
    global_size: Sequence[int] | None = None,
    global_offset: Sequence[int] | None = None,
) -> Tensor:
    """`dropout(activation(gate) * up)` in one pass: SwiGLU, GeGLU and their kin. Backward keeps gate, up and the key.

    Args:
        gate: A float32, float64, float16 or bfloat16 tensor.
        up: Of gate's shape. The result has the dtype of `gate * up`.
        p: The probability of dropping an element, in [0, 1].
        training: If false, nothing is dropped.
        activation: "none", "relu", "gelu", "gelu_tanh" or "silu".
        key: As in `dropout`, which drops the same elements for the same key.
        generator: As in `dropout`.
        global_size: As in `dropout`.
        global_offset: As in `dropout`.
    """
    if key is None and generator is None and global_size is None and global_offset is None:
        if activation == "silu":
            return ops.gated.default(gate, up, p, training)
        return ops.gated.default(gate, up, p, training, activation=activation)
    return ops.gated.default(
        gate,
        up,
        p,
        training,
        activation=activation,
        key=key,
        generator=generator,
        global_size=untraced(global_size),
        global_offset=untraced(global_offset),
    )


OP = Op(
    gated,
    roles={"gate": Elements(), "up": Elements(), "key": Key(), "grad": Elements()},
    references=["gate", "up"],
    results=[Result(like="gate")],
    drops_if=["p", "training"],
)
