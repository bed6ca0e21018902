"""The parts of transformers' layers that call other libraries' kernels, or that loop. Each is one opaque call."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from leanops._convert import methods
from leanops._convert.capture.integration import INTEGRATIONS, Integration, Opaque, Result
from leanops._patches import home_of


def _attention(query: Tensor, value: Tensor, dtype: torch.dtype) -> Result:
    batch, heads, length, _ = query.shape
    return Result((batch, length, heads, value.shape[-1]), dtype)


def _flash_attention(
    _function: object, _module: object, query: Tensor, key: Tensor, value: Tensor, /, *_: object, **__: object
) -> tuple[Result, None]:
    dtype, device = query.dtype, query.device.type
    if dtype == torch.float32 and torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
    if dtype.itemsize != 2 or key.shape[-1] != value.shape[-1]:
        raise NotImplementedError
    return _attention(query, value, dtype), None


def _flex_attention(
    _function: object, _module: object, query: Tensor, _key: Tensor, value: Tensor, /, *_: object, **__: object
) -> tuple[Result, Result | None]:
    """The second result is the logsumexp."""
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else query.dtype
    return _attention(query, value, dtype), None if query.is_cpu else Result(query.shape[:-1], value.dtype)


def _delta_rule(
    _function: object, query: Tensor, _key: Tensor, value: Tensor, /, *, output_final_state: bool = False, **_: object
) -> tuple[Result, None]:
    if output_final_state:
        raise NotImplementedError
    return Result(value.shape, query.dtype), None


def _experts(_module: object, x: Tensor, /, *_: Tensor) -> Result:
    if not x.is_contiguous():
        raise NotImplementedError
    return Result(x.shape, x.dtype)


_FUNCTIONS = {
    "flash_attention_forward": Opaque("flash attention", _flash_attention, may_draw=True),
    "flex_attention_forward": Opaque("flex attention", _flex_attention),
    "torch_chunk_gated_delta_rule": Opaque("gated delta rule", _delta_rule),
    "torch_recurrent_gated_delta_rule": Opaque("gated delta rule", _delta_rule),
}


class ForeignKernels(Integration):
    """Knows them by their names in transformers."""

    def opaque(self, callee: Any) -> Opaque | None:
        """For attention by flash-attn or flex attention, the gated delta rule, and experts that run one by one."""
        if not isinstance(callee, nn.Module):
            opaque = _FUNCTIONS.get(getattr(callee, "__name__", ""))
            return opaque if opaque and _is_transformers(callee) else None
        if "has_gate" not in vars(callee) or home_of(type(callee).forward) != "transformers.integrations.moe":
            return None
        # The grouped and batched forms have no loop. They are traced, and get the fused gate.
        if getattr(callee.config, "_experts_implementation", None) not in (None, "eager"):
            return None
        if not _is_transformers(type(callee).forward) or "_apply_gate" in vars(callee):
            return None
        if not all(map(_is_stock_activation, callee.children())):
            return None
        is_trained = any(each.requires_grad for each in callee.parameters(recurse=False))
        return Opaque("experts", _experts, has_trained_weights=is_trained)


INTEGRATIONS.append(ForeignKernels())


def _is_transformers(function: Any) -> bool:
    """Its decorators wrap users' code too."""
    return all(home_of(each).startswith("transformers.") for each in (function, inspect.unwrap(function)))


def _is_stock_activation(module: nn.Module) -> bool:
    home = home_of(type(module).forward)
    is_stateless = next(module.parameters(), None) is None and not isinstance(module, nn.RReLU)
    is_activation = home in ("transformers.activations", "torch.nn.modules.activation") and is_stateless
    return is_activation and methods.is_unhooked(module)
