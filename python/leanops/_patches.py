"""Whether the stock code that leanops stands in for is still in its place, or has been patched."""

from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

Original = tuple[Any, str, object]
"""A class or a Python module, the name of a function in it, and that function; None if it was patched already."""


def originals(owner: type | ModuleType, *names: str) -> tuple[Original, ...]:
    """Records the functions."""
    return tuple((owner, name, getattr(owner, name) if is_native(owner, name) else None) for name in names)


def is_intact(recorded: tuple[Original, ...]) -> bool:
    """Whether each function is as its library wrote it. Fused blocks ask on every call."""
    for owner, name, function in recorded:
        if getattr(owner, name) is not function and (function is not None or not is_native(owner, name)):
            return False
    return True


def is_native(owner: Any, name: str) -> bool:
    """Whether the function is its library's own. A patch made with `functools.wraps` differs only in its globals."""
    function = getattr(owner, name)
    if not isinstance(function, FunctionType):
        return isinstance(function, BuiltinFunctionType)
    home: str = owner.__name__ if isinstance(owner, ModuleType) else owner.__module__
    return str(function.__globals__.get("__name__")).partition(".")[0] == home.partition(".")[0]
