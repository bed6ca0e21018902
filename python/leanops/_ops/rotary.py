"""`leanops.rotary`."""

# mypy: warn-return-any=False

from torch import Tensor

from leanops._ops.description import Broadcast, Elements, Op, Result
from leanops._ops.front import front, ops


@front
def rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> tuple[Tensor, Tensor]:
    """Query and key with their first R channels rotated in pairs (RoPE). Each keeps its dtype and memory order.

    Args:
        query: `[..., heads, L, E]`, in float32, float64, float16 or bfloat16.
        key: The same, with any number of heads.
        cos: `[L, R]`, or of query's rank with one head. R is even and at most E.
        sin: Of the shape of cos.
        interleaved: Pairs channel 2i with 2i + 1, rather than i with i + R / 2.
    """
    if not interleaved:
        return ops.rotary.default(query, key, cos, sin)
    return ops.rotary.default(query, key, cos, sin, interleaved=interleaved)


# The private op is its own backward. No head depends on another, so key's need not be divided as query's are.
OP = Op(
    rotary,
    roles={"query": Elements(), "key": Elements(), "cos": Broadcast(), "sin": Broadcast()},
    references=["query"],
    whole=[-1],
    results=[Result(like="query"), Result(like="key")],
)
