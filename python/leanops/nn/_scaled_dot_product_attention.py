"""`leanops.nn.ScaledDotProductAttention`."""

from torch import Tensor

from leanops._masks import weights_window_of
from leanops._ops.scaled_dot_product_attention import scaled_dot_product_attention
from leanops.nn._keyed import KeyedModule


class ScaledDotProductAttention(KeyedModule):
    """`leanops.scaled_dot_product_attention`, with dropout only in training.

    Args:
        p: The probability of dropping an attention weight, in [0, 1].
        portable: Draw keys on the CPU, so that one seed gives the same masks on every device. In float32 on a GPU,
            that takes a slower path than torch's fused kernels.
    """

    def __init__(self, p: float = 0.0, *, portable: bool = False) -> None:
        super().__init__()
        self._init_mask("nn.ScaledDotProductAttention", p, portable)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """Takes the arguments of the function, and returns its result."""
        size, offset = self._weights_window(query, key, value)
        return scaled_dot_product_attention(
            query,
            key,
            value,
            attn_mask,
            self.p if self.training else 0.0,
            is_causal,
            scale=scale,
            enable_gqa=enable_gqa,
            dropout_key=self._key(query),
            global_size=size,
            global_offset=offset,
        )

    def _weights_window(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[list[int] | None, list[int] | None]:
        """Places the weights in the whole batch. Attention is batch first, whatever the rest of the model is."""
        if self._shard_count == 1:
            return None, None
        return weights_window_of(query, key, value, self._shard_index, self._shard_count)

    def extra_repr(self) -> str:
        """The arguments that `print` shows."""
        return self._mask_repr()
