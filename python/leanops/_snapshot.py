"""Tells, in one native loop, that a set of Python objects is as it was.

A snapshot is a list of words of memory with their values: types, pointers and the versions of dicts. It keeps no object
alive but constants. Instead an object's words come after those that lead to it, so that they are read only while it
lives. Each pointer's place is verified, and what cannot be found so is `Unwatchable`.
"""

import collections
import ctypes
import functools
import gc
import itertools
import sys
import sysconfig
import weakref
from array import array
from collections.abc import Callable
from contextlib import suppress
from types import (
    CellType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
    SimpleNamespace,
)
from typing import Any

import torch

from leanops._loader import LIBRARY

_WORD = 8
_HEADER = object.__basicsize__
"""The count of references, and the type. A list, tuple or dict goes on with its length."""
_MANAGED_DICT_OFFSET = -3 * _WORD
_HAS_MANAGED_DICT, _IMMUTABLE_CLASS = 1 << 4, 1 << 8
_ATOMS = frozenset((NoneType, bool, int, float, complex, str, bytes, range, torch.Size, torch.dtype, torch.device))
_FUNCTION_FIELDS = ("__code__", "__defaults__", "__kwdefaults__", "__closure__")
_WRAPPERS = (MethodType, property, staticmethod, classmethod, functools.partial)
"""Their members are pointers in the object itself, as those of `__slots__` are."""
_ORDINARY_LOOKUPS = [
    cls.__getattribute__
    for cls in (object, ModuleType, SimpleNamespace, FunctionType, CellType, tuple, dict, *_WRAPPERS)
]
_TupleGetter = type(vars(collections.namedtuple("Sample", "field"))["field"])
_ABSENT = object()

_FEWEST_USES = 32
"""A snapshot that is used less often has cost more than it saved."""
_LONGEST_DELAY = 4096


class Unwatchable(Exception):
    """The value could change while every word stays the same."""


class Snapshot:
    """Each method adds the words that its result rests on, and runs none of the user's code.

    An argument must be a `root`, an earlier result, or `watch`ed and known to be alive at each check.
    """

    def __init__(self) -> None:
        self.words: dict[int, int] = {}
        self.tensors: list[int] = []
        self.kept: list[object] = []
        """What must outlive the words."""
        self._seen: dict[int, object] = {}
        self._bound: set[int] = set()
        """The methods that a lookup has made. They are gone by the next check, and so have no words."""

    def root(self, value: object) -> None:
        """Watches an object that may die at any time."""
        self.kept.append(reference := weakref.ref(value))
        self._field(reference, value)

    def watch(self, value: Any) -> Any:
        """Watches the value's type, the length of a list or tuple, and all that a dict or class holds. Returns it."""
        if id(value) in self._seen:
            return value
        self._seen[id(value)] = value
        cls = type(value)
        if cls in _ATOMS:
            self.kept.append(value)  # Or another could take its address.
            return value
        if cls is not dict and cls is not collections.OrderedDict:  # A version belongs to one dict alone.
            self.words[id(value) + _HEADER - _WORD] = id(cls)
            if is_mutable_class(cls):
                self.watch(cls)
        if issubclass(cls, dict):
            self._read(_version_address(_library(), value))
        elif issubclass(cls, (list, tuple)):
            self._read(id(value) + _HEADER)
        elif issubclass(cls, type) and is_mutable_class(value):
            self.root(value)
            for index in range(len(mro := self._field(value, value.__mro__))):
                self.item(mro, index)
            self.watch(dict_of_class(value))
        return value

    def contents(self, value: Any) -> None:
        """Watches all that `==` compares."""
        if type(value) in (tuple, list):
            for index in range(len(value)):
                self.contents(self.item(value, index))
        elif type(value) not in _ATOMS:
            raise Unwatchable

    def tensor(self, value: Any, address: int) -> None:
        """Watches a tensor's dispatch keys, dtype, device, sizes, strides and `requires_grad`."""
        self._pointer(value, address)
        self.tensors.append(address)

    def entry(self, mapping: Any, key: object) -> Any:
        """A dict's value."""
        if not issubclass(type(mapping), dict) or (value := dict.get(mapping, key, _ABSENT)) is _ABSENT:
            raise Unwatchable
        return self.watch(value)

    def item(self, sequence: Any, index: int) -> Any:
        """An item of a list or tuple."""
        cls = type(sequence)
        if _member(cls, "__getitem__") is tuple.__getitem__:
            items, length = id(sequence) + tuple.__basicsize__, tuple.__len__(sequence)
        elif cls is list:
            items, length = self._read(id(sequence) + _HEADER + _WORD), len(sequence)
        else:
            raise Unwatchable
        if not 0 <= index < length:
            raise Unwatchable
        return self._link(items + index * _WORD, sequence[index])

    def referent(self, reference: Any) -> Any:
        """The object of a weak reference."""
        if type(reference) is not weakref.ref:
            raise Unwatchable
        return self._field(reference, reference())

    def instance_dict(self, owner: object) -> Any:
        """The `__dict__` of an instance."""
        cls = type(owner)
        offset = _MANAGED_DICT_OFFSET if cls.__flags__ & _HAS_MANAGED_DICT else max(cls.__dictoffset__, 0)
        if not offset or type(_member(cls, "__dict__")) not in (GetSetDescriptorType, MemberDescriptorType):
            raise Unwatchable
        members = object.__getattribute__(owner, "__dict__")
        return self._link(id(owner) + offset, members)

    def attribute(self, owner: Any, name: str) -> Any:
        """The result of `getattr`."""
        lookup = _member(type(owner), "__getattribute__")
        if lookup is type.__getattribute__ and not _is_data_descriptor(_member(type(owner), name)):
            member = _member(owner, name)
            return self.watch(member) if type(member) is FunctionType else self._plain(member)
        if name == "__getattribute__" and type(lookup) is FunctionType:  # Python takes it from the class, unasked.
            return self._bind(lookup, owner)
        if not any(lookup is each for each in _ORDINARY_LOOKUPS):
            raise Unwatchable
        return self.generic_attribute(owner, name)

    def generic_attribute(self, owner: Any, name: str) -> Any:
        """The result of `object.__getattribute__`."""
        cls = type(owner)
        member = _member(cls, name)
        if id(owner) in self._bound:
            if name not in ("__func__", "__self__"):
                raise Unwatchable
            return self.watch(getattr(owner, name))
        if name == "__dict__":
            return self.instance_dict(owner)
        if cls is FunctionType and name in _FUNCTION_FIELDS:
            return self._link(id(owner) + _function_offsets()[name], getattr(owner, name))
        if type(member) is _TupleGetter:
            return self.item(owner, member.__reduce__()[1][0])
        if _is_field(member):
            try:
                return self._field(owner, member.__get__(owner))
            except (AttributeError, ValueError):  # The slot or cell is empty.
                raise Unwatchable from None
        self.watch(member)
        if not _is_data_descriptor(member) and cls.__dictoffset__ and name in (members := self.instance_dict(owner)):
            return self.entry(members, name)
        return self._bind(member, owner) if type(member) is FunctionType else self._plain(member)

    def absence(self, owner: Any, name: str) -> Any:
        """Watches that neither an instance nor its class has the attribute. Returns the class's `__getattr__`."""
        cls = type(owner)
        if _member(cls, "__getattribute__") is not object.__getattribute__ or _member(cls, name) is not _ABSENT:
            raise Unwatchable
        if cls.__dictoffset__:
            self.instance_dict(owner)
        return None if (fallback := _member(cls, "__getattr__")) is _ABSENT else self.watch(fallback)

    def _bind(self, function: FunctionType, owner: object) -> MethodType:
        method = MethodType(function, owner)
        self._seen[id(method)] = method
        self._bound.add(id(method))
        return method

    def _plain(self, member: object) -> Any:
        """A member of a class, unless it is computed."""
        if member is _ABSENT or _member(type(member), "__get__") is not _ABSENT:
            raise Unwatchable
        return self.watch(member)

    def _read(self, address: int) -> int:
        return self.words.setdefault(address, ctypes.c_uint64.from_address(address).value)

    def _link(self, address: int, value: object) -> Any:
        """The word must point to the value. A null one stands for None."""
        if (self._read(address) or id(None)) != id(value):
            raise Unwatchable
        return self.watch(value)

    def _field(self, owner: object, value: object) -> Any:
        if value is None:
            raise Unwatchable
        self._pointer(owner, id(value))
        return self.watch(value)

    def _pointer(self, owner: object, address: int) -> None:
        if not (offsets := _offsets_of(owner, address)):
            raise Unwatchable
        for offset in offsets:
            self.words.setdefault(id(owner) + offset, address)


class _Taken:
    """A snapshot in the library's hands, with its owner's note."""

    def __init__(self, snapshot: Snapshot, note: object) -> None:
        library = _library()
        self.note, self._kept, self._free = note, snapshot.kept, library.leanops_free_snapshot
        words, tensors = array("Q", itertools.chain(*snapshot.words.items())), array("Q", snapshot.tensors)
        self._handle = library.leanops_take_snapshot(words.tobytes(), len(words) // 2, tensors.tobytes(), len(tensors))
        if self._handle is None:
            raise Unwatchable
        self.holds = functools.partial(library.leanops_snapshot_holds, ctypes.c_void_p(self._handle))

    def __del__(self) -> None:
        self._free(self._handle)


class Memo:
    """Remembers that a slow check has passed, for as long as nothing that it read has changed."""

    def __init__(self) -> None:
        self._taken: _Taken | None = None
        self._passes, self._delay, self._uses = 0, 1, 0

    def recall(self) -> Any:
        """What `renew` has noted, or None if a word has changed since."""
        if (taken := self._taken) is None:
            return None
        if taken.holds():
            self._uses += 1
            return taken.note
        self._taken = None
        if self._uses >= _FEWEST_USES:
            self._delay = 1
        return None

    def renew(self, watch: Callable[[Snapshot], object], check: Callable[[], bool]) -> None:
        """Follows each pass of `check`, and takes a snapshot less often the less they are used.

        `watch` adds what `check` reads, and returns the note.
        """
        self._passes += 1
        if self._passes <= self._delay or not has_snapshots():
            return
        self._passes, self._delay, self._uses = 0, min(4 * self._delay, _LONGEST_DELAY), 0
        with suppress(Unwatchable):
            snapshot = Snapshot()
            taken = _Taken(snapshot, watch(snapshot))
            if check():  # Another thread may have changed something since the last.
                self._taken = taken


def has_snapshots() -> bool:
    """Whether this Python allows them. Without them, a `Memo` remembers nothing."""
    return _library() is not None


def is_mutable_class(cls: type) -> bool:
    """Whether Python code can change its members."""
    return not cls.__flags__ & _IMMUTABLE_CLASS


def dict_of_class(cls: Any) -> dict[str, Any]:
    """A class shows only a proxy of its dict, which has no version."""
    members: dict[str, Any] = gc.get_referents(cls.__dict__)[0]
    return members


def _member(cls: type, name: str) -> Any:
    for base in cls.__mro__:
        if name in (members := base.__dict__):
            return members[name]
    return _ABSENT


def _is_data_descriptor(member: object) -> bool:
    return any(_member(type(member), name) is not _ABSENT for name in ("__set__", "__delete__"))


def _is_field(member: Any) -> bool:
    """Whether the descriptor only reads a pointer in the object."""
    if type(member) is MemberDescriptorType:
        return member.__objclass__ in _WRAPPERS or "__slots__" in vars(member.__objclass__)
    return member is CellType.cell_contents


def _offsets_of(owner: object, address: int) -> list[int]:
    words = (ctypes.c_uint64 * (type(owner).__basicsize__ // _WORD)).from_address(id(owner))[:]
    return [index * _WORD for index, word in enumerate(words) if word == address]


@functools.cache
def _function_offsets() -> dict[str, int]:
    """They are looked for in a sample, since the fields of other functions may be null."""
    cell = None

    def sample(_usual: int = 0, *, _named: int = 0) -> None:
        return cell

    return {name: _offsets_of(sample, id(getattr(sample, name)))[0] for name in _FUNCTION_FIELDS}


def _version_address(library: Any, mapping: object) -> int:
    """A word that changes whenever the dict does. From Python 3.12 on, the library counts changes as a dict watcher."""
    if sys.version_info < (3, 12):
        return id(mapping) + _HEADER + _WORD
    library.watch_dict(ctypes.py_object(mapping))
    return int(library.leanops_change_count(id(mapping)))


@functools.cache
def _library() -> Any:
    """None where there can be no snapshots. They need the GIL, which a `PyDLL` holds during a call."""
    if sys.implementation.name != "cpython" or sysconfig.get_config_var("Py_GIL_DISABLED") or _HEADER != 2 * _WORD:
        return None
    library: Any = ctypes.PyDLL(str(LIBRARY))
    pointer, array_of_words = ctypes.c_void_p, (ctypes.c_char_p, ctypes.c_size_t)
    library.leanops_take_snapshot.argtypes, library.leanops_take_snapshot.restype = 2 * array_of_words, pointer
    library.leanops_snapshot_holds.restype = ctypes.c_bool
    library.leanops_free_snapshot.argtypes, library.leanops_free_snapshot.restype = [pointer], None
    library.leanops_change_count.argtypes, library.leanops_change_count.restype = [pointer], pointer
    if sys.version_info >= (3, 12):
        python = ctypes.PyDLL(None)
        library.leanops_prepare_counting(ctypes.py_object(str), python.PyDict_GetItem)
        try:
            watcher = python.PyDict_AddWatcher(library.leanops_count_change)
        except RuntimeError:  # Python has room for only a few.
            return None
        library.watch_dict = functools.partial(python.PyDict_Watch, watcher)
    return library if _sees_a_store(library) else None


def _sees_a_store(library: Any) -> bool:
    """Python 3.13.0 tells no watcher when an attribute is set."""
    sample = type("Sample", (), {})()
    sample.value = 0
    version = ctypes.c_uint64.from_address(_version_address(library, vars(sample)))
    before = version.value
    sample.value = 1
    return version.value != before
