"""Two things that the library needs of Python, which it does not link.

It looks these ops up by name, and calls their kernels directly, past all modes. A LibTorch app has neither.
"""

import sys

import torch
from torch import Tensor

_library = torch.library.Library("leanops_python", "DEF")


def register() -> None:
    """Defines the ops."""
    _library.define("is_distributed(Tensor x) -> bool")
    _library.impl("is_distributed", _is_distributed, "CompositeExplicitAutograd")
    _library.define("start_cuda() -> ()")
    _library.impl("start_cuda", _start_cuda, "CompositeExplicitAutograd")


def _is_distributed(x: Tensor) -> bool:
    # Slow to import, and there is no DTensor before that.
    return isinstance(x, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def _start_cuda() -> None:
    """Python starts CUDA lazily, and holds a seed back until then. A call through `torch.ops` does not start it."""
    torch.cuda.init()
