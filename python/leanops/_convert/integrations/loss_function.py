"""Captures the function behind transformers' `loss_function`, as if it were a block."""

import functools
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
from leanops._torch import routing

_HOME = "transformers.loss.loss_utils"
"""Where the losses of language models and classifiers are. The others, such as detection's, have little to fuse."""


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
    watcher = routing.top_mode().watcher if is_routing() else None
    with Scope(None):
        logits = args[0] if args else kwargs.get("logits")
        if (
            watcher is not None
            and watcher.capped is not None
            and (alias := watcher.capped.stand_in(logits)) is not None
        ):
            logits = alias
            args, kwargs = ((alias, *args[1:]), kwargs) if args else (args, kwargs | {"logits": alias})
        if type(logits) is LazyLogits:  # They find the loss themselves.
            return function(*args, **kwargs)
    return fused_loss(self, function)(*args, **kwargs)


class _WithStockLoss:
    """The model, without its `_loss_function`."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def __getattr__(self, name: str) -> Any:
        if name == "_loss_function":
            raise AttributeError(name)
        return getattr(self.model, name)
