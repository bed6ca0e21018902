"""What the typed functions in front of `torch.ops.leanops` share.

Torch takes microseconds to parse keyword arguments, which shows in a small call. So each function leaves them out when
they all have their defaults.
"""

# For torch.jit.is_tracing.
# mypy: disable-error-code="attr-defined, no-untyped-call"

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from leanops._loader import load
from leanops._torch import MissingFromTorch, scripting

load()

ops = torch.ops.leanops

_Function = TypeVar("_Function", bound=Callable[..., object])


def front(function: _Function) -> _Function:
    """Decorates the public function for the op of the same name. A test holds its signature to the op's schema."""
    # Pickles then hold the public name.
    function.__module__ = "leanops"
    try:
        # TorchScript cannot compile keyword-only defaults, so it calls the op instead.
        scripting.register_builtin(function, f"leanops::{function.__name__}")
    except MissingFromTorch:
        vars(function)["__prepare_scriptable__"] = scripting.check
    return function


def untraced(sizes: Sequence[int] | None) -> Sequence[int] | None:
    """Under `torch.jit.trace` a shape holds tensors, and the tracer fails on those in these lists."""
    return [int(size) for size in sizes] if sizes is not None and torch.jit.is_tracing() else sizes
