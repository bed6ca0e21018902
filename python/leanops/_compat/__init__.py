"""Rules for the parts of torch that exist only in Python. An eager call on ordinary tensors meets none of them."""

import torch

from leanops._after_import import after_import
from leanops._compat import causal_bias, compile_cache, flops, jagged, keys, onnx, services
from leanops._torch import INDUCTOR_CONFIG

_library = torch.library.Library("leanops", "IMPL")


def register() -> None:
    """Adds the rules to the ops, which must be loaded."""
    services.register()
    jagged.register(_library)
    keys.register(_library)
    onnx.register(_library)
    # These are slow to import, and nothing can use them before that.
    after_import(INDUCTOR_CONFIG, compile_cache.register)
    after_import("torch.nn.attention.bias", causal_bias.register)
    after_import("torch.utils.flop_counter", flops.register)
