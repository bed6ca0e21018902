"""`leanops.varlen_attention`."""

# mypy: warn-return-any=False

from collections.abc import Sequence

from torch import Generator, Tensor

from leanops._ops.description import Op
from leanops._ops.front import front, ops


@front
def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_q: int,
    max_k: int,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    window: Sequence[int] | None = None,
    scale: float | None = None,
    dropout_key: Tensor | None = None,
    generator: Generator | None = None,
) -> Tensor:
    """Attention within each sequence of a batch that has no padding. It returns `[tokens, heads, Ev]`.

    Args:
        query: `[tokens, heads, E]`, in float32, float64, float16 or bfloat16.
        key: `[key tokens, key heads, E]`. Its heads divide query's (GQA).
        value: `[key tokens, key heads, Ev]`.
        cu_seqlens_q: int32 offsets, from 0 to the number of tokens. Sequence b has the rows from entry b to the next.
        cu_seqlens_k: The same for key and value.
        max_q: At least the length of the longest sequence of queries.
        max_k: The same for keys.
        dropout_p: The probability of dropping a weight, in [0, 1]. Pass 0 in eval.
        is_causal: Whether query i of a sequence sees only its keys 0 to i.
        window: `(left, right)`: query i sees only the keys from `i - left` to `i + right`. A side of -1 has no limit.
        scale: Multiplies the scores; `1 / sqrt(E)` by default.
        dropout_key: As `key` in `dropout`, applied to the weights `[sequences, heads, max_q, max_k]`.
        generator: As in `dropout`.
    """
    arguments = query, key, value, cu_seqlens_q, cu_seqlens_k, max_q, max_k, dropout_p, is_causal
    if window is None and scale is None and dropout_key is None and generator is None:
        return ops.varlen_attention.default(*arguments)
    return ops.varlen_attention.default(
        *arguments, window=window, scale=scale, dropout_key=dropout_key, generator=generator
    )


# Its private ops are those of `scaled_dot_product_attention`.
OP = Op(varlen_attention, drops_if=["dropout_p"])
