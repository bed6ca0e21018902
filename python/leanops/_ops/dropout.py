"""`leanops.dropout` and `leanops.dropout_`."""

# mypy: warn-return-any=False

from collections.abc import Sequence
from dataclasses import replace

from torch import Generator, Tensor

from leanops._ops.description import Dims, Elements, Key, Op, Result
from leanops._ops.front import front, ops, untraced


@front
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
        return ops.dropout.default(x, p, training)
    return ops.dropout.default(
        x,
        p,
        training,
        key=key,
        generator=generator,
        shared_dims=shared_dims,
        global_size=untraced(global_size),
        global_offset=untraced(global_offset),
    )


@front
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
        return ops.dropout_.default(x, p, training)
    return ops.dropout_.default(
        x,
        p,
        training,
        key=key,
        generator=generator,
        shared_dims=shared_dims,
        global_size=untraced(global_size),
        global_offset=untraced(global_offset),
    )


OP = Op(
    dropout,
    roles={"x": Elements(), "key": Key(), "shared_dims": Dims()},
    references=["x"],
    results=[Result(like="x")],
    drops_if=["p", "training"],
    # torch's dropout does, and `nn.Dropout` must be able to replace it.
    takes_strided_nested=True,
)
IN_PLACE = replace(OP, function=dropout_)
