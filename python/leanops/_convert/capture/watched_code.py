"""Notices a patch of the code that a block's graph was traced from. Dynamo's guards miss one on a module's class."""

import inspect
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.fx import Graph
from torch.nn import functional as F

from leanops._patches import is_native

_Place = tuple[Any, str]


class WatchedCode:
    """The methods that a block's `forward` can reach, and the functions of torch's that they or its graph call."""

    def __init__(self, block: nn.Module) -> None:
        self.patched: str | None = None
        """A function of torch's that was not torch's own. A graph would go round it, or outlive it."""
        self._owners: list[Any] = []
        self._names: list[str] = []
        self._functions: list[object] = []
        self._add((F, name) for name in ("dropout", "scaled_dot_product_attention", "linear"))
        self._add(_reachable(block))

    def is_unchanged(self) -> bool:
        """Whether each is still the same object."""
        try:
            return list(map(getattr, self._owners, self._names)) == self._functions
        except AttributeError:
            return False

    def watch_graph(self, graph: Graph) -> None:
        """Adds the functions that it calls."""
        names = {getattr(node.target, "__name__", "") for node in graph.nodes if node.op == "call_function"}
        self._add((home, name) for home in (F, torch) for name in names if _is_function(home, name))

    def _add(self, places: Iterable[_Place]) -> None:
        known = set(zip(self._owners, self._names, strict=True))
        for owner, name in dict.fromkeys(places):
            if (owner, name) not in known:
                self._owners.append(owner)
                self._names.append(name)
                self._functions.append(getattr(owner, name))
                if self.patched is None and _is_torchs(owner) and not _is_unpatched(owner, name):
                    self.patched = f"{owner.__name__}.{name}"


def _reachable(block: nn.Module) -> Iterator[_Place]:
    """Follows names from `forward` on, through the classes of all its modules."""
    concrete = {type(module) for module in block.modules()}
    classes = {base for cls in concrete for base in cls.__mro__} - {nn.Module, object}
    yield from ((cls, "__call__") for cls in concrete - {type(block)})
    seen, waiting = {"forward"}, ["forward"]
    while waiting:
        name = waiting.pop()
        if _is_function(F, name):
            yield F, name
        for cls in classes:
            member = inspect.getattr_static(cls, name, None) if cls in concrete else vars(cls).get(name)
            if not isinstance(member, FunctionType | property | staticmethod):
                continue
            function: Any = getattr(member, "fget", member)
            code = getattr(inspect.unwrap(function), "__code__", None)
            if code and member is not getattr(nn.Module, name, None):
                yield cls, name
                waiting += set(_names_in(code)) - seen
                seen.update(waiting)


def _is_torchs(owner: Any) -> bool:
    return isinstance(owner, ModuleType) or owner.__module__.startswith("torch.nn.")


def _is_unpatched(owner: Any, name: str) -> bool:
    return isinstance(getattr(owner, name), property) or is_native(owner, name)


def _is_function(home: ModuleType, name: str) -> bool:
    member = vars(home).get(name)
    return callable(member) and not isinstance(member, type) and name[0].islower() and not hasattr(member, "__origin__")


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
