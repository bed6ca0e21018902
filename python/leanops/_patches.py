"""Whether the stock code that leanops stands in for is still in its place, or has been patched."""

import os
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

_OUR_FOLDER = os.path.dirname(__file__) + os.sep

Original = tuple[Any, str, object]
"""A class or a Python module, the name of a function in it, and that function; None if it was patched already."""


def originals(owner: type | ModuleType, *names: str) -> tuple[Original, ...]:
    """Records the owner's functions of these names, for `is_intact`."""
    return tuple((owner, name, getattr(owner, name) if is_native(owner, name) else None) for name in names)


def is_intact(recorded: tuple[Original, ...]) -> bool:
    """Whether each function is as its library wrote it. Fused blocks ask on every call."""
    for owner, name, function in recorded:
        if getattr(owner, name) is not function and (function is not None or not is_native(owner, name)):
            return False
    return True


def is_native(owner: Any, name: str) -> bool:
    """Whether the function is its library's own."""
    function = getattr(owner, name)
    if not isinstance(function, FunctionType):
        return isinstance(function, BuiltinFunctionType)
    return package_of(function) == package_of(owner)


def home_of(code: Any) -> str:
    """The Python module that defines a function or class. `functools.wraps` copies `__module__`, but no globals."""
    if isinstance(code, FunctionType):
        return module_running(code.__code__, code.__globals__)
    return str(code.__name__ if isinstance(code, ModuleType) else getattr(code, "__module__", None))


def module_running(code: CodeType, namespace: dict[str, Any]) -> str:
    """The Python module of code with these globals. Our wrappers have those of the methods that they wrap."""
    return "leanops" if code.co_filename.startswith(_OUR_FOLDER) else str(namespace.get("__name__"))


def package_of(code: object) -> str:
    """The top-level package of a function, class or Python module."""
    return home_of(code).partition(".")[0]
