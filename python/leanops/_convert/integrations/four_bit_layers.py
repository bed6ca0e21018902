"""Where bitsandbytes' `Linear4bit` keeps its weights, for a plan to read them."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from leanops._convert.capture.integration import FourBitLayer
from leanops._patches import home_of
from leanops._torch.capture import without_dispatch_modes
from leanops._torch.modules import own_parameter

_GEMM_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_LEVELS, _USUAL_BLOCK, _BLOCKS_IN_A_GROUP = 16, 64, 256


def describe(layer: Any) -> FourBitLayer | None:
    """None unless the layer's `forward` would only cast, multiply and add its bias."""
    settings, bias = vars(layer), own_parameter(layer, "bias")
    state, dtype = getattr(own_parameter(layer, "weight"), "quant_state", None), settings.get("compute_dtype")
    # At its first call, a layer may choose its dtype, and cast its bias for good.
    if state is None or not settings.get("compute_type_is_set") or dtype not in _GEMM_DTYPES:
        return None
    if (bias is not None and bias.dtype != dtype) or state.shape != (shape := (layer.out_features, layer.in_features)):
        return None
    if state.nested and state.state2.blocksize != _BLOCKS_IN_A_GROUP:
        return None
    # To infer on the CPU, it may repack its weight for a kernel of its own.
    stays_packed = state.absmax.is_cuda or (state.absmax.is_cpu and layer.training)
    if not stays_packed or vars(state).get("packing_format_for_cpu"):
        return None
    if not home_of(sys.modules["bitsandbytes"].matmul_4bit).startswith("bitsandbytes."):
        return None
    return FourBitLayer(_tensors_of, shape, state.blocksize, dtype, state.nested, bias is not None)


def _tensors_of(layer: Any) -> tuple[Tensor | None, ...]:
    weight, bias = own_parameter(layer, "weight"), own_parameter(layer, "bias")
    state = weight.quant_state
    packed, levels = weight.as_subclass(Tensor), _levels_of(state.quant_type, state.absmax.device)
    if not state.nested:
        return packed, levels, state.absmax.float(), None, None, None, bias
    groups = state.state2
    return packed, levels, state.absmax, groups.code.float(), groups.absmax.float(), state.offset.float(), bias


@functools.cache
def _levels_of(kind: str, device: torch.device) -> Tensor:
    """Its kernels have these built in and ignore the layer's copy, so one of them decodes each code."""
    functional = sys.modules["bitsandbytes"].functional
    with torch.inference_mode(False), without_dispatch_modes():
        codes = torch.arange(_USUAL_BLOCK, dtype=torch.uint8, device=device).view(-1, 2) % _LEVELS
        scale = torch.ones(1, dtype=torch.float32, device=device)
        options = {"blocksize": _USUAL_BLOCK, "quant_type": kind, "dtype": torch.float32}
        state = functional.QuantState(scale, shape=torch.Size([1, _USUAL_BLOCK]), **options)
        decoded: Tensor = functional.dequantize_4bit(codes[:, :1] * _LEVELS + codes[:, 1:], state)
        return decoded.flatten()[:_LEVELS].cpu().to(device, copy=True)  # The wait makes it safe on any stream.
