"""`leanops.value`."""

# mypy: warn-return-any=False

from collections.abc import Sequence

import torch
from torch import Tensor

from leanops._ops.description import Elements, Op, Result
from leanops._ops.front import front, ops


@front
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
        return ops.value.default(data, batch_shape)
    return ops.value.default(data, batch_shape, dtype=dtype)


OP = Op(
    value,
    roles={"data": Elements()},
    references=["data"],
    results=[Result(shape=lambda arguments: [*arguments["batch_shape"], *arguments["data"].shape])],
)
