"""Rules for the parts of torch that exist only in Python. A call on plain tensors meets none of them."""

import torch

from leanops._compat import jagged, keys, onnx

_library = torch.library.Library("leanops", "IMPL")


def register() -> None:
    """Adds the rules to the ops, which must be loaded."""
    jagged.register(_library)
    keys.register(_library)
    onnx.register(_library)
