"""Registers a function as the rule that an op follows on DTensors."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.distributed.tensor import DTensor

from leanops.distributed._shortcut import follow

_Rule = TypeVar("_Rule", bound=Callable[..., object])

_library = torch.library.Library("leanops", "IMPL")


def rule(*names: str, remember: bool = True) -> Callable[[_Rule], _Rule]:
    """Decorates the rule of these ops, which takes the op and then its arguments.

    If `remember`, later calls of the same kind skip the rule; `follow` says what that asks of it.
    """

    def register(function: _Rule) -> _Rule:
        def dispatch(cls: type, op: Any, types: object, args: Sequence[object], kwargs: dict[str, object]) -> object:
            return follow(function, op, args) if remember else function(op, *args, **kwargs)

        for name in names:
            torch.library.register_torch_dispatch(f"leanops::{name}", DTensor, dispatch, lib=_library)
        return function

    return register
