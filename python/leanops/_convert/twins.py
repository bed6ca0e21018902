"""Modules that were made by copying another's `__dict__`, as meta-learning libraries clone them.

Such a twin has the original's bound methods, which would run the original. No hook sees the copy being made.
"""

import gc
from types import FrameType
from typing import Any

from torch.nn import Module

from leanops._convert.state import ATTRIBUTE, state_of

_RECEIVERS = ("self", "module")
"""What a module is called where `Module.__call__`, its own methods and `Module.train` call one of its methods."""


def receiver_of(name: str, original: Module, caller: FrameType) -> Module:
    """Returns the module, the original or a twin, on which the caller looked the method up."""
    state, variables = state_of(original), caller.f_locals
    for each in map(variables.get, _RECEIVERS):
        if Module in type(each).__mro__ and vars(each).get(ATTRIBUTE) is state:
            return each  # type: ignore[return-value]
    if any(_differ(each, original) for each in holders_of(state)):
        raise RuntimeError(
            f"leanops.convert: a {type(original).__name__} was copied by its __dict__, so leanops cannot tell whose "
            f"{name} was called. Make the copy with copy.copy, or convert after copying"
        )
    return original


def holders_of(state: object) -> list[Module]:
    """Returns the modules that have this very record. It searches every object."""
    holders = gc.get_referrers(state)
    holders += gc.get_referrers(*(each for each in holders if type(each) is dict))
    return [each for each in holders if Module in type(each).__mro__ and state_of(each) is state]


def _differ(twin: Module, original: Module) -> bool:
    def identities(module: Module) -> dict[str, Any]:
        return {name: id(value) for name, value in vars(module).items()}

    return type(twin) is not type(original) or identities(twin) != identities(original)
