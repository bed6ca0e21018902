"""What a linear layer gives as an opaque call, for the integrations that make it one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from leanops._convert.capture.integration import Opaque, Result
from leanops._patches import is_intact, originals
from leanops._torch.modules import ORDINARY_TENSORS, children_of, own_parameter

_TORCHS_FORWARD = originals(nn.Linear, "forward")
_TORCHS_FUNCTION = originals(F, "linear")


def is_linear_leaf(callee: object) -> bool:
    """Whether it is an `nn.Linear` of any class that holds its own weight, and no other module."""
    return isinstance(callee, nn.Linear) and not children_of(callee) and own_parameter(callee, "weight") is not None


def has_torchs_forward(layer: nn.Module) -> bool:
    """Whether all that the layer's class does is to call `F.linear`."""
    return type(layer).forward is nn.Linear.forward and is_intact(_TORCHS_FORWARD)


def is_ordinary(callee: Any) -> bool:
    """Whether it is a linear leaf with torch's `forward`, and a weight of no tensor subclass."""
    if not is_linear_leaf(callee):
        return False
    return type(own_parameter(callee, "weight")) in ORDINARY_TENSORS and has_torchs_forward(callee)


def is_function_torchs() -> bool:
    """Whether nobody has patched `F.linear`."""
    return is_intact(_TORCHS_FUNCTION)


def opaque_linear(kind: str, layer: Any, predict: Callable[..., Result], is_row_wise: bool) -> Opaque:
    """Describes a linear leaf."""
    weight, bias = own_parameter(layer, "weight"), own_parameter(layer, "bias")
    is_trained = weight.requires_grad or (bias is not None and bias.requires_grad)
    traits = layer.in_features, layer.out_features, layer.training
    return Opaque(f"{kind} linear layer", predict, traits, is_trained, is_row_wise)


def in_inputs_dtype(layer: nn.Linear, x: Tensor, /) -> Result:
    """The result of a layer that casts back to its input's dtype."""
    if not (isinstance(x, Tensor) and x.is_floating_point() and x.dim() > 1 and x.shape[-1] == layer.in_features):
        raise NotImplementedError
    return Result((*x.shape[:-1], layer.out_features), x.dtype)


def in_autocasts_dtype(layer: nn.Linear, x: Tensor, /) -> Result:
    """The result of a layer that ends with torch's GEMM."""
    return Result(in_inputs_dtype(layer, x).shape, dtype_of_gemm(x))


def dtype_of_gemm(x: Tensor) -> torch.dtype:
    """That of torch's GEMM of x, under the present autocast."""
    device = x.device.type
    is_cast = torch.is_autocast_enabled(device) and x.dtype != torch.float64
    return torch.get_autocast_dtype(device) if is_cast else x.dtype
