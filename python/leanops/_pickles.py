"""Every name that a pickled converted model holds: this release's, and those of 0.1 and 0.2.

A pickle stores each module's stock class and attributes, and a dict of settings. Loading converts the module again.
"""

import copy
import copyreg
import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from torch import nn
from torch.nn import Module

from leanops._convert import capture, conversion, methods, rules
from leanops._convert.capture import runner
from leanops._convert.dropout import entrance
from leanops._convert.dropout.audit import Audit
from leanops._convert.dropout.condition import MASK_SETTINGS, NEVER, DropoutCondition, read_settings
from leanops._convert.dropout.scan import Scanner
from leanops._convert.layers.replacing import replace_forward
from leanops._convert.padding.stacks import Layer, Place, Stack
from leanops._convert.state import ATTRIBUTE, ModelState, ModuleState, mask_settings_of, state_of
from leanops.nn import Dropout, ScaledDotProductAttention


def blank_module(classes: tuple[type, ...], state: ModuleState) -> Module:
    """A module that awaits its attributes. `copy` comes this way too, with a record that still has its methods."""
    is_copy = bool(state.methods)
    state = copy.copy(state)
    module = _blank(classes, functools.partial(_finish, state, is_copy))
    _equip(module, state)  # Its attributes may hold its methods, as accelerate's `_old_forward` does.
    return module


def module_state(settings: dict[str, Any]) -> ModuleState:
    """A record from its settings. Conditions that are not pinned only name their methods, until the scan."""
    state = ModuleState(settings["name"], settings["model"], **settings["masks"], sdpa=settings["sdpa"])
    state.conditions = {name: DropoutCondition(*fields) for name, fields in settings["routed"].items()}
    state.is_pinned, state.is_block = settings["is_pinned"], settings["is_block"]
    state.lazy_weights = settings["lazy_weights"]
    state.replacement = rules.REPLACEMENTS.get(settings["replaces"])
    state.audit = settings["audit"] and Audit(*settings["audit"])
    if place := settings.get("place"):
        where, layers, index = place
        stack = Stack(where, tuple(Layer(*each) for each in layers))
        state.place = Place(state.model.stacks.setdefault((where, layers), stack), index)
    return state


def model_state() -> ModelState:
    """What the modules of one pickled model share."""
    return ModelState()


def _reduce_state(state: ModuleState) -> tuple[Any, ...]:
    settings = {
        "name": state.name,
        "model": state.model,
        "masks": read_settings(state),
        "sdpa": state.sdpa,
        "routed": {name: tuple(each) if state.is_pinned else () for name, each in state.conditions.items()},
        "is_pinned": state.is_pinned,
        "is_block": state.is_block,
        "lazy_weights": state.lazy_weights,
        "replaces": state.replacement and state.replacement.stock,
        "audit": state.audit and (state.audit.batch_dims, state.audit.reported),
    }
    if state.place:
        stack, index = state.place
        settings["place"] = stack.where, tuple(map(tuple, stack.layers)), index
    return module_state, (settings,)


def _reduce_module(self: Any, protocol: int) -> Any:
    cls: Any = type(self)
    if (state := state_of(self)) is None:
        return cls.__reduce_ex__(self, protocol)
    if state.replacement is rules.REPLACEMENTS[nn.Dropout]:  # It holds its own mask settings.
        vars(state).update(read_settings(self))
    # The class's own `__getstate__` must see the stock attributes. Any other stand-in is of a class without `__del__`.
    stock: Any = object.__new__(Module if cls.__getstate__ is Module.__getstate__ else cls)
    vars(stock).update(methods.stock_attributes(self))
    return blank_module, (rules.parts_of(cls), state), stock.__getstate__()


def _blank(classes: tuple[type, ...], finish: Callable[[Module], None]) -> Module:
    """Pickle and `copy` look `__setstate__` up on the instance. This one also calls `finish`."""
    module: Module = object.__new__(classes[0] if len(classes) == 1 else rules.joined(*classes))

    def set_state(attributes: Any) -> None:
        del vars(module)["__setstate__"]
        module.__setstate__(attributes)
        finish(module)

    vars(module)["__setstate__"] = set_state
    return module


def _equip(module: Module, state: ModuleState) -> None:
    """Gives the module the record, with its methods and `sdpa`."""
    vars(module)[ATTRIBUTE] = state
    if state.sdpa is not None:
        vars(module)["sdpa"] = state.sdpa
    if state.replacement is not None:
        replace_forward(module, state.replacement, state)
    elif not state.methods:
        entrance.route(module, state.conditions)
    methods.rebind(module)


def _finish(state: ModuleState, is_copy: bool, module: Module) -> None:
    if state_of(module) is not state:  # The class's `__setstate__` may have replaced the `__dict__`.
        _equip(module, state)
    if is_copy or not state.conditions:
        return
    if not state.is_pinned:
        found = Scanner().draws_of(module).conditions
        state.conditions = dict.fromkeys(state.conditions, NEVER) | found
    conversion.route(module, state, state.conditions, calls_sdpa=False)
    if state.is_block:
        runner.attach([module], {module: state.name}, state.model.kinds)


# From here on, the releases that gave converted modules classes of their own.

_BERT_PARTS = ("SelfAttention", "CrossAttention", "SelfOutput", "Intermediate", "Output", "Layer")
_FAMILIES = {
    "torch_attention": ["MultiheadAttention", "OtherMultiheadAttention"],
    "torch_transformer": ["TransformerEncoderLayer", "TransformerDecoderLayer"],
    "bert": [f"Bert{part}" for part in _BERT_PARTS],
    "roberta": [f"Roberta{part}" for part in _BERT_PARTS],
    "distilbert": ["DistilBertSelfAttention", "FFN", "TransformerBlock"],
    "gpt2": ["GPT2Attention", "GPT2MLP", "GPT2Block"],
    "vit": ["ViTAttention", "ViTMLP", "ViTLayer"],
    "t5": ["T5LayerNorm", "T5Attention", "T5DenseActDense", "T5DenseGatedActDense", "T5Block"],
}
"""The classes of each Python module in `families`, named as their stock classes. Only 0.1 had transformers'."""


@functools.cache
def _family_class(family: str, name: str) -> type:
    """A module has such a class only until pickle hands it its attributes."""
    if name not in _FAMILIES[family]:
        raise AttributeError(f"leanops had no class {name} for {family}")
    is_torchs = family.startswith("torch")
    home = nn if is_torchs else importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    stock = getattr(home, name.removeprefix("Other"))
    return type(name, (stock,), {"__module__": __name__, "__setstate__": functools.partialmethod(_set_old, stock)})


def _set_old(module: Module, stock: type[Module], attributes: Any) -> None:
    module.__class__ = stock
    module.__setstate__(attributes)
    _convert_old(module)


def _set_dropout(module: Module, attributes: Any) -> None:
    """A converted dropout was a `leanops.nn.Dropout`. 0.1 did not note which of those the user had built."""
    if type(module) is Dropout and attributes.get("_is_converted", True) and not attributes["shared_dims"]:
        _set_old(module, nn.Dropout, attributes)
    else:
        Module.__setstate__(module, attributes)


def _old_blank(*classes: type) -> Module:
    """A routed module, or one whose class joined a user's subclass to one of ours or to a rule's."""
    was_ours = classes[-1] is Dropout or classes[-1].__module__ == __name__
    if len(classes) == 2 and was_ours:
        return _blank(classes[:1], _convert_old)
    return _blank(classes, _convert_old if classes[0].__module__ == __name__ else _adopt_route)


def _adopt_route(module: Module) -> None:
    """Keeps 0.2's conditions, by which names decided whether per-sample draws came from keys."""
    route = vars(module).pop("_route", None)
    if route is None:
        methods.attach(module, ModuleState())
        return
    kind = getattr(route, "capture", None) or _Kind("model", True)
    state = ModuleState(kind.where, ModelState(route.told, kind.kinds), **read_settings(route))
    state.conditions, state.is_pinned, state.is_block = route.gates, True, not kind.is_part
    if audit := getattr(route, "audit", None):
        state.audit = Audit(vars(audit)["_batch_dims"], vars(audit)["_reported"])
    if getattr(route, "has_sdpa", False):
        state.sdpa = _take_sdpa(module)
    _finish(state, False, module)


def _convert_old(module: Module) -> None:
    """For a module that had one of our classes. Pickle finishes a block after its parts."""
    vars(module).pop("_scripted_activation", None)
    if known := next((base for base in type(module).__mro__ if base in rules.REPLACEMENTS), None):
        own = {name: vars(module).pop(name) for name in MASK_SETTINGS if name in vars(module)}
        for name in ("_is_converted", "shared_dims") if known is nn.Dropout else ():
            vars(module).pop(name, None)
        replace_forward(module, rules.REPLACEMENTS[known], ModuleState(**own, sdpa=_take_sdpa(module)))
        return
    # One of 0.1's blocks, whose conversion replaces that of its parts.
    parts: list[Any] = list(module.modules())
    kept = {part: record.sdpa for part in parts if (record := state_of(part)) and record.sdpa} | {
        module: _take_sdpa(module)
    }
    dropouts = [part for part in parts if mask_settings_of(part) is part]
    settings = [read_settings(each) for each in (*dropouts, *kept.values()) if each is not None]
    for part in parts:
        if part not in dropouts:
            methods.detach(part)
    conversion.convert(module, portable=any(each["portable"] for each in settings))
    for part in parts:
        if (state := state_of(part)) is not None and state.conditions and kept.get(part) is not None:
            state.sdpa = kept[part]
            conversion.route(part, state, state.conditions, calls_sdpa=True)
        elif settings and part not in dropouts and (holder := mask_settings_of(part)) is not None:
            vars(holder).update(settings[0])


def _take_sdpa(module: Module) -> ScaledDotProductAttention | None:
    """Removes the child that an attention module had."""
    if not isinstance(sdpa := getattr(module, "sdpa", None), ScaledDotProductAttention):
        return None
    del module.sdpa
    return sdpa


class _Kind:
    """What 0.2's blocks of one class shared."""

    def __init__(self, where: str, is_part: bool) -> None:
        self.where, self.is_part, self.kinds = where, is_part, dict[str, Any]()


def register() -> None:
    """Sets how records are pickled, and makes the old modules importable. None of that imports transformers."""
    methods.FOR_EVERY_MODULE["__reduce_ex__"] = _reduce_module
    copyreg.pickle(ModuleState, _reduce_state)
    copyreg.pickle(ModelState, lambda _: (model_state, ()))
    Dropout.__setstate__ = _set_dropout  # type: ignore[method-assign]
    vars(capture).update(Capture=lambda kind: kind, Kind=_Kind)
    old: dict[str, dict[str, Any]] = {
        "_functions": {"__getattr__": functools.partial(getattr, sys.modules["leanops"])},
        "_routing": {},
        "_routing.route": {"Route": SimpleNamespace, "Gate": DropoutCondition},
        "_convert.audit": {"Audit": SimpleNamespace},
        "_convert.routed": {"_blank": lambda classes, _methods: _old_blank(*classes)},
        "_convert.subclasses": {"_blank": _old_blank},
        "_convert.families": {},
        **{f"_convert.families.{each}": {"__getattr__": functools.partial(_family_class, each)} for each in _FAMILIES},
    }
    for name, members in old.items():
        module = sys.modules[f"leanops.{name}"] = ModuleType(f"leanops.{name}")
        vars(module).update(members)
