"""Captures the function behind transformers' `loss_function`, as if it were a block."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from leanops._convert import methods
from leanops._convert.capture import runner
from leanops._convert.state import state_of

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
    if getattr(function, "__module__", None) != _HOME:
        return function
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
    if not torch.compiler.is_compiling() and state_of(self) is not None:
        function = fused_loss(self, function)
    return function(*args, **kwargs)


class _WithStockLoss:
    """The model, without its `_loss_function`."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def __getattr__(self, name: str) -> Any:
        if name == "_loss_function":
            raise AttributeError(name)
        return getattr(self.model, name)
