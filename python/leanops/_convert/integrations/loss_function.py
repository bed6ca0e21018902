"""Captures the function behind transformers' `loss_function`, as if it were a block."""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from leanops._convert import methods
from leanops._convert.capture import runner
from leanops._convert.dropout.mode import Scope, is_routing
from leanops._convert.logits.tensor import LazyLogits
from leanops._convert.state import state_of
from leanops._patches import home_of, is_native
from leanops._torch import routing

_HOME = "transformers.loss.loss_utils"
"""Where the losses of language models and classifiers are. The others, such as detection's, have little to fuse."""
_SHARED_LOSS = "fixed_cross_entropy"


class LossFunction(nn.Module):
    """It is no part of the model, and so has no name there."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


_fused: weakref.WeakKeyDictionary[nn.Module, dict[object, Callable[..., Any]]] = weakref.WeakKeyDictionary()


def fused_loss(model: nn.Module, function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that computes the same as this one of the model's."""
    known = _fused.setdefault(model, {})
    if function not in known:
        block = LossFunction(function)
        runner.attach([block], {block: "model.loss_function"}, {})
        # Not by a call of the module, which global hooks would see.
        known[function] = functools.update_wrapper(functools.partial(block.forward), function)
    return known[function]


def wrap(model: nn.Module) -> None:
    """The property `loss_function` returns the instance's `_loss_function`, if it has one. Its setter replaces ours."""
    if getattr(type(model).loss_function.fget, "__module__", "").startswith("transformers."):
        methods.bind(model, "_loss_function", _loss_function)


def _loss_function(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    function = type(self).loss_function.fget(_WithStockLoss(self))
    if torch.compiler.is_compiling() or state_of(self) is None or getattr(function, "__module__", None) != _HOME:
        return function(*args, **kwargs)
    logits = args[0] if args else kwargs.get("logits")
    capped = getattr(routing.top_mode().watcher, "capped", None) if is_routing() else None
    with Scope(None):
        if capped is not None and _is_unpatched(function) and (alias := capped.stand_in(logits)) is not None:
            return function(alias, *args[1:], **{name: x for name, x in kwargs.items() if name != "logits"})
        if type(logits) is LazyLogits:  # They find the loss themselves.
            return function(*args, **kwargs)
    return fused_loss(self, function)(*args, **kwargs)


def _is_unpatched(function: Callable[..., Any]) -> bool:
    """Without `lazy_logits`, no code but transformers' own may meet a lazy tensor."""
    home = sys.modules[_HOME]
    return home_of(function) == _HOME and hasattr(home, _SHARED_LOSS) and is_native(home, _SHARED_LOSS)


class _WithStockLoss:
    """The model, without its `_loss_function`."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def __getattr__(self, name: str) -> Any:
        if name == "_loss_function":
            raise AttributeError(name)
        return getattr(self.model, name)
