"""Which class a module should take on, or why it must stay as it is."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.nn.utils.parametrize import is_parametrized

from leanops._convert.dropout import subclasses
from leanops._convert.layers.fused import Fused
from leanops._torch import MissingFromTorch
from leanops._torch.modules import check_fusion
from leanops.nn import Dropout

Block = TypeVar("Block", bound=torch.nn.Module)
Rule = Callable[[Any], type[torch.nn.Module] | str]

FAMILIES = {
    "torch.nn.modules.activation": "attention",
    "torch.nn.modules.transformer": "transformer",
}
"""The file in `families` for the classes of each Python module."""


class Refusal(str):
    """A reason that a registered rule gave. Such a module is not routed either."""


def _dropout_rule(dropout: torch.nn.Dropout) -> type[torch.nn.Module] | str:
    rate: object = dropout.p
    return "its p is a tensor" if isinstance(rate, torch.Tensor) else Dropout


_registered: dict[type, Rule] = {torch.nn.Dropout: _dropout_rule}
_results: set[type] = {Dropout}


def register_rule(cls: type[Block], rule: Callable[[Block], type[Block] | str]) -> None:
    """Teaches `convert` a kind of block, in place of any rule that it had for that kind.

    Args:
        cls: The rule applies to modules of this class, and of subclasses that override none of its methods.
        rule: Looks at one such module, and changes nothing. It returns a subclass of `cls` with a faster `forward`,
            which the module then takes on without a call to `__init__`; or the reason to leave it, as a string.
    """
    if not (isinstance(cls, type) and issubclass(cls, torch.nn.Module)):
        raise TypeError(f"leanops.register_rule: cls must be a subclass of torch.nn.Module, but got {cls!r}")
    if not callable(rule):
        raise TypeError(f"leanops.register_rule: rule must be callable, but got {rule!r}")
    _registered[cls] = rule


def fused_class_for(module: torch.nn.Module) -> type[torch.nn.Module] | str | None:
    """The class for the module to take on, or the reason to leave it, or None if it is no concern of ours."""
    cls = subclasses.unrouted(type(module))
    if isinstance(module, Fused) or not _results.isdisjoint(cls.__mro__):
        return None
    if isinstance(module, torch.jit.ScriptModule):
        return "it is TorchScript; convert before scripting"
    for known in cls.__mro__:
        if rule := _rule_for(known):
            return _verdict(module, known, rule)
    return None


def _verdict(module: torch.nn.Module, known: type, rule: Rule) -> type[torch.nn.Module] | str:
    if "forward" in vars(module):
        return "its forward has been replaced"
    if is_parametrized(module):  # Torch can remove a parametrisation only from the class that it made for it.
        return "it is parametrised"
    cls = subclasses.unrouted(type(module))
    if method := subclasses.own_method(cls, known):
        return f"it is a subclass of {known.__name__} with its own {method}"
    verdict = rule(module)
    if isinstance(verdict, str):
        return Refusal(verdict or "its rule said so") if known in _registered else verdict
    if not (isinstance(verdict, type) and issubclass(verdict, known) and verdict is not known):
        raise TypeError(
            f"leanops.convert: the rule for {known.__name__} must return a subclass of it or a string, "
            f"but got {verdict!r}"
        )
    _results.add(verdict)
    fused: type = verdict
    return verdict if cls is known else subclasses.joined(cls, fused)


def _rule_for(cls: type) -> Rule | None:
    if cls in _registered:
        return _registered[cls]
    if cls.__module__ not in FAMILIES:
        return None
    rules = _family_rules(FAMILIES[cls.__module__])
    return (lambda _: rules) if isinstance(rules, str) else rules.get(cls)


@functools.cache
def _family_rules(family: str) -> dict[type, Rule] | str:
    """The family's rules, or why the installed libraries cannot use them."""
    try:
        check_fusion()
    except MissingFromTorch as error:
        return str(error).removeprefix("leanops: ")
    try:
        rules: dict[type, Rule] = importlib.import_module(f"leanops._convert.layers.{family}").RULES
    except (ImportError, AttributeError) as error:
        return f"this version of its library is not one that leanops recognises ({error})"
    return rules
