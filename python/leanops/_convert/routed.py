"""The classes that modules take on when their own code drops. Each wraps some methods of a stock class."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from leanops._convert import gaps, subclasses
from leanops._routing.entrance import routed_method
from leanops._routing.route import Gate, Route


def route(module: torch.nn.Module, gates: Mapping[str, Gate], portable: bool, told: set[str]) -> None:
    """Wraps the methods that `gates` names."""
    subclasses.rebase(module, _routed_class(subclasses.base_of(module), tuple(sorted(gates))))
    vars(module)["_route"] = Route(gates, portable, told)


def unroute(module: torch.nn.Module) -> None:
    """Undoes `route`, unless another tool has since given the module a class of its own."""
    if subclasses.is_routed_class(cls := subclasses.base_of(module)):
        subclasses.rebase(module, subclasses.unrouted(cls))
        vars(module).pop("_route", None)


def is_routed(module: torch.nn.Module) -> bool:
    """Whether its class is one of these, or derives from one."""
    return any(map(subclasses.is_routed_class, type(module).__mro__))


@functools.cache
def _routed_class(cls: Any, methods: tuple[str, ...]) -> Any:
    """It has the names of `cls`, by which FSDP, torch.fx and transformers' registries know a class."""

    def reduce(module: torch.nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (subclasses.parts_of(cls), methods), module.__getstate__()

    def prepare(module: torch.nn.Module) -> object:
        gaps.warn_of_scripting(module)
        return cls.__prepare_scriptable__(module) if hasattr(cls, "__prepare_scriptable__") else module

    members: dict[str, Any] = {name: routed_method(cls, name) for name in methods if hasattr(cls, name)}
    members |= {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"__reduce_ex__": reduce, "__prepare_scriptable__": prepare, "_routed_methods": methods}
    return type(cls)(cls.__name__, (cls,), members)


def _blank(parts: tuple[type, ...], methods: tuple[str, ...]) -> object:
    """Pickle cannot find a routed class by name, so it calls this."""
    cls = parts[0] if len(parts) == 1 else subclasses.joined(*parts)
    return object.__new__(_routed_class(cls, methods))
