"""Whether a module is fusible: known, unhooked, unpatched and unquantised, so that an op may do its work.

Hooks and adapters come and go, so fused layers ask on every call, and the `is_` functions must stay cheap.
"""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrize import is_parametrized

from leanops._convert import methods
from leanops._convert.capture.checkpoints import HOOKED, as_in_forward
from leanops._convert.layers import dropout
from leanops._convert.state import replacement_of
from leanops._patches import Original, is_intact, originals
from leanops._torch.modules import ORDINARY_TENSORS, weight_and_bias
from leanops.nn import Dropout

ACTIVATIONS: dict[object, str] = {nn.ReLU: "relu", F.relu: "relu", F.gelu: "gelu", nn.SiLU: "silu", F.silu: "silu"}
"""The `activation` argument for each class or function."""
REPLACED: dict[type, tuple[Original, ...]] = {
    cls: originals(cls, "forward") + originals(F, name)
    for cls, name in {
        nn.Linear: "linear",
        nn.LayerNorm: "layer_norm",
        nn.ReLU: "relu",
        nn.GELU: "gelu",
        nn.SiLU: "silu",
    }.items()
} | {Dropout: originals(Dropout, "forward")}
"""The code that does not run when an op does the work of a module of each class."""


def is_unhooked(module: nn.Module, is_unpatched: bool = True) -> bool:
    """Whether calling the module would run the code that leanops knows for its class, and nothing else."""
    unhooked = is_unpatched and methods.is_unhooked(module) and is_intact(REPLACED.get(type(module), ()))
    return True if unhooked and not HOOKED else as_in_forward(module, unhooked)


def is_linear(module: Any) -> bool:
    """Quantisers and tensor parallelism can keep the class, and put a tensor subclass in the weight's place."""
    return type(module) is nn.Linear and is_unhooked(module) and type(weight_and_bias(module)[0]) in ORDINARY_TENSORS


def is_norm(module: Any) -> bool:
    """The fused norm needs a weight, along the last dimension alone."""
    if type(module) is not nn.LayerNorm or not is_unhooked(module):
        return False
    weight, _ = weight_and_bias(module)
    return type(weight) in ORDINARY_TENSORS and weight.dim() == 1


def is_dropout(module: Any) -> bool:
    """A converted `nn.Dropout`, or one of ours. The fused ops share no dimensions."""
    if isinstance(module, nn.Dropout) and replacement_of(module) is not None:
        return is_unhooked(module, not dropout.is_patched(module)) and not isinstance(module.p, Tensor)
    return type(module) is Dropout and is_unhooked(module) and not module.shared_dims


def activation_name(activation: Any) -> str | None:
    """The fused op's name for a fusible activation, which may be a module or a function."""
    if not isinstance(activation, nn.Module):
        return ACTIVATIONS.get(activation) if activation in (F.relu, F.gelu, F.silu) else None
    if not is_unhooked(activation):
        return None
    if type(activation) is nn.GELU:
        return "gelu_tanh" if activation.approximate == "tanh" else "gelu"
    return ACTIVATIONS.get(type(activation))


def fallback_reason(part: Any) -> str | None:
    """Why a linear layer, norm, dropout or activation is not fusible, if it is not."""
    if is_linear(part) or is_norm(part) or is_dropout(part) or activation_name(part):
        return None
    if not isinstance(part, nn.Module):
        return f"leanops has no kernel for {getattr(part, '__name__', type(part).__name__)}"
    replacement = replacement_of(part)
    if not is_unhooked(part, replacement is None or not replacement.is_patched(part)):
        return "its code has been patched" if methods.is_unhooked(part) else "it has hooks"
    if replacement is not None and is_parametrized(part):
        return "it is parametrised"
    if type(part) is nn.Linear:
        return f"its weight is a {type(part.weight).__name__}"
    if type(part) in (nn.LayerNorm, Dropout) or replacement is not None:
        return f"the fused ops do not compute {part}"
    return f"it is a {type(part).__module__}.{type(part).__name__}"
