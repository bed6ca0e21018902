"""The classes that modules take on when their own code drops, or is captured. Each wraps a stock class's methods."""

import functools
import inspect
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from leanops._convert.dropout import subclasses, unconverted_rng
from leanops._convert.dropout.entrance import routed_method
from leanops._convert.dropout.route import SHUT, Gate, Route, follow
from leanops._torch import MissingFromTorch, routing
from leanops.nn import ScaledDotProductAttention


def obstacle(module: torch.nn.Module, methods: Iterable[str], exact: Collection[type]) -> str | None:
    """Why a change of class would miss the module's code, or harm it. The model's code may test for `exact` classes."""
    cls = subclasses.unrouted(subclasses.base_of(module))
    if "forward" in vars(module):
        return "its forward has been replaced"
    if isinstance(module, torch.fx.GraphModule):
        return "it is a torch.fx graph, whose calls of dropout functions stay torch's"
    if cls in exact:
        return "the model's code may depend on its exact class"
    if type(cls).__module__ not in ("builtins", "abc", "typing", "typing_extensions"):
        return f"a subclass would go through its metaclass, {type(cls).__name__}"
    if any(map(_has_own_reduce, cls.__mro__[:-1])):
        return "it pickles in its own way"
    if getattr(cls, "cls_to_become", None) is not None:
        return "it is lazy, and its first call will change its class; convert it after that"
    for name in methods:
        if name != "loss_function" and not inspect.isfunction(inspect.getattr_static(cls, name, None)):
            return f"its {name} is not a plain method"
    try:
        routing.check()
    except MissingFromTorch as error:
        return str(error).removeprefix("leanops: ")
    return None


def _has_own_reduce(cls: type) -> bool:
    return not vars(cls).keys().isdisjoint({"__reduce__", "__reduce_ex__"}) and cls.__module__ != subclasses.__name__


def route(module: torch.nn.Module, gates: Mapping[str, Gate], portable: bool, told: set[str]) -> None:
    """Wraps the methods that `gates` names."""
    subclasses.rebase(module, _routed_class(subclasses.unrouted(subclasses.base_of(module)), tuple(sorted(gates))))
    vars(module)["_route"] = Route(gates, portable, told)


def wrap_forward(module: torch.nn.Module) -> Route:
    """The module's route, made or widened so that it wraps `forward`."""
    own: Route = vars(module)["_route"] if has_route(module) else Route({}, False, set())
    if "forward" not in own.gates:
        own.gates["forward"] = SHUT
        route(module, own.gates, own.portable, own.told)
        vars(module)["_route"] = own
    return own


def add_sdpa(module: torch.nn.Module) -> None:
    """Gives one of transformers' attention modules, once routed, the child in which users see its dropout's state."""
    own: Route = vars(module)["_route"]
    if "config" in vars(module) and "forward" in own.gates and not hasattr(module, "sdpa"):
        rates = (follow(module, path) for path in own.gates["forward"].rates)
        p = next((rate for rate in rates if isinstance(rate, float) and 0 <= rate <= 1), 0.0)
        module.sdpa, own.has_sdpa = ScaledDotProductAttention(p, portable=own.portable).train(module.training), True


def unroute(module: torch.nn.Module) -> None:
    """Undoes `route`, unless another tool has since given the module a class of its own."""
    if subclasses.is_routed_class(cls := subclasses.base_of(module)):
        subclasses.rebase(module, subclasses.unrouted(cls))
        vars(module).pop("_route", None)


def has_route(module: torch.nn.Module) -> bool:
    """A module that was built from a routed class, as a slice of a `Sequential` is, has none."""
    return is_routed(module) and "_route" in vars(module)


def is_routed(module: torch.nn.Module) -> bool:
    """Whether its class is one of these, or derives from one."""
    return any(map(subclasses.is_routed_class, type(module).__mro__))


@functools.cache
def _routed_class(cls: Any, methods: tuple[str, ...]) -> Any:
    """It has the names of `cls`, by which FSDP, torch.fx and transformers' registries know a class."""

    def reduce(module: torch.nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (subclasses.parts_of(cls), methods), module.__getstate__()

    def prepare(module: torch.nn.Module) -> object:
        unconverted_rng.warn_of_scripting(module)
        return cls.__prepare_scriptable__(module) if hasattr(cls, "__prepare_scriptable__") else module

    members: dict[str, Any] = {
        name: _fused_property(getattr(cls, name)) if name == "loss_function" else routed_method(cls, name)
        for name in methods
        if hasattr(cls, name)
    }
    members |= {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"__reduce_ex__": reduce, "__prepare_scriptable__": prepare, "_routed_methods": methods}
    if "FSDPModule" in (base.__name__ for base in cls.__mro__):  # Its `__new__` counts the classes above it.
        members["__new__"] = lambda _, *args, **kwargs: cls.__new__(cls, *args, **kwargs)
    routed = type(cls)(cls.__name__, (_Unannounced, cls), members)
    routed.__bases__ = (cls,)
    return routed


def _fused_property(stock: Any) -> property:
    """In place of transformers' `loss_function`."""

    def get(module: torch.nn.Module) -> Any:
        if torch.compiler.is_compiling() or not has_route(module):
            return stock.fget(module)
        from leanops._convert.integrations.loss_function import fused_loss

        return fused_loss(module, stock.fget(module))

    return property(get, stock.fset, stock.fdel, stock.__doc__)


class _Unannounced(torch.nn.Module):
    """Comes first while a class is made. The user's `__init_subclass__` may register that, or need arguments."""

    def __init_subclass__(cls) -> None:
        pass


def _blank(parts: tuple[type, ...], methods: tuple[str, ...]) -> object:
    """Pickle cannot find a routed class by name, so it calls this."""
    cls = parts[0] if len(parts) == 1 else subclasses.joined(*parts)
    return object.__new__(_routed_class(cls, methods))
