"""Whether a module is plain: known, unhooked and unquantised, so that an op may do its work without calling it.

Hooks and adapters come and go, so fused blocks ask on every call, and the `is_` functions must stay cheap.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from leanops._torch.modules import fake_tensor_types
from leanops._torch.modules import is_unhooked as is_unhooked
from leanops.nn import Dropout

# The files that import transformers add its classes to these tables.
LINEARS: dict[type, bool] = {nn.Linear: False}
"""Whether each kind of linear layer stores its weight transposed."""
NORMS: dict[type, tuple[str, str]] = {nn.LayerNorm: ("layer", "eps")}
"""The `norm` argument for each kind of norm, and the attribute that holds its epsilon."""
ACTIVATIONS: dict[object, str] = {nn.ReLU: "relu", F.relu: "relu", F.gelu: "gelu", nn.SiLU: "silu", F.silu: "silu"}
"""The `activation` argument for each class or function."""

ORDINARY_TENSORS = (nn.Parameter, Tensor, *fake_tensor_types())
"""`torch.func` puts tensors in the parameters' places, and `torch.export` fake ones."""


def is_linear(module: Any) -> bool:
    """Quantisers and tensor parallelism can keep the class, and put a tensor subclass in the weight's place."""
    return type(module) in LINEARS and is_unhooked(module) and type(module.weight) in ORDINARY_TENSORS


def is_norm(module: Any) -> bool:
    """The fused norm needs a weight, along the last dimension alone."""
    if type(module) not in NORMS or not is_unhooked(module):
        return False
    weight = module.weight
    return type(weight) in ORDINARY_TENSORS and weight.dim() == 1


def is_dropout(module: Any) -> bool:
    """The fused ops share no dimensions."""
    return type(module) is Dropout and is_unhooked(module) and not module.shared_dims


def activation_name(activation: Any) -> str | None:
    """The fused op's name for a plain activation, which may be a module or a function."""
    if not isinstance(activation, nn.Module):
        return ACTIVATIONS.get(activation) if activation in (F.relu, F.gelu, F.silu) else None
    if not is_unhooked(activation):
        return None
    if type(activation) is torch.nn.GELU:
        return "gelu_tanh" if activation.approximate == "tanh" else "gelu"
    return ACTIVATIONS.get(type(activation))


def obstacle(part: Any) -> str | None:
    """Why a linear layer, norm, dropout or activation is not plain, if it is not."""
    if is_linear(part) or is_norm(part) or is_dropout(part) or activation_name(part):
        return None
    if not isinstance(part, nn.Module):
        return f"leanops has no kernel for {getattr(part, '__name__', type(part).__name__)}"
    if not is_unhooked(part):
        return "it has hooks"
    if type(part) in LINEARS:
        return f"its weight is a {type(part.weight).__name__}"
    if type(part) in NORMS or type(part) is Dropout:
        return f"the fused ops do not compute {part}"
    return f"it is a {type(part).__module__}.{type(part).__name__}"
