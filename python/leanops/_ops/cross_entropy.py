"""`leanops.cross_entropy`."""

# mypy: warn-return-any=False

from torch import Tensor

from leanops._ops.description import Elements, Local, Op, Result
from leanops._ops.front import front, ops


@front
def cross_entropy(
    logits: Tensor, target: Tensor, *, ignore_index: int = -100, reduction: str = "mean", label_smoothing: float = 0.0
) -> Tensor:
    """torch's cross entropy of `logits.float()`, without that copy. The loss is float32, or float64 for float64.

    Args:
        logits: `[..., classes]`, in float32, float64, float16 or bfloat16. Unlike in torch, the classes come last.
        target: `[...]`, the int64 class of each row.
        ignore_index: A target whose row has no loss and no gradient, and is left out of the mean.
        reduction: "none", "mean" or "sum".
        label_smoothing: The share of each label that is spread over all classes, in [0, 1].
    """
    if ignore_index == -100 and reduction == "mean" and label_smoothing == 0:
        return ops.cross_entropy.default(logits, target)
    return ops.cross_entropy.default(
        logits, target, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
    )


# On DTensors the private op gives each row's loss, and torch reduces those.
OP = Op(
    cross_entropy,
    roles={"logits": Elements(), "target": Elements(), "grad": Elements(), "softmax_stats": Local()},
    references=["logits"],
    whole=[-1],
    results=[Result(like="target"), Local()],
    row_major_gradients=True,
)
