"""`leanops.cudnn_dropout`."""

# mypy: warn-return-any=False

from torch import Tensor

from leanops._cudnn_dropout_state import CudnnDropoutState
from leanops._ops.description import Op
from leanops._ops.front import front, ops


@front
def cudnn_dropout(
    x: Tensor, p: float = 0.5, training: bool = True, *, state: "CudnnDropoutState | None" = None
) -> Tensor:
    """Dropout by cuDNN, with cuDNN's own mask. Backward keeps one bit an element. CPU tensors take our kernel.

    Args:
        x: A float32, float64, float16 or bfloat16 tensor.
        p: The probability of dropping an element, in [0, 1].
        training: If false, `x` itself is returned, as it is for `p = 0`.
        state: The random stream to go on with. Without it, each call seeds cuDNN from torch's CPU generator, which
            is slower but works under checkpointing.
    """
    if state is None:
        return ops.cudnn_dropout.default(x, p, training)
    return ops.cudnn_dropout.default(x, p, training, state=state)


OP = Op(
    cudnn_dropout,
    drops_if=["p", "training"],
    more_private_ops=["_cudnn_dropout_replay", "_cudnn_dropout_with_seed", "_cudnn_dropout_with_state"],
    dtensor_refusal="x must not be a DTensor, as cuDNN's mask cannot be split; use leanops.dropout",
)
