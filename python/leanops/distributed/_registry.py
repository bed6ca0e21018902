"""Registers a function as the rule that an op follows on DTensors."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.distributed.tensor import DTensor

_Rule = TypeVar("_Rule", bound=Callable[..., object])

_library = torch.library.Library("leanops", "IMPL")


def rule(*names: str) -> Callable[[_Rule], _Rule]:
    """Decorates the rule of these ops, which takes the op and then its arguments."""

    def register(function: _Rule) -> _Rule:
        def dispatch(cls: type, op: Any, types: object, args: Sequence[object], kwargs: dict[str, object]) -> object:
            return function(op, *args, **kwargs)

        for name in names:
            torch.library.register_torch_dispatch(f"leanops::{name}", DTensor, dispatch, lib=_library)
        return function

    return register
