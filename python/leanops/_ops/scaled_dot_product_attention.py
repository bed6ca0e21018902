"""`leanops.scaled_dot_product_attention`."""

# mypy: warn-return-any=False

import math
from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from leanops._ops.description import Arguments, Broadcast, Elements, Key, Local, Op, Result
from leanops._ops.front import front, ops, untraced


@front
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    dropout_key: Tensor | None = None,
    generator: Generator | None = None,
    global_size: Sequence[int] | None = None,
    global_offset: Sequence[int] | None = None,
    prefer_flash: bool = False,
) -> Tensor:
    """`dropout(softmax(query @ key.mT * scale + attn_mask)) @ value`. Backward keeps neither weights nor mask.

    A drop-in for torch's function of this name, which it calls at `dropout_p = 0`. On a GPU it also does so, with
    torch's mask, for what our flash kernels do not support (float32, wide heads, GPUs before Ampere) if it is given no
    key, generator or window.

    Args:
        query: `[..., heads, L, E]`, in float32, float64, float16 or bfloat16.
        key: `[..., heads, S, E]`.
        value: `[..., heads, S, Ev]`.
        attn_mask: Broadcasts to the weights, `[..., heads, L, S]`. Bool, true where a query may look, or added.
        dropout_p: The probability of dropping a weight, in [0, 1]. Pass 0 in eval.
        is_causal: Whether query i sees only keys 0 to i.
        scale: Multiplies the scores; `1 / sqrt(E)` by default.
        enable_gqa: Lets a group of query heads share each head of `key` and `value` (GQA).
        dropout_key: As `key` in `dropout`, applied to the weights.
        generator: As in `dropout`.
        global_size: As in `dropout`, over the weights' shape.
        global_offset: As in `dropout`, over the weights' shape.
        prefer_flash: Runs our flash kernels without dropout too, where they fit. A new length then costs no planning.
    """
    default_mask = dropout_key is None and generator is None and global_size is None and global_offset is None
    if default_mask and scale is None and not (enable_gqa or prefer_flash):
        return ops.scaled_dot_product_attention.default(query, key, value, attn_mask, dropout_p, is_causal)
    return ops.scaled_dot_product_attention.default(
        query,
        key,
        value,
        attn_mask,
        dropout_p,
        is_causal,
        scale=scale,
        enable_gqa=enable_gqa,
        dropout_key=dropout_key,
        generator=generator,
        global_size=untraced(global_size),
        global_offset=untraced(global_offset),
        **({"prefer_flash": True} if prefer_flash else {}),
    )


class DeviceFacts(NamedTuple):
    """All that the choice of attention's kernel knows of a device."""

    is_cpu: bool
    has_flash_kernels: bool


@cache
def device_facts(device: torch.device) -> DeviceFacts:
    """Python learns of a device only here, so a test can give a CPU the graphs of a GPU."""
    return DeviceFacts(device.type == "cpu", ops._has_flash_attention.default(device))


def attention_kernel(
    device: torch.device, dtype: torch.dtype, width: int, value_width: int, p: float = 0.0, is_decomposed: bool = False
) -> str:
    """Names the kernel for a converted model's attention: "torch", or our "cpu", "flash", "blockwise" or "math"."""
    return ops._attention_kernel.default(*device_facts(device), dtype, width, value_width, p, is_decomposed)


def _flops(shapes: Arguments, *, by_query_width: int, by_value_width: int) -> int:
    """Counts the FLOPs of so many matmuls with the weights. As torch counts its own, hidden keys save nothing."""
    *rows, query_width = shapes["query"]
    length, value_width = shapes["value"][-2:]
    if padded_lengths := shapes.get("padded_lengths"):  # Shapes do not say how long the sequences are.
        rows, length = [shapes["query_offsets"][0] - 1, rows[1], padded_lengths[0]], padded_lengths[1]
    count: int = 2 * math.prod(rows) * length * (by_query_width * query_width + by_value_width * value_width)
    return count


OP = Op(
    scaled_dot_product_attention,
    roles={
        "query": Elements(),
        "key": Broadcast(),
        "value": Broadcast(),
        "attn_mask": Broadcast(),
        "padding": Broadcast(),
        "dropout_key": Key(mask_shape=lambda arguments: [*arguments["query"].shape[:-1], arguments["key"].size(-2)]),
        "grad": Elements(),
        "output": Elements(),
        "logsumexp": Local(),
        **dict.fromkeys(["query_offsets", "key_offsets", "query_starts", "key_starts"], Local()),
    },
    references=["query"],
    whole=[-2, -1],
    results=[
        Result(like="query", shape=lambda arguments: [*arguments["query"].shape[:-1], arguments["value"].size(-1)]),
        Local(),
    ],
    gradient_names={"mask": "attn_mask"},
    drops_if=["dropout_p"],
    flops={
        "_scaled_dot_product_attention": partial(_flops, by_query_width=1, by_value_width=1),
        # The scores again, then the gradients of query and key; and those of the weights and value.
        "_scaled_dot_product_attention_backward": partial(_flops, by_query_width=3, by_value_width=2),
    },
)
