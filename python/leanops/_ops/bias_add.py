"""`leanops.bias_add`."""

# mypy: warn-return-any=False

from torch import Tensor

from leanops._ops.description import Elements, Op, Result, Vector
from leanops._ops.front import front, ops


@front
def bias_add(x: Tensor, bias: Tensor, dim: int = -1, *, backend: str = "auto") -> Tensor:
    """Adds a bias along one dimension. The result has x's dtype.

    Args:
        x: A float32, float64, float16 or bfloat16 tensor.
        bias: 1-D, as long as `x` is along `dim`, in any of those dtypes.
        dim: The dimension that the bias runs along.
        backend: "native" for our kernel, which "auto" also means, or "cublas". On the CPU all three are native.
    """
    if backend == "auto":
        return ops.bias_add.default(x, bias, dim)
    return ops.bias_add.default(x, bias, dim, backend=backend)


OP = Op(
    bias_add,
    roles={"x": Elements(), "bias": Vector(along="dim"), "grad": Elements()},
    references=["x", "grad"],
    results=[Result(like="x")],
)
