"""`leanops.dropout_mask`."""

# mypy: warn-return-any=False

from collections.abc import Sequence

from torch import Tensor

from leanops._ops.description import Key, Op, Result
from leanops._ops.front import front, ops, untraced


@front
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
    return ops.dropout_mask.default(
        untraced(size),
        p,
        key,
        shared_dims=shared_dims,
        global_size=untraced(global_size),
        global_offset=untraced(global_offset),
    )


OP = Op(
    dropout_mask,
    roles={"key": Key()},
    references=["key"],
    whole=[0],
    results=[Result(shape=lambda arguments: arguments["size"])],
)
