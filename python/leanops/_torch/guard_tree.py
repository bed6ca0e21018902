"""Checks Dynamo's tree of guards, without walking again through what has not changed.

Most of the tree is about the block and the globals, and walking it is a chain of cache misses. So once it has passed, a
snapshot records what those guards rest on. While that holds, only the rest of the tree is checked: the guards on the
arguments and the modes, and any that runs Python code or is of a kind that is not listed here.
"""

import ast
import functools
import re
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter

from leanops._patches import is_native
from leanops._snapshot import Memo, Snapshot, Unwatchable, dict_of_class

_Step = Callable[..., Any]
"""Takes a snapshot, a value, and any arguments of the accessor."""


def _unknown(*_: object) -> None:
    raise Unwatchable


def _field(name: str) -> _Step:
    return lambda snapshot, function: snapshot.attribute(function, name)


def _entry_at(snapshot: Snapshot, mapping: Any, index: int, is_value: bool) -> object:
    _is_dict(snapshot, mapping)
    if index >= len(entries := list(dict.items(mapping))):
        raise Unwatchable
    return snapshot.watch(entries[index][is_value])


_ACCESSORS: dict[str, _Step] = {
    "DictGetItem": Snapshot.entry,
    "GetItem": Snapshot.item,
    "ListGetItem": Snapshot.item,
    "TupleGetItem": Snapshot.item,
    "GetAttr": Snapshot.attribute,
    "GenericGetAttr": Snapshot.generic_attribute,
    "GetGenericDict": Snapshot.instance_dict,
    "WeakRefCall": Snapshot.referent,
    "Code": _field("__code__"),
    "Closure": _field("__closure__"),
    "FuncDefaults": _field("__defaults__"),
    "FuncKwDefaults": _field("__kwdefaults__"),
    "Type": lambda snapshot, value: snapshot.watch(type(value)),
    "TypeDict": lambda snapshot, cls: snapshot.watch(dict_of_class(cls)),
    "TypeMRO": lambda snapshot, cls: snapshot.watch(cls.__mro__),
}


def _is_dict(_: Snapshot, value: object) -> None:
    if not issubclass(type(value), dict):
        raise Unwatchable


def _has_length(_: Snapshot, value: object) -> None:
    if getattr(type(value), "__len__", None) not in (tuple.__len__, list.__len__):
        raise Unwatchable


def _tensor(snapshot: Snapshot, value: Any) -> None:
    if type(value) not in (Tensor, Parameter):
        raise Unwatchable
    snapshot.tensor(value, value._cdata)


def _lacks(snapshot: Snapshot, value: object, name: str) -> None:
    if (fallback := snapshot.absence(value, name)) is None:
        return
    if fallback is not Module.__getattr__ or not is_native(Module, "__getattr__"):
        raise Unwatchable
    snapshot.attribute(fallback, "__code__")
    for table in ("_parameters", "_buffers", "_modules"):
        if type(snapshot.attribute(value, table)) not in (dict, OrderedDict):
            raise Unwatchable


_ON_IDENTITY = ("TYPE_MATCH", "ID_MATCH", "NONE_MATCH", "TRUE_MATCH", "FALSE_MATCH", "NOT_NONE")
"""The step to the value has watched all that these ask."""
_ON_ALIASES = ("OBJECT_ALIASING", "NO_TENSOR_ALIASING")
"""So it has for these, each of which is shared by the nodes that it compares."""
_LEAVES: dict[str, _Step] = {
    "DICT_CONTAINS": _is_dict,
    "DICT_LENGTH": _is_dict,
    "LENGTH_CHECK": _has_length,
    "EQUALS_MATCH": Snapshot.contents,
    "TENSOR_MATCH": _tensor,
}
_ASKED_NAME = re.compile(r"(?:not )?hasattr\([^#]*, '(\w+)'\)( == False)? *(#|$)")


def _step_for_leaf(guard: Any) -> _Step:
    kind = type(guard).__name__
    if kind == "NO_HASATTR" and (asked := _ASKED_NAME.match(guard.verbose_code_parts()[0])):
        return functools.partial(_lacks, name=asked[1])
    return _LEAVES.get(kind, _unknown)


class _Node:
    """One of Dynamo's guard managers: a value, how its parent leads to it, and the guards on it."""

    def __init__(self, manager: Any, parent: "_Node | None", step: _Step, *arguments: object) -> None:
        self.source: str = manager.get_source()
        self.path: tuple[str, ...] = (*parent.path, self.source) if parent else (self.source,)
        self._step, self._arguments = step, arguments
        kinds = {guard: type(guard).__name__ for guard in manager.get_leaf_guards()}
        self.aliases = {guard for guard, kind in kinds.items() if kind in _ON_ALIASES}
        self._leaves = {
            _step_for_leaf(guard) for guard, kind in kinds.items() if kind not in _ON_IDENTITY + _ON_ALIASES
        }
        self.children = [
            _Node(child, self, *_step_of(accessor))
            for accessor, child in zip(manager.get_accessors(), manager.get_child_managers(), strict=True)
        ]
        if type(manager).__name__ == "DictGuardManager":  # It also checks the length.
            self._leaves.add(_is_dict)
            for index, pair in manager.get_key_value_managers().items():
                self.children += [_Node(pair[side], self, _entry_at, index, side) for side in (0, 1) if pair[side]]

    def all_nodes(self) -> Iterator["_Node"]:
        yield self
        for child in self.children:
            yield from child.all_nodes()

    def watch(self, snapshot: Snapshot, value: object, watched: set["_Node"]) -> None:
        """Adds to `watched` each node from here on whose guards rest on the snapshot alone."""
        if value is sys.modules.get("__main__"):
            return  # A script's loop changes its globals all the time.
        try:
            for leaf in self._leaves:
                leaf(snapshot, value)
            watched.add(self)
        except Unwatchable:
            pass
        for child in self.children:
            try:
                reached = child._step(snapshot, value, *child._arguments)
            except Unwatchable:
                continue
            child.watch(snapshot, reached, watched)


def _step_of(accessor: Any) -> tuple[Any, ...]:
    """An accessor shows its key only in its description, as in `DictGetItemGuardAccessor('weight')`."""
    kind, _, key = accessor.repr().removesuffix(")").partition("(")
    step = _ACCESSORS.get(kind.removesuffix("GuardAccessor"), _unknown)
    if not key:
        return (step,)
    if "Attr" in kind:
        return (step, key) if key.isidentifier() else (_unknown,)
    try:
        return step, ast.literal_eval(key)
    except (ValueError, SyntaxError):
        return (_unknown,)


class GuardTree:
    """The guards of one graph.

    A clone of a tree shares its leaves, and those read the thread's dispatch keys as the whole tree last saw them. So
    the caller must have checked that the keys are those of the capture.
    """

    def __init__(self, root: Any, namespace: dict[str, Any]) -> None:
        self._root, self._namespace = root, namespace
        self._lock = threading.RLock()  # A guard on aliases has a state during a check.
        self._memos: dict[int, tuple[Memo, object]] = {}
        self._clones: dict[frozenset[str], Callable[[object], bool]] = {}

    def holds(self, scope: dict[str, Any]) -> bool:
        """Takes the local variables of the captured function, with the block as `module`."""
        block = scope["module"]
        known = self._memos.get(id(block))
        if known is not None and (rest := known[0].recall()) is not None:
            with self._lock:
                return rest(scope)  # type: ignore[no-any-return]
        if not self._check_all(scope):
            return False
        if known is None:
            forget = functools.partial(self._memos.pop, id(block))
            known = self._memos[id(block)] = Memo(), weakref.ref(block, forget)
        known[0].renew(functools.partial(self._watch, block), functools.partial(self._check_all, scope))
        return True

    def _check_all(self, scope: dict[str, Any]) -> bool:
        with self._lock:
            return self._root.check(scope)  # type: ignore[no-any-return]

    @functools.cached_property
    def _top(self) -> _Node:
        with self._lock:  # A check that fails reorders the tree.
            try:
                return _Node(self._root, None, _unknown)
            except AttributeError as error:  # This torch shows its tree in another way.
                raise Unwatchable from error

    def _watch(self, block: object, snapshot: Snapshot) -> Callable[[object], bool]:
        """Returns the check of the guards that the snapshot does not cover."""
        starts, watched = {"L['module']": block, "G": self._namespace}, set[_Node]()
        for node in self._top.children:
            if node.source in starts:
                node.watch(snapshot, snapshot.watch(starts[node.source]), watched)
        nodes = list(self._top.all_nodes())
        aliases = {guard for node in nodes if node not in watched for guard in node.aliases}
        rest = (node for node in nodes if node not in watched or not aliases.isdisjoint(node.aliases))
        sources = frozenset(source for node in rest for source in node.path)
        if sources not in self._clones:
            with self._lock:
                self._clones[sources] = self._root.clone_manager(lambda each: each.get_source() in sources).check
        return self._clones[sources]
