"""What `convert` does to a module of a known class: torch's own, or one for which the user has a rule."""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.nn import Module
from torch.nn.utils.parametrize import is_parametrized

from leanops._convert import methods
from leanops._convert.layers.attention import ATTENTION
from leanops._convert.layers.dropout import DROPOUT
from leanops._convert.layers.transformer import DECODER, ENCODER
from leanops._convert.state import Replacement, replacement_of
from leanops.nn import Dropout

Block = TypeVar("Block", bound=Module)
Rule = Callable[[Any], type[Module] | str]
Verdict = type[Module] | Replacement | str
"""A class to swap in, a replacement for its `forward`, or the reason to leave it."""

REPLACEMENTS: dict[type, Replacement] = {each.stock: each for each in (DROPOUT, ATTENTION, ENCODER, DECODER)}
_NOT_COMPUTATION = {"extra_repr", "reset_parameters"}
_registered: dict[type, Rule] = {}
_results: "weakref.WeakSet[type]" = weakref.WeakSet([Dropout])
_joined: "weakref.WeakValueDictionary[tuple[int, int], type]" = weakref.WeakValueDictionary()


class Refusal(str):
    """A reason that a registered rule gave, or that a dropout has. Such a module is not routed either."""


def register_rule(cls: type[Block], rule: Callable[[Block], type[Block] | str]) -> None:
    """Teaches `convert` a kind of block, in place of any rule that it had for that kind.

    Args:
        cls: The rule applies to modules of this class, and of subclasses that override none of its methods.
        rule: Looks at one such module, and changes nothing. It returns a subclass of `cls` with a faster `forward`,
            which becomes the module's class without a call to `__init__`; or the reason to leave it, as a string.
    """
    if not (isinstance(cls, type) and issubclass(cls, Module)):
        raise TypeError(f"leanops.register_rule: cls must be a subclass of torch.nn.Module, but got {cls!r}")
    if not callable(rule):
        raise TypeError(f"leanops.register_rule: rule must be callable, but got {rule!r}")
    _registered[cls] = rule


def verdict_for(module: Module) -> Verdict | None:
    """None if the module's class is no concern of ours, or the module has had its verdict."""
    cls = type(module)
    if replacement_of(module) or any(base in _results for base in cls.__mro__):
        return None
    if isinstance(module, torch.jit.ScriptModule):
        return "it is TorchScript; convert before scripting"
    known = next((base for base in cls.__mro__ if base in _registered or base in REPLACEMENTS), None)
    if known is None:
        return None
    if methods.has_foreign_forward(module):
        return "its forward has been replaced"
    if method := _own_method(cls, known):
        return f"it is a subclass of {known.__name__} with its own {method}"
    if known in _registered:
        return _apply_rule(module, known)
    replacement = REPLACEMENTS[known]
    if reason := replacement.refusal(module):
        return reason if replacement.fuses else Refusal(reason)
    return methods.fallback_reason(module, []) or replacement


def _apply_rule(module: Module, known: type) -> type[Module] | str:
    if is_parametrized(module):  # Torch can remove a parametrisation only from the class that it made for it.
        return "it is parametrised"
    verdict = _registered[known](module)
    if isinstance(verdict, str):
        return Refusal(verdict or "its rule said so")
    if not (isinstance(verdict, type) and issubclass(verdict, known) and verdict is not known):
        raise TypeError(
            f"leanops.convert: the rule for {known.__name__} must return a subclass of it or a string, "
            f"but got {verdict!r}"
        )
    _results.add(verdict)
    return verdict if type(module) is known else joined(type(module), verdict)


def _own_method(cls: type, known: type) -> str | None:
    """A method by which `cls` may compute something other than its base `known` does, if it has one."""
    own = {name for base in cls.__mro__ if base not in known.__mro__ for name in vars(base)}
    stock = {name for base in known.__mro__ if base not in Module.__mro__ for name in vars(base)}
    names = {name for name in stock if not name.startswith("__") and name.lstrip("_") not in _NOT_COMPUTATION}
    return min(own & {*names, "forward", "__call__"}, default=None)


def joined(cls: type, fused: type) -> type[Module]:
    """A class that is both a user's subclass and what a rule has made of its base."""
    if (both := _joined.get((id(cls), id(fused)))) is None:
        both = _joined[id(cls), id(fused)] = type(cls.__name__, (cls, fused), {"__module__": __name__})
    return both


def parts_of(cls: type) -> tuple[type, ...]:
    """The two classes that `joined` made it of, or else the class itself."""
    return cls.__bases__ if cls.__module__ == __name__ else (cls,)
