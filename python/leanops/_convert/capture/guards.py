"""Our own guards, beside Dynamo's: on the classes, globals and functions that a graph was traced from.

They refer to classes and functions weakly, since a closure may hold a whole model.
"""

import enum
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter
from types import BuiltinFunctionType, CodeType, FunctionType, MethodDescriptorType, ModuleType, NoneType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from leanops._convert.capture.integration import opaque_of
from leanops._patches import home_of, is_native, package_of
from leanops._snapshot import Memo, Snapshot, dict_of_class, is_mutable_class
from leanops._torch import capturing

_CONSTANTS = (NoneType, bool, int, float, complex, str, bytes, range, slice, type(...), type(NotImplemented), CodeType)
_TORCH_CONSTANTS = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo)
_CODE = (FunctionType, BuiltinFunctionType, type, ModuleType)
_MACHINERY = ("leanops.", "torch._dynamo", "torch._higher_order_ops", "torch._ops", "torch.ops", "torch.overrides")
_CALLS_A_MODULE = ("forward", "__call__", "_call_impl", "_wrapped_call_impl", "__getattr__")
"""The names that Dynamo looks up without a step in the code."""
_PATCHED_BY_TORCH_COMPILE = ("__init__", "__setstate__")

_STOCK_DEFAULTS = {each: each.__defaults__ for each in vars(F).values() if isinstance(each, FunctionType)}
"""The patterns take these for granted."""

_DEFINITION = ("__code__", "__defaults__", "__kwdefaults__")
_definition = attrgetter(*_DEFINITION)


def is_constant(value: object) -> bool:
    """Whether the value is data that cannot change."""
    if type(value) in (tuple, frozenset, torch.Size):
        return all(map(is_constant, value))  # type: ignore[call-overload]
    return type(value) in _CONSTANTS or isinstance(value, (enum.Enum, *_TORCH_CONSTANTS))


def is_pinned(value: object) -> bool:
    """Whether `CodeGuard` notices when a name no longer has this value. Other values need Dynamo's guards."""
    return isinstance(value, _CODE) or is_constant(value)


def _may_change(module: str) -> bool:
    """Each namespace costs time in each call, so the insides of Python, of Dynamo and of leanops are taken as fixed."""
    is_python = module.partition(".")[0] in sys.stdlib_module_names and module not in ("builtins", "math")
    return not (is_python or module.startswith(_MACHINERY)) or module.startswith("leanops.nn.")


def _fingerprint(value: Any) -> object:
    """Equal for two pinned values only if they are the same, and for others if their types are."""
    if isinstance(value, property | staticmethod | classmethod):
        return type(value), _fingerprint(value.fget if isinstance(value, property) else value.__func__)
    if isinstance(value, _CODE):
        return weakref.ref(value)
    return weakref.ref(type(value)), repr(value) if is_constant(value) else None


class Reads:
    """What the traced code has looked up, outside its arguments and instances."""

    def __init__(self) -> None:
        self.globals: dict[int, tuple[dict[str, Any], set[str]]] = {}
        self.classes: dict[type, None] = {}
        self.attributes = set(_CALLS_A_MODULE)
        """The names that were read from any object. Each is watched in every class."""
        self.functions: dict[FunctionType, None] = {}

    def add_global(self, namespace: dict[str, Any], name: str) -> None:
        """The name may be absent."""
        if _may_change(str(namespace.get("__name__"))):
            self.globals.setdefault(id(namespace), (namespace, set()))[1].add(name)

    def add_class(self, cls: type) -> None:
        """Its bases are added too."""
        for base in cls.__mro__:
            if is_mutable_class(base) and _may_change(home_of(base)):
                self.classes[base] = None

    def patched(self) -> str | None:
        """A function of torch's among these that is not torch's own. A graph would go round it, or outlive it."""
        for function in self.functions.keys() & _STOCK_DEFAULTS.keys():
            if function.__defaults__ is not _STOCK_DEFAULTS[function]:
                return f"{F.__name__}.{function.__name__}"
        return next((f"{owner.__name__}.{name}" for owner, name in self._torchs() if not is_native(owner, name)), None)

    def _torchs(self) -> Iterator[tuple[Any, str]]:
        owners: list[tuple[Any, Iterable[str]]] = [
            *((home, self.globals.get(id(vars(home)), ({}, ()))[1]) for home in (F, torch)),
            *((cls, self.attributes) for cls in self.classes if home_of(cls).startswith("torch.nn.") or cls is Tensor),
        ]
        for owner, names in owners:
            for name in sorted(vars(owner).keys() & names):
                member = vars(owner)[name]
                is_function = callable(member) and not isinstance(member, type | MethodDescriptorType)
                if is_function and package_of(member) != "typing" and opaque_of(member) is None:
                    yield owner, name


class CodeGuard:
    """Checks that the `reads` would find the same. A namespace is searched only when its version has changed."""

    def __init__(self, reads: Reads) -> None:
        self._globals = [namespace for namespace, _ in reads.globals.values()]
        self._global_names = [names for _, names in reads.globals.values()]
        self._classes, self._attributes = list(map(weakref.ref, reads.classes)), reads.attributes
        self._functions = list(map(weakref.ref, reads.functions))
        self._definitions = [(code, usual, named and dict(named)) for code, usual, named in self._present_definitions()]
        namespaces = self._namespaces()
        self._versions = list(map(capturing.dict_version, namespaces))
        self._found = [self._search(index, namespace) for index, namespace in enumerate(namespaces)]
        self._memo = Memo()

    def holds(self) -> bool:
        """Whether nothing has changed, or every change has been undone."""
        if self._memo.recall():
            return True
        if not self._check():
            return False
        self._memo.renew(self._watch, self._check)
        return True

    def _watch(self, snapshot: Snapshot) -> bool:
        for namespace in self._globals:
            snapshot.watch(namespace)
        for each in self._classes:
            snapshot.referent(each)
        for function in map(snapshot.referent, self._functions):
            snapshot.kept += [snapshot.attribute(function, name) for name in _DEFINITION]
        return True

    def _check(self) -> bool:
        try:
            namespaces = self._namespaces()
            if self._present_definitions() != self._definitions:
                return False
        except (AttributeError, TypeError, RuntimeError):  # One has been freed, or a default is now another tensor.
            return False
        versions, known = list(map(capturing.dict_version, namespaces)), self._versions
        if versions != known:
            for index, version in enumerate(versions):
                if version != known[index] and self._search(index, namespaces[index]) != self._found[index]:
                    return False
            self._versions = versions
        return True

    def _namespaces(self) -> list[dict[str, Any]]:
        return self._globals + [dict_of_class(each()) for each in self._classes]

    def _present_definitions(self) -> list[tuple[Any, ...]]:
        return [_definition(each()) for each in self._functions]

    def _search(self, index: int, namespace: Mapping[str, Any]) -> dict[str, object]:
        if index < len(self._globals):
            return {name: _fingerprint(namespace[name]) for name in self._global_names[index] if name in namespace}
        return {name: _fingerprint(value) for name, value in list(namespace.items()) if self._is_read(name, value)}

    def _is_read(self, name: str, member: object) -> bool:
        """Operators, loops and the like call special methods without naming them."""
        is_special = name.startswith("__") and callable(member) and name not in _PATCHED_BY_TORCH_COMPILE
        return is_special or name in self._attributes
