"""Binds methods to a module's instance, so that the module keeps its class.

A bound method in the module's own `__dict__` would be a cycle, and a deleted model would keep its memory until the
collector ran. So these are bound to a `ModuleRef`. They are real bound methods, because Dynamo guards any other
callable by its address, and would compile each layer anew.
"""

import copy
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Collection
from contextlib import suppress
from types import FrameType, FunctionType, MethodType
from typing import Any

import torch
from torch.nn import Module
from torch.nn.utils.parametrize import is_parametrized

from leanops._convert import twins
from leanops._convert.state import ATTRIBUTE, ModuleState, state_of
from leanops._torch import MissingFromTorch, modules, routing
from leanops._torch.dynamo import only_inlined

FOR_EVERY_MODULE: dict[str, Callable[..., Any]] = {}
"""The methods by which a module is copied. Without them a shallow copy would run the original."""
_OWN_COPYING = {"__copy__": "copies", "__deepcopy__": "copies", "__reduce__": "pickles", "__reduce_ex__": "pickles"}


class ModuleRef:
    """The `__self__` of our methods. It refers to the module weakly, and passes for it as a `weakref.proxy` would.

    A method may outlive its module, as in `convert(Net()).forward(x)`. It then runs a new module with the attributes
    of the old. To keep those is a cycle, which the module is no part of, and which is cut when the module dies.
    """

    __slots__ = ("__weakref__", "_attributes", "_cls", "_on_death", "_successor", "_target")
    _target: "weakref.ref[Module]"
    _cls: type[Module]
    _attributes: dict[str, Any]

    def __init__(self, module: Module) -> None:
        assign = functools.partial(object.__setattr__, self)
        assign("_target", weakref.ref(module))
        assign("_cls", type(module))
        assign("_attributes", vars(module))
        assign("_on_death", weakref.ref(module, functools.partial(_cut_cycle, vars(module))))

    def _resolve(self) -> Module:
        if (module := self._target()) is None:
            module = object.__new__(self._cls)
            vars(module).update(self._attributes)
            rebind(module)
            object.__setattr__(self, "_successor", module)
            object.__setattr__(self, "_target", weakref.ref(module))
        return module

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # `torch.jit.trace(model.forward)` asks. Dynamo must see what it really is.
        return ModuleRef if modules.is_dynamo_running() else self._cls

    def __getattr__(self, name: str) -> Any:
        if modules.is_dynamo_running():
            raise AttributeError(name)
        return getattr(self._resolve(), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._resolve(), name, value)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._resolve()(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ModuleRef":
        return ModuleRef(copy.deepcopy(self._resolve(), memo))

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return max, ([self._resolve()],)  # The module itself, from which pickle then takes the method.


def _cut_cycle(attributes: dict[str, Any], _: object, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
    if not is_exiting():  # By then this file's globals may be gone.
        for twin in twins.holders_of(attributes[ATTRIBUTE]) if _may_have_twins(attributes) else ():
            _separate(twin)
        _unbind(attributes)


def _may_have_twins(attributes: dict[str, Any]) -> bool:
    """Nothing but a copy of the `__dict__` keeps this bound method."""
    return is_ours(attributes.get(modules.REPLICATE)) and sys.getrefcount(attributes[modules.REPLICATE]) > 2


def _separate(twin: Module) -> None:
    vars(twin)[ATTRIBUTE] = copy.copy(state_of(twin))
    rebind(twin)


def _unbind(attributes: dict[str, Any]) -> None:
    for name in _bound_names(attributes):
        del attributes[name]


def _bound_names(attributes: dict[str, Any]) -> list[str]:
    """Of the record's methods, those that nobody has since replaced or wrapped."""
    functions = attributes[ATTRIBUTE].methods if ATTRIBUTE in attributes else {}
    return [
        name for name, each in functions.items() if is_ours(attributes.get(name)) and attributes[name].__func__ is each
    ]


def is_ours(method: Any) -> bool:
    """Whether `bind` made it."""
    return type(method) is MethodType and type(method.__self__) is ModuleRef


def attach(module: Module, state: ModuleState) -> ModuleState:
    """The module's record, which is `state` if it has none yet."""
    own: ModuleState = vars(module).setdefault(ATTRIBUTE, state)
    for name, function in FOR_EVERY_MODULE.items():
        if name not in own.methods:
            bind(module, name, function)
    return own


def detach(module: Module) -> None:
    """Takes away the record and all that came with it."""
    stock = stock_attributes(module)
    for name in vars(module).keys() - stock.keys():
        del vars(module)[name]


def stock_attributes(module: Module) -> dict[str, Any]:
    """The module's `__dict__`, without what `convert` has put there."""
    added = {ATTRIBUTE, *_bound_names(vars(module))}
    if (state := state_of(module)) is not None:
        added.update(() if state.sdpa is None else ["sdpa"], state.replacement.attributes if state.replacement else ())
    return {name: value for name, value in vars(module).items() if name not in added}


def bind(module: Module, name: str, function: Callable[..., Any], source: Any = None, scripts: bool = False) -> None:
    """Has `module.name(...)` call `function(module, ...)`, unless the instance has another such attribute.

    To `inspect` and TorchScript the method looks like `source`. TorchScript finds that one's names in the method's own
    globals, so with `scripts` those also get the variables of its closure.
    """
    # The method gets other globals.
    kind, ref, receiver, marker = type, ModuleRef, _receiver, modules.REPLICATE
    is_traced, references, frame = torch.compiler.is_dynamo_compiling, sys.getrefcount, sys._getframe

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kind(self) is not ref:  # accelerate calls `forward.__func__(module)`.
            return function(self, *args, **kwargs)
        if (module := self._target()) is None:
            module = self._resolve()
        # As `_may_have_twins`, without a call that Dynamo would compile.
        if not is_traced() and marker in module.__dict__ and references(module.__dict__[marker]) > 2:
            module = receiver(name, module, frame(1))
        return function(module, *args, **kwargs)

    source = source or function
    names = getattr(source, "__globals__", {})
    if scripts and (variables := _closure_variables(source)):
        names = names | variables
    disguised = FunctionType(modules.never_compiled(method.__code__), names, closure=method.__closure__)
    functools.update_wrapper(disguised, source).__name__ = name
    vars(disguised)["__signature__"] = _signature(source)  # `getfullargspec` does not unwrap.
    is_free = name not in vars(module) or name in _bound_names(vars(module))
    vars(module)[ATTRIBUTE].methods[name] = disguised
    if is_free:
        vars(module)[name] = MethodType(disguised, ModuleRef(module))


@only_inlined
def _receiver(name: str, original: Module, caller: FrameType) -> Module:
    module = twins.receiver_of(name, original, caller)
    if vars(module) is not vars(original):
        _separate(module)
    return module


_signatures: "weakref.WeakKeyDictionary[Any, inspect.Signature]" = weakref.WeakKeyDictionary()


def _signature(function: Any) -> inspect.Signature:
    if function not in _signatures:
        _signatures[function] = inspect.signature(function)
    return _signatures[function]


def _closure_variables(function: Any) -> dict[str, Any]:
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is empty.
            variables[name] = cell.cell_contents
    variables.pop("__class__", None)
    return variables


def rebind(module: Module) -> None:
    """Gives the module its record's methods, in place of those of the module whose attributes it has taken."""
    _unbind(vars(module))
    state, ref = state_of(module), ModuleRef(module)
    for name, function in state.methods.items() if state is not None else ():
        vars(module).setdefault(name, MethodType(function, ref))


def _replicate(self: Module) -> Module:
    replica: Module = getattr(type(self), modules.REPLICATE)(self)
    rebind(replica)
    return replica


FOR_EVERY_MODULE[modules.REPLICATE] = _replicate


def has_foreign_forward(module: Module) -> bool:
    """Whether someone else has set `forward` on the instance."""
    if "forward" not in module.__dict__:
        return False
    forward: Any = module.forward
    return not (is_ours(forward) and forward.__self__._target() is module)


def is_own_forward(module: Module, name: str) -> bool:
    """Whether the attribute is the `forward` that the module's class or `convert` gives it."""
    method = getattr(module, name)
    if is_ours(method):
        return method.__self__._target() is module
    return type(method) is MethodType and method.__self__ is module and method.__func__ is type(module).forward


def is_unhooked(module: Module) -> bool:
    """Whether calling the module runs its `forward`, as its class or `convert` has it, and nothing else."""
    return not (has_foreign_forward(module) or modules.has_hooks(module) or modules.has_global_hooks())


def fallback_reason(module: Module, names: Collection[str]) -> str | None:
    """Why methods of these names on the instance would miss the module's code, or harm it."""
    cls: Any = type(module).__base__ if is_parametrized(module) else type(module)
    for name in ("forward", *names):
        if name in vars(module) and not is_ours(vars(module)[name]):
            return f"its {name} has been replaced"
    if isinstance(module, torch.fx.GraphModule):
        return "it is a torch.fx graph, whose calls of dropout functions stay torch's"
    for special, verb in _OWN_COPYING.items():  # Such a copy could keep methods that are bound to the original.
        if any(special in vars(base) for base in cls.__mro__[:-1]):
            return f"it {verb} in its own way"
    for name in names:
        if name != "loss_function" and not inspect.isfunction(inspect.getattr_static(cls, name, None)):
            return f"its {name} is not a plain method"
    try:
        if names:
            routing.check()
    except MissingFromTorch as error:
        return str(error).removeprefix("leanops: ")
    return None
