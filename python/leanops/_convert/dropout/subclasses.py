"""Subclasses of known blocks. One that only builds or shows itself differently is converted as its base is."""

import functools
from typing import Any

import torch
from torch.nn.utils.parametrize import is_parametrized

_NOT_COMPUTATION = {"extra_repr", "reset_parameters"}


def own_method(cls: type, known: type) -> str | None:
    """A method by which `cls` may compute something other than its base `known` does, if it has one."""
    own = {name for base in cls.__mro__ if base not in known.__mro__ for name in vars(base)}
    stock = {name for base in known.__mro__ if base not in torch.nn.Module.__mro__ for name in vars(base)}
    methods = {name for name in stock if not name.startswith("__") and name.lstrip("_") not in _NOT_COMPUTATION}
    return min(own & {*methods, "forward", "__call__"}, default=None)


@functools.cache
def joined(cls: type, fused: type) -> type[torch.nn.Module]:
    """A class that is both. Pickle cannot find it by name, so it is told how to make it again."""

    def reduce(module: torch.nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (cls, fused), module.__getstate__()

    return type(cls.__name__, (cls, fused), {"__reduce_ex__": reduce, "__module__": __name__})


def parts_of(cls: type) -> tuple[type, ...]:
    """The two classes that `joined` made it of, or else the class itself."""
    return cls.__bases__ if cls.__module__ == __name__ else (cls,)


def is_routed_class(cls: type) -> bool:
    """Whether it is one that `routed` has put on top of a stock class."""
    return "_routed_methods" in vars(cls)


def unrouted(cls: type) -> type:
    """The class beneath it if it is routed, else itself."""
    return cls.__bases__[0] if is_routed_class(cls) else cls


def base_of(module: torch.nn.Module) -> Any:
    """The module's class, without the one that torch puts on top for a parametrisation."""
    return type(module).__base__ if is_parametrized(module) else type(module)


def rebase(module: torch.nn.Module, base: Any) -> None:
    """Replaces that class. Torch takes a parametrisation off by going back to the first base of its own class."""
    cls = type(module)
    module.__class__ = type(cls.__name__, (base,), dict(vars(cls))) if is_parametrized(module) else base


def _blank(cls: type, fused: type) -> torch.nn.Module:
    return object.__new__(joined(cls, fused))
