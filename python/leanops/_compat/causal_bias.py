"""Gives torch's `CausalBias` its meaning in our attention, and has every other op refuse it.

Its storage is never written. It stands for a mask only through its `__torch_function__`, which knows torch's attention
alone. Extending that method reaches `torch.ops` and Dynamo too, and costs other calls nothing.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from leanops._ops import OPS
from leanops._ops.front import ops
from leanops._ops.scaled_dot_product_attention import attention_kernel

_ATTENTION = "scaled_dot_product_attention"
_OUR_MASK = "dropout_key", "generator", "global_size", "global_offset"


def register() -> None:
    """Wraps the class's `__torch_function__`."""
    from torch.nn.attention.bias import CausalBias, CausalVariant

    stock = vars(CausalBias)["__torch_function__"].__func__
    signatures = {}
    for description in OPS:
        packet = getattr(ops, description.name)
        signatures[packet] = signatures[packet.default] = description.name, tuple(description.defaults)

    def torch_function(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> object:
        if func not in signatures:
            return stock(cls, func, types, args, kwargs)
        op, names = signatures[func]
        arguments = {**dict(zip(names, args, strict=False)), **(kwargs or {})}
        for name, argument in arguments.items():
            if isinstance(argument, CausalBias) and (op, name) != (_ATTENTION, "attn_mask"):
                raise TypeError(f"leanops.{op}: {name} must not be a CausalBias, which serves only as an attn_mask")
        bias = arguments.pop("attn_mask")
        if arguments.pop("is_causal", False):
            raise ValueError(f"leanops.{op}: is_causal must be false when attn_mask is a CausalBias")
        if bias.variant == CausalVariant.UPPER_LEFT or bias.seq_len_q == bias.seq_len_kv:
            return func(**arguments, is_causal=True)
        return _lower_right_sdpa(bias, **arguments)

    CausalBias.__torch_function__ = classmethod(torch_function)  # type: ignore[assignment, method-assign]


def _may_run_flash_kernel(query: Tensor, value: Tensor) -> bool:
    dtype = torch.bfloat16 if torch.is_autocast_enabled("cuda") and query.dtype == torch.float32 else query.dtype
    if torch.compiler.is_compiling():  # Dynamo cannot trace an op that returns a string.
        return dtype in (torch.float16, torch.bfloat16)
    has_widths = query.dim() > 0 and value.dim() > 0
    return has_widths and attention_kernel(query.device, dtype, query.size(-1), value.size(-1)) == "flash"


def _lower_right_sdpa(bias: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> object:
    p, asks_for_our_mask = options.get("dropout_p", 0.0), any(options.get(name) is not None for name in _OUR_MASK)
    may_be_ours = (p != 0 or options.get("prefer_flash")) and query.is_cuda and _may_run_flash_kernel(query, value)
    if query.is_cuda and not asks_for_our_mask and 0 <= p < 1 and not may_be_ours:
        # The op would hand this call to torch anyway, whose GPU kernels need no mask for it.
        stock_options = {name: option for name, option in options.items() if name not in (*_OUR_MASK, "prefer_flash")}
        return F.scaled_dot_product_attention(query, key, value, bias, **stock_options)
    everything = torch.ones(bias.seq_len_q, bias.seq_len_kv, dtype=torch.bool, device=query.device)
    seen = everything.tril_(bias.seq_len_kv - bias.seq_len_q)
    return ops.scaled_dot_product_attention.default(query, key, value, seen, **options)
